"""Deciding a held call, looking up and compensating, in the browser."""

from contextlib import suppress

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from agentdebug.sdk import Held
from tests.browser.test_stories import click
from tests.support.orders import served


@pytest.fixture
def shop(request, tmp_path):
    with served("sqlite", request, tmp_path) as pair:
        yield pair


def accessible(page):
    return not [fault for fault in Axe().run(page).response["violations"] if fault["impact"] in ("serious", "critical")]


@pytest.mark.full
def test_the_queue_is_worked_off(page, shop):
    orders, dashboard = shop
    killed, changed = orders.killed("payroll", cents=5, guarded=True), orders.start("payroll", cents=5)
    with suppress(Held):
        orders.invoke(changed, {"cents": 6})
    page.goto(dashboard.installation.run("user", "add", "ana", "--role", "operator").stdout.split()[-1])
    click(page, "Unknown or held calls")
    expect(page.locator("tbody .tag")).to_have_text(["unknown", "held"])

    page.get_by_role("link", name="wire").last.click()
    assert accessible(page)
    page.get_by_label("A new operation").check()
    page.get_by_label("Why").fill("It is a second wage.")
    click(page, "Decide")
    expect(page.get_by_role("button", name="Approve and allow the send")).to_be_disabled()
    assert accessible(page)
    (waiting,) = page.locator("[name=settlement]").all()
    approver = dashboard.api("approver")
    approver.approve("settlements", approver.get(f"settlements/{waiting.input_value()}"))
    page.reload()
    expect(page.locator("#state")).to_have_text("a new operation")

    click(page, "Ledger")
    click(page, "Unsettled")
    click(page, "wire")
    click(page, "Look it up")
    page.get_by_label("Reason").fill("The wrong account.")
    click(page, "Propose a compensation")
    expect(page.get_by_role("button", name="Approve and undo")).to_be_disabled()
    page.goto(dashboard.new_link())
    click(page, "Ledger")
    click(page, "Review it")
    assert accessible(page)
    click(page, "Approve and undo")
    expect(page.get_by_text("Its compensation is")).to_contain_text("confirmed")
    assert [effect.split()[0] for effect in orders.effects(killed)] == ["wire", "recall"]
