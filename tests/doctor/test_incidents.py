"""Each incident shows what its case.md demands, and gets a finding that names its cause."""

import html
import re
import shutil

import pytest

from checkpoints.sources.sql import sqlite
from tests.support.site import text_of
from tests.support.stores import FIXTURES, copy_of

INCIDENTS = FIXTURES / "incidents"

# The findings that rows alone give, then what the debugger shows: as it opens, or with a query.
CASES = {
    "answer-to-wrong-tool": (
        ["note shared-interrupt"],
        {"": ["ran 2 tool calls in one task"], "tab=conversation": ["refund: denied", "close: approved"]},
    ),
    "clock-skew": (
        ["problem clock-skew"],
        {"": ["the real tip: 1f2001df-5338-6abe-8002-312b6d299266", "deployed = true"]},
    ),
    "concurrent-runs": (
        ["problem concurrent-runs"],
        {"": ["ends at 1f2001df-5708-6403-8006-d6088ebffdba", "lost: Cancel the booking", "abandoned branch"]},
    ),
    "dangling-tool-call": (
        ["problem missing-tool-result", "problem failed"],
        {"": ["model raised ValueError", "tools raised TimeoutError", "call_track_1"]},
    ),
    "edit-doubles-list": (["problem doubled-list"], {"": ["from 2 to 4 items", 'twice: {sku: "lamp"', "Next bill"]}),
    "edit-drops-goto": (
        ["problem edit-ended-thread"],
        {"": ["Next nothing", "payout had not finished. Its question was never answered"], "tab=state": ["paid 0"]},
    ),
    "edit-loses-sibling": (
        ["problem failed", "note finished-sibling"],
        {"": ["book_hotel raised LookupError('unknown city Lisbn')", "book_flight finished", 'flight "FL-208"']},
    ),
    "effect-before-interrupt": (
        ["note reruns-on-resume"],
        {"": ["ask answered", '→ "approve"', "ran again from its start"], "tab=state": ["booked true"]},
    ),
    "killed-after-charge": (
        ["stalled"],
        {"": ["Next charge", "its outcome is unknown", "last step"], "tab=state": ["cents 4900"]},
    ),
    "moved-class": (
        ["problem failed", "problem class-loaded-as-dict"],
        {"": ["send raised AttributeError", "quotes_v1.Quote", 'Quote(sku="desk", cents=25900)']},
    ),
    "nul-and-nan": (
        ["problem failed", "note unportable-value"],
        {"": ["publish raised", "Out of range float values"], "tab=state": [r"Net\u0000 amount", "score NaN"]},
    ),
    "odd-thread-ids": ([], {"tab=state": ['seen "slashes"']}),
    "parallel-write-conflict": (
        ["problem write-conflict"],
        {"": ['credit: verdict = "accept"', 'fraud: verdict = "refer"', "credit finished", "fraud finished"]},
    ),
    "pruned-delta-history": (
        ["problem missing-ancestors"],
        {"tab=state&at=1f2001df-afe8-6f8d-800a-fa3245b25409": ['notes incomplete [["pays by card"]]', "count 4"]},
    ),
    "renamed-node": ([], {"": ["approve waiting", "pay_cents: 120000"]}),
    "router-raised": (["problem router-raised"], {"": ["rota service unreachable", 'Wrote category "billing"']}),
    "second-question": (["problem stale-answer"], {"": ["confirm waiting", "Erase the account for good?"]}),
    "state-bloat": (
        ["note bloat", "note repeated-prompt"],
        {"": ["6 equal system messages", "of a state of 23 kB, which was 8 kB"], "tab=state": ["screenshot 8.2 kB"]},
    ),
    "subgraph-time-travel": (
        ["problem subgraph-restarted"],
        {"": ["replay", "editorial > review", "Tides, from 3 sources", "abandoned: editorial:cc3292ed"]},
    ),
    "tool-loop": (
        ["problem loop"],
        {"": ["run_sql 7 times", "same result 6 times", "select * from sales_2025", "Next tools"]},
    ),
}


