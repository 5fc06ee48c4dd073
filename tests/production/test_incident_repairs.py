"""Each incident that has a state repair is repaired through the API, and then goes on under plain LangGraph."""

import time
from unittest.mock import patch

import pytest
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.types import Command

from checkpoints.history.storage.ids import time_of
from tests.support.dashboard import Installation
from tests.support.incidents import Incident
from tests.support.servers import wait_for

CASES = {}
ANSWER = ChatGeneration(message=AIMessage("Here is the whole answer."))
RECORDED_BY = time_of("1f2038ee-e64c-67de-8007-107b8b7dce7a").timestamp() + 1
QUICK = ("edit-doubles-list", "parallel-write-conflict", "subgraph-time-travel", "model-error-as-reply")
# PostgreSQL refuses NUL, and copying through a saver would turn the moved class into a dict.
SQLITE_ONLY = ("nul-and-nan", "moved-class")


def incident(slug, thread_id):
    return lambda check: CASES.setdefault((slug, thread_id), check)


class Repairing:
    def __init__(self, dashboard, source, thread_id):
        self.operator, self.approver = dashboard.api("operator"), dashboard.api("approver")
        self.source, self.thread_id = source, thread_id

    def get(self, path, **query):
        return self.operator.get(f"sources/{self.source}/{path}", id=self.thread_id, **query)

    def fix(self, check, title=""):
        """Some findings come only once today's code has been looked at."""
        offered = lambda: [fix for fix in self.get("fixes") if fix["check"] == check and title in fix["title"]]  # noqa: E731
        return wait_for(offered, 60, f"a fix for {check}")[0]

    def __call__(self, check=None, title="", **request):
        request |= {"fix": self.fix(check, title)["id"]} if check else {}
        repair = self.operator.create("repairs", source=self.source, thread_id=self.thread_id, reason="x", **request)
        assert self.approver.approve("repairs", repair)["state"] == "applied"
        return repair


@incident("dangling-tool-call", "support-1041")
def dangling(repair, graph, module, config):
    repair("missing-tool-result", set={"messages[2].content": "No result: the call timed out."})
    messages = graph.invoke(None, config)["messages"]
    assert [message.type for message in messages] == ["human", "ai", "tool", "human", "human", "ai"]
    assert (messages[2].content, messages[2].status) == ("No result: the call timed out.", "error")


@incident("killed-after-charge", "order-5520")
def killed(repair, graph, module, config):
    assert repair("stalled", set={"receipt": "ch_1"})["rehearsal"]["run"]["nodes"] == ["ship"]
    assert (graph.invoke(None, config)["shipped"], module.CHARGES) == (True, [])


@incident("effect-before-interrupt", "invoice-311")
def mailed_once(repair, graph, module, config):
    assert len(repair(set={"decision": "approve"}, as_node="ask")["lost_questions"]) == 1
    assert (graph.invoke(None, config)["booked"], module.OUTBOX) == (True, [])


@incident("subgraph-time-travel", "article-17")
def inside_a_subgraph(repair, graph, module, config):
    (task,) = graph.get_state(config).tasks
    steps = repair.get("history", ns=f"editorial:{task.id}")["steps"]
    (before_write,) = (step for step in steps if step["next"] == ["write"])
    assert repair(at=before_write["checkpoint_id"], set={"sources": 5})["lost_work"] == ["write"]
    graph.invoke(None, config)
    assert module.RAN == ["write", "review"]
    assert graph.invoke(Command(resume="ok"), config)["draft"] == "Tides, from 5 sources"


@incident("edit-doubles-list", "basket-64")
def doubled(repair, graph, module, config):
    repair("doubled-list", "old items")
    assert graph.invoke(None, config)["total"] == 3500


@incident("renamed-node", "payout-204")
def renamed(repair, graph, module, config):
    assert repair("missing-node")["next"] == ["manager_approval"]
    assert graph.invoke(None, config)["__interrupt__"][0].value == {"pay_cents": 120000}
    assert graph.invoke(Command(resume="yes"), config)["paid"] is True


@incident("moved-class", "quote-73")
def moved(repair, graph, module, config):
    repair("class-loaded-as-dict")
    assert "__interrupt__" in graph.invoke(None, config)
    assert graph.invoke(Command(resume="yes"), config)["letter"] == "desk costs 25900"


@incident("nul-and-nan", "scan-12")
def unportable(repair, graph, module, config):
    repair("unportable-value")
    values = graph.invoke(None, config)
    assert (values["score"], "\0" in values["text"], graph.get_state(config).next) == (None, False, ())


@incident("concurrent-runs", "chat-350")
def lost_turn(repair, graph, module, config):
    repair("concurrent-runs")
    said = [message.content for message in graph.invoke({"messages": ["Thanks"]}, config)["messages"]]
    assert said[-4:] == ["Cancel the booking", "Noted: Cancel the booking", "Thanks", "Noted: Thanks"]
    assert "Noted: Make it four people" in said


@incident("state-bloat", "daily-digest")
def bloated(repair, graph, module, config):
    size = lambda: len(graph.checkpointer.serde.dumps_typed(graph.get_state(config).values)[1])  # noqa: E731
    before = size()
    repair("repeated-prompt", set={"screenshot": ""})
    assert size() < before / 3
    assert graph.invoke({"messages": ["Again"]}, config)["messages"][-1].content == "Done."


