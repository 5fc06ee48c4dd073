"""The lists and the frame around every page, on the demo."""

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import Installation

pytestmark = pytest.mark.full

LINES = "names => names.map(name => name.getClientRects().length)"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("demo")).serving("demo") as served:
        yield served.indexed()


def test_the_boxes_find_a_node_in_a_subgraph_and_count_what_they_find(page, demo):
    page.goto(demo.new_link())
    page.goto(f"{demo.url}/sources/shop/threads")
    page.get_by_label("At node").fill("Policy")
    page.get_by_role("searchbox", name="Text").fill("support-102")
    page.keyboard.press("Enter")
    expect(page.locator(".id-cell a")).to_have_text(["support-1028", "support-1027"])
    expect(page.get_by_label("Status").get_by_role("link")).to_contain_text(["All 2", "Failed 2", "Done 0"])


@pytest.mark.parametrize("path", ["/sources/shop/threads", "/audit", "/sources/shop/ledger"])
def test_after_back_the_boxes_show_the_filters_that_are_applied(page, demo, path):
    page.goto(demo.new_link())
    page.goto(f"{demo.url}{path}?q=first")
    box = page.locator("main [name=q]")
    box.fill("second")
    box.press("Enter")
    page.wait_for_url("**q=second**")
    page.go_back()
    page.wait_for_timeout(300)  # the browser fills the boxes a moment after it has shown the page
    assert box.input_value() == "first"


def test_the_header_shows_every_section_and_keeps_its_menu_on_the_screen(page, demo):
    page.goto(demo.new_link("operator (demo)"))
    page.locator(".top summary").click()
    for width in (320, 375, 600, 899, 900, 1024, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        for part in (page.get_by_label("Sections").get_by_role("link", name="Audit"), page.locator(".top .menu > div")):
            expect(part).to_be_in_viewport(ratio=0.99, timeout=5000)
    assert page.locator(".top").bounding_box()["height"] < 60


def test_health_keeps_each_node_s_name_on_one_line(page, demo):
    page.goto(demo.new_link())
    page.goto(f"{demo.url}/health")
    names = page.get_by_role("group", name="Nodes").locator("code")
    names.first.evaluate("name => name.textContent = 'check_the_customers_refund_policy'")  # the demo's are short
    for width in (375, 1000, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert set(names.evaluate_all(LINES)) == {1}


def test_a_button_that_is_off_says_why_to_a_keyboard_and_on_a_phone(page, demo):
    demo.api("viewer", "watcher")
    page.set_viewport_size({"width": 375, "height": 750})
    page.goto(demo.new_link("watcher"))
    page.goto(f"{demo.url}/sources/shop/thread?id=support-1030")
    reason = "It takes the operator role to fork, repair or resume this thread."
    expect(page.get_by_text(reason)).to_be_in_viewport()
    page.locator(".actions summary").focus()
    for name in ("Fork", "Propose a repair", "Resume"):
        page.keyboard.press("Tab")
        button = page.get_by_role("button", name=name, exact=True)
        expect(button).to_be_focused()
        expect(button).to_be_disabled()
        expect(button).to_have_accessible_description(reason)
