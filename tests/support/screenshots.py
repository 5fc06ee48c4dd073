"""Plays the demo in Chromium, and writes the pictures in docs/images: `python -m tests.support.screenshots`."""

import shutil
import sys
import tempfile

from playwright.sync_api import expect, sync_playwright

from tests.support.dashboard import Installation
from tests.support.installs import ROOT

IMAGES = ROOT / "docs/images"
WIDTH, LARGEST_FILE = 1440, 200_000
WRONG_AMOUNT, KILLED = "support-1030", "support-1031"


def click(page, name):
    page.get_by_role("button", name=name).or_(page.get_by_role("link", name=name)).first.click()


def switch_to(page, role):
    """Signs in as the demo's other user. Leaving the page before that ends would lose the new session's cookie."""
    with page.expect_navigation():
        click(page, f"Switch to {role}")


def save(page, name, tallest=1000):
    """Saves the top of the page, once its fragments have loaded."""
    expect(page.locator(".htmx-request")).to_have_count(0)
    page.mouse.move(0, 0)
    page.evaluate("document.activeElement.blur(); window.scrollTo(0, 0)")
    main = page.get_by_role("main").bounding_box()
    clip = {"x": 0, "y": 0, "width": WIDTH, "height": min(main["y"] + main["height"], tallest)}
    picture = page.screenshot(full_page=True, clip=clip, animations="disabled")
    if len(picture) >= LARGEST_FILE:
        sys.exit(f"{name}.png would take {len(picture)} bytes, and the limit is {LARGEST_FILE}. Show less of the page.")
    (IMAGES / f"{name}.png").write_bytes(picture)
    print(f"docs/images/{name}.png: {len(picture) // 1000} kB")


def inbox(page, demo):
    page.goto(demo.url)
    expect(page.locator("#inbox")).to_contain_text("refund_fits_order")
    save(page, "inbox", tallest=880)


def threads(page, demo):
    page.goto(f"{demo.url}/sources/shop/threads")
    expect(page.locator(".listing")).to_contain_text("Reply cut off")
    save(page, "threads", tallest=760)


def debugger(page, demo):
    page.goto(f"{demo.url}/sources/shop/thread?id={WRONG_AMOUNT}&tab=conversation")
    expect(page.locator("#findings")).to_contain_text("refund_fits_order")
    expect(page.get_by_text("From today's code")).to_be_visible()
    save(page, "debugger", tallest=726)


def fork(page, demo):
    page.goto(demo.url)
    click(page, "Open the conversation")
    click(page, "Edit the arguments of issue_refund")
    page.get_by_label("issue_refund: cents").fill("4200")
    click(page, "Add to the draft")
    expect(page.locator(".tray")).to_contain_text("Change it there too")
    page.reload()
    expect(page.locator(".tray")).to_be_visible()
    size = page.viewport_size
    page.set_viewport_size({"width": WIDTH, "height": 800})  # the draft stands at the window's lower edge
    save(page, "draft", tallest=800)
    page.set_viewport_size(size)
    click(page, "Change it there too")
    expect(page.locator(".offer")).to_have_count(0)
    click(page, "Run in the sandbox")
    page.get_by_label("Its result").fill("Refunded 42.00 EUR.")
    click(page, "Continue")
    page.get_by_label("The model's reply").fill("You will get 42.00 EUR back.")
    click(page, "Continue")
    expect(page.locator("#fork-state")).to_have_text("finished")
    expect(page.locator("#timeline")).to_contain_text("Refunded 42.00 EUR.")
    save(page, "fork", tallest=704)


def repair(page, demo):
    """Proposes the fork that is open as a repair, and shows it as the approver sees it."""
    click(page, "Propose as a repair")
    page.get_by_label("Reason").fill("The old shop's totals are in cents.")
    click(page, "Rehearse and propose")
    expect(page.locator("#state")).to_have_text("waiting for approval")
    switch_to(page, "approver")
    expect(page.get_by_role("button", name="Approve and apply")).to_be_enabled()
    save(page, "repair")
    click(page, "Approve and apply")
    expect(page.locator("#state")).to_have_text("applied")
    switch_to(page, "operator")


def resume(page, demo):
    """Proposes to resume the thread whose repair is open."""
    click(page, "Resume…")
    click(page, "Propose the resume")
    expect(page.locator("#state")).to_have_text("waiting for approval")
    switch_to(page, "approver")
    expect(page.get_by_role("button", name="Approve and resume")).to_be_enabled()
    save(page, "resume")
    switch_to(page, "operator")


def ledger(page, demo):
    page.goto(f"{demo.url}/sources/shop/thread?id={KILLED}")
    click(page, "Resume…")
    click(page, "Settle it")
    expect(page.get_by_label("It happened")).to_be_visible()
    save(page, "ledger")


def main():
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if executable is None:
        sys.exit("The screenshots need Chromium. Install it, and put it on PATH.")
    IMAGES.mkdir(exist_ok=True)
    expect.set_options(timeout=90_000)
    with (
        tempfile.TemporaryDirectory() as folder,
        Installation(folder).serving("demo") as demo,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=executable)
        page = browser.new_page(viewport={"width": WIDTH, "height": 900}, color_scheme="light")
        page.set_default_timeout(90_000)
        page.goto(demo.indexed(180).link)
        for scene in (inbox, threads, debugger, fork, repair, resume, ledger):
            scene(page, demo)


if __name__ == "__main__":
    main()