@incident("tool-loop", "analyst-6")
def looping(repair, graph, module, config):
    repair("loop")
    assert graph.invoke(None, config)["messages"][-1].content == "That table is not available."


@incident("clock-skew", "deploy-41")
def skewed(repair, graph, module, config):
    assert repair("clock-skew")["lost_work"] == []
    assert (graph.invoke(None, config)["deployed"], graph.get_state(config).next, module.DEPLOYS) == (True, (), [])


@incident("pruned-delta-history", "notes-pruned")
def pruned(repair, graph, module, config):
    whole = graph.get_state({"configurable": {"thread_id": "notes-intact"}}).values["notes"]
    repair("missing-ancestors", set={"notes": whole})
    assert graph.invoke({"notes": ["new"]}, config) == {"notes": [*whole, "new"], "count": 5}


@incident("parallel-write-conflict", "loan-58")
def conflict(repair, graph, module, config):
    assert {"node": "credit", "key": "verdict"} in repair("write-conflict", "`fraud`")["overruled"]
    assert graph.invoke(None, config)["letter"] == "Outcome: refer"


@incident("router-raised", "ticket-700")
@incident("router-raised", "ticket-701")
def router(repair, graph, module, config):
    assert repair("router-raised")["next"] == ["assign"]
    assert graph.invoke(None, config)["queue"] == "billing"


@incident("edit-drops-goto", "claim-19")
def goto(repair, graph, module, config):
    assert repair("edit-ended-thread")["next"] == ["payout"]
    assert graph.invoke(None, config)["__interrupt__"][0].value == {"pay_cents": 9000}
    assert graph.invoke(Command(resume="yes"), config)["paid"] == 9000


@incident("edit-loses-sibling", "trip-12")
def sibling(repair, graph, module, config):
    assert repair(set={"city": "Lisbon"})["lost_work"] == []
    assert (graph.invoke(None, config)["itinerary"], module.BOOKED) == ("FL-208 + H-31", [])


def said(graph, config):
    return [message.text for message in graph.get_state(config).values["messages"]]


@incident("model-error-as-reply", "faq-48")
def error_as_reply(repair, graph, module, config):
    assert repair("error-as-reply")["next"] == ["model"]
    with patch.object(module.Scripted, "_generate", return_value=ChatResult(generations=[ANSWER])):
        graph.invoke(None, config)
    assert said(graph, config)[1:] == [ANSWER.text]


@incident("cut-off-reply", "lease-14")
def cut_off(repair, graph, module, config):
    before = said(graph, config)
    assert repair("cut-off-reply")["next"] == ["model"]
    with patch.object(module.Scripted, "_generate", return_value=ChatResult(generations=[ANSWER])):
        graph.invoke(None, config)
    assert said(graph, config) == [*before[:-1], ANSWER.text]


@incident("filtered-reply", "chem-9")
def filtered(repair, graph, module, config):
    repair("filtered-reply")
    assert graph.invoke(None, config)["messages"][-1].text == "We open at nine."


@incident("summary-lost-history", "audit-23")
def lost_summary(repair, graph, module, config):
    repair("lost-summary")
    assert "Only report" in said(graph, config)[0]
    assert not any("too long to summarize" in text for text in said(graph, config))


@incident("resent-history", "home-13")
def resent(repair, graph, module, config):
    once = list(dict.fromkeys(said(graph, config)))
    assert repair("resent-history")["next"] == []
    assert said(graph, config) == once


@incident("parallel-edit-lost", "site-10")
def lost_write(repair, graph, module, config):
    repair("lost-write")
    assert "8:00" in graph.get_state(config).values["files"]["/hours.txt"].split()


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """Only the incidents that this run has selected."""
    backend, folder = request.param, tmp_path_factory.mktemp("incidents")
    calls = [item.callspec.params for item in request.session.items if item.module is request.module]
    url = lambda: request.getfixturevalue("postgres").create() if backend == "postgres" else None  # noqa: E731
    incidents = {slug: Incident(slug, folder, url()) for slug in {p["slug"] for p in calls if p["served"] == backend}}
    (folder / "agentdebug.toml").write_text("".join(found.table() for found in incidents.values()))
    with Installation(folder).serving("serve") as dashboard:
        yield dashboard, incidents


@pytest.mark.parametrize(
    ("served", "slug", "thread_id"),
    [
        pytest.param(backend, slug, thread_id, marks=[] if backend == "sqlite" and slug in QUICK else pytest.mark.full)
        for backend in ("sqlite", "postgres")
        for slug, thread_id in CASES
        if backend == "sqlite" or slug not in SQLITE_ONLY
    ],
    indirect=["served"],
    scope="module",
)
def test_it_is_repaired_and_goes_on(served, slug, thread_id):
    dashboard, incidents = served
    # The stores were recorded on a given day. LangGraph's new ids must sort after theirs, whatever today is.
    ahead = max(0, RECORDED_BY - time.time())
    with incidents[slug].plain(thread_id) as plain, patch("langgraph.checkpoint.base.id.time") as clock:
        clock.time_ns = lambda: time.time_ns() + int(ahead * 1e9)
        CASES[slug, thread_id](Repairing(dashboard, slug, thread_id), *plain)