def test_no_incident_is_left_out():
    assert set(CASES) == {file.parent.name for file in INCIDENTS.glob("*/case.md")}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("large_from", [0, 2**20])
def test_it_is_shown_and_diagnosed(name, large_from, site, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "_LARGE_BYTES", large_from)
    case = (INCIDENTS / name / "case.md").read_text()
    thread, status, head = re.search(r"Thread:\*\* `(.+?)`, (\w+), .* head `(.+?)`", case).groups()
    site.serve(copy_of(INCIDENTS / name, tmp_path))
    found = site.api("thread", id=thread)
    assert (found["status"], found["head_checkpoint_id"]) == (status, head)

    expected, views = CASES[name]
    findings = [f"{finding['severity']} {finding['check']}" for finding in found["findings"]]
    for wanted in expected:
        assert any(finding.endswith(wanted) for finding in findings), findings
    if expected and expected[0].startswith("problem"):
        assert findings[0] == expected[0]
        assert text_of(site.get("/")).count("threads need attention") == 1
        assert expected[0].split()[1] in {group["check"] for group in site.get("/api/v1/inbox").json()["groups"]}
    for query, phrases in views.items():
        page = site.thread(thread, **dict(pair.split("=") for pair in query.split("&") if pair))
        assert [phrase for phrase in phrases if phrase not in page] == [], page


@pytest.mark.parametrize("name", CASES)
def test_every_tab_of_every_step_opens(name, site, tmp_path):
    site.serve(copy_of(INCIDENTS / name, tmp_path))
    thread = site.api("threads")["threads"][0]["thread_id"]
    for ns in ["", *site.api("thread", id=thread)["namespaces"]]:
        for step in site.api("history", id=thread, ns=ns)["steps"][:6]:
            for tab in ("changes", "conversation", "state", "tasks", "operations", "raw"):
                page = site.thread(thread, ns=ns, at=step["checkpoint_id"], tab=tab, part="detail")
                assert f"Step {step['step']}" in page


def test_each_odd_id_is_reached_by_its_link(site, tmp_path):
    site.serve(copy_of(INCIDENTS / "odd-thread-ids", tmp_path))
    links = re.findall(r'<a class="strong" href="([^"]+)"', site.get("/sources/default/threads").content.decode())
    pages = [text_of(site.client.get(f"{html.unescape(link)}&tab=state")) for link in links]
    assert len({re.findall(r'seen "(.+?)"', page)[-1] for page in pages}) == 12


def test_a_skewed_timeline_follows_parent_links(site, tmp_path):
    site.serve(copy_of(INCIDENTS / "clock-skew", tmp_path))
    steps = site.api("history", id="deploy-41")["steps"]
    assert [step["parent_id"] for step in steps] == [*(step["checkpoint_id"] for step in steps[1:]), None]


def test_nan_is_no_change_where_it_was_not_written(site, tmp_path):
    site.serve(copy_of(INCIDENTS / "nul-and-nan", tmp_path))
    head = site.api("thread", id="scan-12")["head_checkpoint_id"]
    assert site.api("diff", id="scan-12", old=head, new=head) == []
    assert [revision["nodes"] for revision in site.api("blame", id="scan-12", path="score")] == [["extract"]]


@pytest.mark.parametrize(("name", "check"), [("renamed-node", "missing-node"), ("moved-class", "missing-class")])
def test_todays_code_tells_the_rest(name, check, installation, tmp_path):
    project = shutil.copytree(INCIDENTS / name, tmp_path / name)
    (project / "langgraph.json").write_text('{"graphs": {"agent": "./graph.py:graph"}}')
    options = ["--project", project, "--allow-weak-sandbox"]
    findings = installation.json("doctor", project / "store.sqlite", *options, status=1)
    assert (findings[0]["check"], findings[0]["severity"]) == (check, "problem")
