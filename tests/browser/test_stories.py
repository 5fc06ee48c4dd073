"""The demo's three stories, with the provider's own book as the judge."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import Installation, team


@pytest.fixture(params=["embedded", pytest.param("team", marks=pytest.mark.full)])
def demo(request, tmp_path):
    if request.param == "embedded":
        with Installation(tmp_path).serving("demo") as dashboard:
            yield dashboard
    else:
        servers = request.getfixturevalue("postgres"), request.getfixturevalue("redis")
        with team(tmp_path, *servers) as installation, installation.serving("demo") as dashboard:
            yield dashboard


def paid(demo, order):
    book = (demo.installation.folder / "home/shop/refunds.jsonl").read_text().splitlines()
    return [refund["cents"] for refund in map(json.loads, book) if refund["order_id"] == order]


def click(page, name):
    page.get_by_role("button", name=name).or_(page.get_by_role("link", name=name)).first.click()


def approve_as_the_other_person(page, button, outcome):
    expect(page.locator("#state")).to_have_text("waiting for approval")
    expect(page.get_by_role("button", name=button)).to_be_disabled()
    click(page, "Switch to approver")
    click(page, button)
    expect(page.locator("#state")).to_have_text(outcome)
    click(page, "Switch to operator")


def find_the_bug(page):
    expect(page.locator("#inbox")).to_contain_text("KeyError('currency')")
    click(page, "See which step made that number")
    expect(page.locator("#detail .change")).to_have_count(1)
    expect(page.locator("#detail .change")).to_contain_text(re.compile(r"420000.*from nowhere.*step 3", re.DOTALL))
    page.locator("#detail .mention a").first.click()
    expect(page.locator("#detail")).to_contain_text('issue_refund(order_id="B-42", cents=420000)')
    click(page, "State")
    page.locator("#detail summary", has_text="customer").click()
    expect(page.locator("#detail .leaf", has_text="session_token")).to_contain_text("masked")
    assert "not-a-real-secret" not in page.content()


def try_the_fix(page):
    click(page, "Inbox")
    click(page, "Open the conversation")
    click(page, "Edit the arguments of issue_refund")
    value = page.get_by_label("issue_refund: cents")
    expect(value).to_have_value("420000")
    # The dialog moves the focus a moment after it is drawn, and would take what is being typed to its first box.
    first_box = page.locator("#editing [name=box]").first
    expect(first_box).to_be_focused()
    value.fill("42,00")
    click(page, "Add to the draft")
    expect(page.get_by_role("alert")).to_contain_text("is a number")
    expect(value).to_have_value("42,00")
    expect(first_box).to_be_focused()
    value.fill("4200")
    click(page, "Add to the draft")
    click(page, "Run in the sandbox")
    expect(page.locator(".asks")).to_contain_text("cents: 4200")
    page.get_by_label("Its result").fill("Refunded 42.00 EUR.")
    click(page, "Continue")
    page.get_by_label("The model's reply").fill("You will get 42.00 EUR back.")
    click(page, "Continue")
    expect(page.locator("#fork-state")).to_have_text("finished")
    expect(page.locator("#timeline")).to_contain_text("Refunded 42.00 EUR.")


def repair_and_resume(page, demo):
    click(page, "Propose as a repair")
    page.get_by_label("Reason").fill("The old shop's totals are in cents.")
    click(page, "Rehearse and propose")
    expect(page.locator(".change")).to_contain_text(re.compile(r"args\.cents.*420000.*4200", re.DOTALL))
    approve_as_the_other_person(page, "Approve and apply", "applied")
    assert paid(demo, "B-42") == []
    click(page, "Resume…")
    click(page, "Propose the resume")
    approve_as_the_other_person(page, "Approve and resume", "finished")


def settle_and_resume(page):
    click(page, "Inbox")
    click(page, "the thread that was killed mid-refund")
    expect(page.locator("#findings")).to_contain_text("was sent and no answer was recorded")
    expect(page.locator(".step[aria-current]")).to_contain_text("1 unknown")
    click(page, "Resume…")
    expect(page.get_by_role("button", name="Propose the resume")).to_be_disabled()
    click(page, "Settle it")
    page.get_by_label("It happened").check()
    page.get_by_label("Result").fill("Refunded 64.00 EUR.")
    page.get_by_label("Evidence").fill("The provider's book has it.")
    click(page, "Settle")
    expect(page.locator(".heading .tag")).to_have_text("confirmed")
    click(page, "Open support-1031")
    click(page, "Resume…")
    click(page, "Propose the resume")
    approve_as_the_other_person(page, "Approve and resume", "finished")


def test_the_three_stories_pay_each_customer_once(page, demo):
    page.goto(demo.link)
    assert (paid(demo, "B-42"), paid(demo, "A-64")) == ([], [6400])
    find_the_bug(page)
    try_the_fix(page)
    assert paid(demo, "B-42") == []
    repair_and_resume(page, demo)
    assert paid(demo, "B-42") == [4200]
    settle_and_resume(page)
    assert paid(demo, "A-64") == [6400]

    page.goto(f"{demo.url}/audit")
    for action in ("fork.created", "repair.approved", "repair.applied", "settlement.applied", "resume.finished"):
        expect(page.locator("table")).to_contain_text(action)
    demo.installation.run("audit", "verify")
