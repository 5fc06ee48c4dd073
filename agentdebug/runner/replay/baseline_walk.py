"""Walks the source's own path to its end with the baseline, in this process or in the base's."""

from collections import Counter
from typing import Any

from langgraph.types import Command

from ..graphs import from_values
from ..graphs.code import reach_of
from ..graphs.loader import Agent
from ..graphs.structure import breakpoints, own_step_limit
from ..protocol import received
from ..sandbox import files, origins
from ..stand_ins import embeddings
from ..stand_ins.memory_store import SandboxStore, StoreInUse, rows_in
from .baseline import Baseline
from .lessons import GRAPH
from .patches import interceptor
from .recording import digest
from .threads import Thread

AT_ONCE = "^"


def load(job: received.Fork, suggested: str = "") -> Agent:
    """Loads the agent, after putting in place what the project reads as it is imported."""
    interceptor().answerer = None
    StoreInUse.target = SandboxStore(job["memory"])
    embeddings.index.fake = job["fakes"].get(embeddings.FAKE)
    agent = Agent(job, suggested)
    from_values.complete(agent, job)
    if job["base"]["changed"]:
        agent.reach = reach_of(agent.graph, agent.context)  # now, before a run has changed any of its data
    return agent


def learn(agent: Agent, job: received.Fork) -> Baseline:
    """Runs the baseline over the source thread, and returns it with what it has learnt."""
    source = Thread(agent, job, job["start"], SandboxStore([*rows_in(agent.graph.store), *job["memory"]]))
    baseline = interceptor().answerer = Baseline(agent, source.recording(), job)
    if job["recording"] and job["until"] != AT_ONCE:
        _walk(source, baseline, job)
    if baseline.fault:
        raise baseline.fault
    baseline.learnt["files"] = sorted(origins.imported_files() | files.opened)
    if job.get("is_base") and agent.reach:
        baseline.learnt |= {"breakpoints": list(breakpoints(agent.graph)), "step_limit": own_step_limit(agent.graph)}
        baseline.code.add(GRAPH, agent.reach)
    return baseline


def _walk(source: Thread, baseline: Baseline, job: received.Fork) -> None:
    turns = list(enumerate(job["turns"]))
    given: Counter[Any] = Counter()
    value: Any = None
    stuck_at = None
    while not baseline.fault:
        error = source.advance(value)
        head = source.snapshot()
        answers = {}
        for question in source.questions():
            position = baseline.asked_at.get(question.id, ())
            recorded = baseline.recording.tasks.get(position)
            if recorded and given[position] < len(recorded.answers):
                answers[question.id] = recorded.answers[given[position]]
                baseline.learnt["answers"].setdefault(digest(question.value), []).append((position, given[position]))
                given[position] += 1
        if (answers or not source.questions()) and (update := source.update_due()):
            baseline.learnt["updates"][str(head.metadata["step"])] = source.last_seen()
            value = Command(resume=answers or None, update=update)
        elif answers:
            value = Command(resume=answers)
        elif turns and turns[0][1]["after_step"] == head.metadata.get("step"):
            baseline.learnt["turns"].append((source.last_seen(), turns[0][0]))
            value = source.saver.load(turns.pop(0)[1])
        elif head.next and not error and not source.questions() and stuck_at != head.config:  # a breakpoint
            value, stuck_at = None, head.config
        else:
            return
