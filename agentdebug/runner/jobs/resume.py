"""Runs a production thread for real, after a contained check that today's code still fits it."""

import signal
import traceback
from typing import Any

from langgraph import runtime
from langgraph.checkpoint.base import id as ids
from langgraph.types import Command

from ..common.ledgers import LedgerCheck
from ..graphs.loader import Agent
from ..graphs.objects import revive
from ..graphs.ownership import must_be_the_threads_own
from ..graphs.saver import RowSaver
from ..graphs.structure import context_schema, unvalidated
from ..protocol import received
from ..protocol.results import CheckResult, ResumeResult
from ..protocol.rows import Rows
from ..wire import Wire
from .examine import graph_fit, validation
from .ledgers import guarded_nodes


def check(job: received.Check) -> CheckResult:
    """Says what today's code would do with the thread. It runs in the sandbox, and runs no node."""
    agent = Agent(job)
    must_be_the_threads_own(agent, job)
    graph = agent.on(RowSaver(job, job["rows"], agent.serde))
    with unvalidated():
        snapshot = graph.get_state(agent.config(job["thread_id"]))
    return {
        "graph": agent.name,
        "tasks": [task.name for task in snapshot.tasks],
        "context": context_schema(graph),
        "guarded": guarded_nodes(graph),
        **graph_fit(graph, job),
        **validation(graph, snapshot.values, snapshot.values, job["invariants"]),
    }


def resume(job: received.Resume, wire: Wire) -> ResumeResult:
    """Runs the thread onward, and has the worker store each step."""
    ledgers = LedgerCheck(job)
    agent = Agent(job)
    ledgers.before_the_first_step()

    def store(rows: Rows) -> None:
        if wire.send({"type": "rows", "rows": rows}) == "drain" and control:
            control["control"].request_drain()

    saver = RowSaver(job, job["rows"], agent.serde, store)
    graph = agent.on(saver, **({"store": agent.named(job["store"])} if job["store"] else {}))
    # Only by interrupt id: a bare value would answer whatever is asked next.
    answers = {key: revive(answer) for key, answer in job["answers"].items()}
    _sort_new_ids_after(max(row["id"] for row in job["rows"]["checkpoints"]))
    control = _drain_on_signal()
    # The imports are done, so the worker takes its last look at the thread and the ledger.
    wire.send({"type": "starting"})
    try:
        agent.invoke(graph, Command(resume=answers) if answers else None, agent.config(job["thread_id"]), **control)
    except BaseException as error:
        if type(error).__name__ == "GraphDrained":
            return {"drained": True}
        held = type(error).__module__.startswith("agentdebug.sdk") and not isinstance(error, Exception)
        return {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc(), "held": held}
    return {}


def _drain_on_signal() -> dict[str, Any]:
    """Makes SIGUSR1 stop the run between two steps. A LangGraph that cannot do that is killed by the worker."""
    control = getattr(runtime, "RunControl", lambda: None)()
    signal.signal(signal.SIGUSR1, lambda *_: control and control.request_drain("cancelled"))
    return {"control": control} if control else {}


def _sort_new_ids_after(checkpoint_id: str) -> None:
    """Makes new ids sort after this one. If our clock were behind the last writer's, they would not become the head."""
    if len(checkpoint_id) == 36 and checkpoint_id[14] == "6":
        ids._last_v6_timestamp = int(checkpoint_id[:8] + checkpoint_id[9:13] + checkpoint_id[15:18], 16)  # type: ignore[assignment]
