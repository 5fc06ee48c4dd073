"""The debugger in Chromium: keys, the URL, live follow, and markup that must stay text."""

import operator
import re
from typing import Annotated, TypedDict
from urllib.parse import urlencode

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send, interrupt
from playwright.sync_api import expect

from tests.support.dashboard import Installation
from tests.support.orders import saver_at

MARKUP = "\"'></script></textarea><img src=x class=planted onerror=alert(1)>{{7*7}}"


class Count(TypedDict, total=False):
    count: int
    parts: Annotated[list[int], operator.add]


def counting(saver, thread, until):
    def tick(state):
        if state["count"] == 120:
            raise ValueError("too far")
        return {"count": state["count"] + 1}

    builder = StateGraph(Count).add_node(tick).add_node("part", lambda n: {"parts": [n]}).add_edge(START, "tick")
    builder.add_conditional_edges(
        "tick", lambda s: "tick" if s["count"] < until else [Send("part", n) for n in range(9)]
    )
    builder.compile(saver).invoke({"count": 0}, {"configurable": {"thread_id": thread}, "recursion_limit": 500})


def hostile(saver):
    def fail(state):
        raise ValueError(MARKUP)

    said = f"**bold** {MARKUP} ![x](http://127.0.0.2/x.png) [link](javascript:alert(1))"
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 4000}}
    messages = [
        HumanMessage([{"type": "text", "text": MARKUP}, {"type": MARKUP}, picture], id=MARKUP, name=MARKUP),
        AIMessage(said, tool_calls=[{"name": MARKUP, "args": {MARKUP: MARKUP}, "id": MARKUP}]),
        ToolMessage(MARKUP, tool_call_id=MARKUP + "?", name=MARKUP, artifact=MARKUP),
    ]
    builder = StateGraph(TypedDict("Hostile", {**MessagesState.__annotations__, "messages": list, MARKUP: dict}))
    for name, node in ((MARKUP, lambda state: interrupt({MARKUP: MARKUP})), (MARKUP + "!", fail)):
        builder.add_node(f"node {name}", node).add_edge(START, f"node {name}")
    config = {"configurable": {"thread_id": MARKUP}, "metadata": {"graph_id": MARKUP, MARKUP: MARKUP}}
    with pytest.raises(ValueError, match="planted"):
        builder.compile(saver).invoke({"messages": messages, MARKUP: {MARKUP: [MARKUP]}}, config)


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    folder = tmp_path_factory.mktemp("debugger")
    with saver_at(folder / "threads.db") as saver:
        for thread, until in (("short", 3), ("longer", 12)):
            counting(saver, thread, until)
        with pytest.raises(ValueError, match="too far"):
            counting(saver, "failed", 200)
        hostile(saver)
    with Installation(folder).serving("serve", "threads.db") as served:
        yield served.indexed()


@pytest.fixture
def visit(page, dashboard):
    page.goto(dashboard.new_link())
    return lambda thread, **query: page.goto(
        f"{dashboard.url}/sources/default/thread?{urlencode({'id': thread, **query})}"
    )


def at_step(page, title):
    expect(page.locator("#detail h2")).to_have_text(title)


def test_keys_step_and_the_url_holds_the_view(page, visit):
    visit("short")
    at_step(page, "Step 4 · part ×9")
    for title in ("Step 3 · tick", "Step 2 · tick"):
        page.keyboard.press("k")
        at_step(page, title)
    page.keyboard.press("3")
    expect(page.locator("#detail .tree")).to_contain_text(re.compile(r"count\s*2"))
    page.keyboard.press("j")
    expect(page.locator("#detail .tree")).to_contain_text(re.compile(r"count\s*3"))
    page.reload()
    expect(page.locator("#detail .tree")).to_contain_text(re.compile(r"count\s*3"))
    page.go_back()
    at_step(page, "Step 2 · tick")
    expect(page.locator(".step[aria-current]")).to_contain_text("count = 2")
    page.keyboard.press("?")
    expect(page.get_by_role("dialog")).to_contain_text("Next error")


