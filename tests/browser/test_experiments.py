"""The sandbox's pages, on the demo."""

import re
import zipfile

import pytest
from playwright.sync_api import expect

from tests.browser.test_stories import click
from tests.support.dashboard import Installation


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("demo")).serving("demo") as dashboard:
        yield dashboard.indexed()


@pytest.fixture
def visit(page, served):
    page.goto(served.new_link())
    return lambda path: page.goto(served.url + path)


@pytest.mark.full
def test_a_fork_is_faked_stepped_compared_and_exported(page, visit):
    visit("/forks/new?source=shop&id=support-1023")
    page.get_by_label("Tool", exact=True).fill("track_parcel")
    page.get_by_label("Only with arguments").fill('{"order_id": "A-53"')
    page.get_by_label("As text or JSON").fill("It is in Leeds.")
    page.get_by_label("Save the fakes").fill("carrier is up")
    click(page, "Open it paused")
    expect(page.get_by_role("alert")).to_contain_text("The arguments of track_parcel is not valid JSON")
    page.get_by_label("Only with arguments").fill('{"order_id": "A-53"}')
    click(page, "Open it paused")
    expect(page.locator("#next")).to_have_text("tools")

    click(page, "Run one step")
    page.get_by_label("Its result").fill("{}")
    click(page, "Run one step")
    expect(page.locator("#next")).to_have_text("assistant")
    expect(page.locator(".ran")).to_contain_text("track_parcel from your fake")
    click(page, "Continue")
    page.get_by_text("The exact request").click()
    expect(page.locator(".asks")).to_contain_text("You help gold customers")
    page.get_by_label("The model's reply").fill("It is in Leeds, sorry.")
    click(page, "Continue")
    expect(page.locator("#fork-state")).to_have_text("finished")

    click(page, "Compare with the source")
    expect(page.locator(".pairs tr").last).to_contain_text(re.compile(r"did not get here.*Leeds, sorry", re.DOTALL))
    click(page, "Back to the fork")
    click(page, "Export as a test")
    with page.expect_download() as download:
        click(page, "Download")
    assert [name.rpartition(".")[2] for name in zipfile.ZipFile(download.value.path()).namelist()] == ["json", "py"]

    visit("/forks/new?source=shop&id=support-1024")
    click(page, "Use “carrier is up”")
    expect(page.get_by_label("Only with arguments")).to_have_value('{"order_id": "A-53"}')


def test_a_failing_fork_opens_on_its_traceback(page, visit):
    visit("/forks/new?source=shop&id=support-1027")
    click(page, "Run in the sandbox")
    expect(page.locator(".ran details[open]")).to_contain_text(
        re.compile(r"in decide.*KeyError: 'currency'", re.DOTALL)
    )


def test_the_fleet_is_replayed(page, visit):
    visit("/sources/sandbox/threads")
    click(page, "Replay the fleet")
    click(page, "Replay them")
    expect(page.locator("#state")).to_have_text("finished")
    expect(page.get_by_role("link", name="Same")).to_have_text("Same 37")
