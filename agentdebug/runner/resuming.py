"""Runs a production thread for real, after a contained check that today's code still fits it."""

import traceback

from langgraph.types import Command

from .loading import Agent
from .natives import revive
from .saver import RowSaver
from .wire import Frame, Wire


def check(job: Frame, wire: Wire) -> Frame:
    agent = Agent(job)
    graph = agent.on(RowSaver(job, job["rows"], agent.serde))
    snapshot = graph.get_state(agent.config(job["thread_id"]))
    return {"graph": agent.name, "tasks": [task.name for task in snapshot.tasks]}


def resume(job: Frame, wire: Wire) -> Frame:
    agent = Agent(job)
    saver = RowSaver(job, job["rows"], agent.serde, lambda rows: wire.send("rows", rows=rows))
    graph = agent.on(saver, **({"store": agent.named(job["store"])} if job["store"] else {}))
    # Only by interrupt id: a bare value would answer whatever is asked next.
    answers = {key: revive(answer) for key, answer in job["answers"].items()}
    wire.send("starting")  # the worker's last look at the thread and the ledger, now that imports are done
    try:
        agent.invoke(graph, Command(resume=answers) if answers else None, agent.config(job["thread_id"]))
    except BaseException as error:
        held = type(error).__module__.startswith("agentdebug.sdk") and not isinstance(error, Exception)
        return {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc(), "held": held}
    return {}
