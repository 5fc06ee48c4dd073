"""Every kind of page, light and dark, and at a phone's width."""

import pytest
from axe_playwright_python.sync_playwright import Axe

from tests.support.dashboard import Installation
from tests.support.team import person, reached

TABS = ("changes", "conversation", "state", "tasks", "operations", "raw", "why", "history&path=phase")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("demo")).serving("demo") as served:
        api, place = served.indexed().api(), {"source": "shop", "thread_id": "support-1030"}
        fork = api.create("forks", **place, set={"messages[3].tool_calls[0].args.cents": 1})
        repair = api.create("repairs", **place, set={"refund.cents": 1}, reason="a typo")
        question = api.get("sources/shop/preflight", id="support-1030")["questions"][0]["id"]
        resume = api.create("resumes", **place, answers={question: "deny"})
        replay = api.create("replays", source="shop", limit=5)
        (operation,) = api.get("sources/shop/operations", state="unsettled")
        asked = {"source": "shop", "reason": "a typo"}
        batch = api.post("batches", 201, **asked, action="repair", thread_ids=["support-1030"], set={"refund.cents": 1})
        prune = api.post("prunes", 201, **asked, older_than="0m")
        for kind, record in (("batches", batch), ("prunes", prune)):
            reached(api, kind, record, "proposed", "refused")
        api.post("quarantines", 201, **asked, thread_id="support-1031")
        user = person(served, "viewer", source="shop", metadata={"tenant": "acme"})
        check = "./refunds.py:refund_fits_order"
        bisection = api.create("bisections", **place, check=check, like="support-1006", at="4")
        paths = [
            *("/bisections/new?source=shop&id=support-1030", f"/bisections/{bisection['id']}"),
            "/sources/shop/side-by-side?id=support-1030&other=support-1006",
            *(f"/sources/shop/thread?id=support-1030&tab={tab}" for tab in ("why", "origin&path=messages[3]")),
            *("/health", "/users", f"/user?person={user.name}", "/batches/new?source=shop&group=1"),
            *(f"/sources/shop/{name}" for name in ("protection", "shapes", "retention", "usage")),
            *(f"/sources/shop/{name}?id=support-1030" for name in ("report", "reveal", "retention/thread")),
            *("/sources/shop/thread/usage?id=support-1030", "/sources/shop/threads?tool=issue_refund&show=tier"),
            *(f"/batches/{batch['id']}", f"/prunes/{prune['id']}"),
            *("/", "/sign-in", "/account", "/audit", "/repairs", "/nowhere"),
            *(f"/sources/shop/{name}" for name in ("threads", "ledger", f"ledger/{operation['id']}")),
            *(f"/sources/shop/thread?id=support-1031&tab={tab}" for tab in TABS),
            *(f"/{kind}/new?source=shop&id=support-1030" for kind in ("forks", "repairs", "resumes")),
            *("/sources/sandbox/threads", f"/sources/sandbox/thread?id={fork['id']}"),
            *(f"/forks/{name}?id={fork['id']}" for name in ("compare", "export")),
            *(f"/drafts/edit?source=shop&id=support-1030&path=messages[3]&what={what}" for what in ("value", "reply")),
            "/drafts?source=shop&id=support-1030",
            *("/replays", f"/replays/{replay['id']}"),
            *(f"/repairs/{repair['id']}", f"/resumes/{resume['id']}"),
        ]
        yield served, paths


def visits(page, demo):
    served, paths = demo
    page.goto(served.new_link())
    page.goto(f"{served.url}/drafts/edit?source=shop&id=support-1030&path=refund.cents")
    page.get_by_label("refund.cents").fill("7")
    page.get_by_role("button", name="Add to the draft").click()
    for path in paths:
        page.goto(served.url + path)
        page.locator(".htmx-request").first.wait_for(state="detached")
        yield path


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_axe_finds_nothing_serious(scheme, page, demo):
    page.emulate_media(color_scheme=scheme)
    options = {"resultTypes": ["violations"], **({"runOnly": ["color-contrast"]} if scheme == "dark" else {})}
    faults = [
        (path, violation["id"], [node["html"][:120] for node in violation["nodes"][:3]])
        for path in visits(page, demo)
        for violation in Axe().run(page, options=options).response["violations"]
        if violation["impact"] in ("serious", "critical")
    ]
    assert not faults, "\n".join(map(str, faults))


@pytest.mark.full
def test_no_page_is_wider_than_a_phone(page, demo):
    page.set_viewport_size({"width": 375, "height": 750})
    assert [path for path in visits(page, demo) if page.evaluate("document.documentElement.scrollWidth") > 375] == []