def test_a_long_thread_folds_pages_searches_and_finds_its_error(page, visit):
    visit("failed")
    at_step(page, "Step 121 · tick")
    expect(page.locator(".fold summary")).to_contain_text("more turns of tick")
    page.keyboard.press("s")
    page.keyboard.type("17\n")
    expect(page.locator(".step")).to_have_count(2)
    page.locator(".step").first.click()
    at_step(page, "Step 17 · tick")
    page.goto(page.url.replace("&q=17", ""))
    page.keyboard.press("e")
    at_step(page, "Step 121 · tick")


def test_any_two_steps_or_threads_are_compared_and_a_value_is_traced(page, visit):
    visit("longer")
    for label, text, change in (("Step", "5", "5.*12"), ("Another thread", "short", "3.*12")):
        page.get_by_text("Compare with…").click()
        page.get_by_role("textbox", name=re.compile(f"^{label}")).fill(text)
        page.get_by_role("button", name="Compare").click()
        expect(page.locator("#detail .change").first).to_contain_text(re.compile(f"count.*{change}", re.DOTALL))
    page.get_by_role("link", name="History of this value").first.click()
    expect(page.locator("#detail .change")).to_have_count(13)


def test_the_timeline_and_the_panel_stay_on_one_step(page, visit):
    visit("longer")
    page.keyboard.press("s")
    page.keyboard.type("11\n")
    at_step(page, "Step 11 · tick")
    expect(page.locator(".step[aria-current]")).to_contain_text("11")

    visit("short")
    page.route("**/thread?*at=*", lambda route: route.abort())
    page.locator(".step", has_text="count = 1").click()
    expect(page.locator("#toast")).to_contain_text("does not answer")
    expect(page.locator(".step[aria-current]")).to_contain_text("part ×9")
    at_step(page, "Step 4 · part ×9")


def test_a_typo_keeps_the_form_and_a_tab_keeps_the_focus(page, visit):
    visit("short")
    page.get_by_text("Compare with…").click()
    page.get_by_role("textbox", name="Another thread").fill("lonegr")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("There is no thread 'lonegr'")
    expect(page.get_by_role("textbox", name="Another thread")).to_have_value("lonegr")
    page.get_by_role("link", name="State", exact=True).press("Enter")
    expect(page.locator("#detail .tree")).to_be_visible()
    expect(page.get_by_role("link", name="State", exact=True)).to_be_focused()


def test_it_follows_a_live_thread(page, visit, dashboard):
    with saver_at(dashboard.installation.folder / "threads.db") as saver:
        counting(saver, "live", 1)
        visit("live")
        counting(saver, "live", 1)
        expect(page.get_by_text("This thread has moved on")).to_be_visible()
        page.get_by_role("link", name="Follow live").click()
        at_step(page, "Step 6 · part ×9")
        counting(saver, "live", 1)
        at_step(page, "Step 10 · part ×9")


def test_markup_stays_text(page, visit, dashboard):
    def check():
        assert MARKUP[-30:] in page.locator("main").text_content()
        assert page.locator("main img, .planted, a[href^='javascript']").count() == 0

    for path in ("/", "/sources/default/threads"):
        page.goto(dashboard.url + path)
        check()
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator("#graph svg")).to_contain_text("node")
    for tab in ("changes", "tasks", "raw", "state"):
        visit(MARKUP, tab=tab)
        check()
    page.locator("#detail summary").last.click()
    page.locator("#detail .children").get_by_role("link", name="History").first.click(force=True)
    expect(page.locator("#detail .change")).to_contain_text("planted")
    check()
    visit(MARKUP, tab="conversation", q=MARKUP)
    expect(page.locator(".markdown strong")).to_have_text("bold")
    expect(page.locator(".attachment")).to_have_text("image · image/png · 3.0 kB")
    check()
    for path in ("/audit", f"/forks/new?{urlencode({'source': 'default', 'id': MARKUP})}"):
        page.goto(dashboard.url + path)
        check()
