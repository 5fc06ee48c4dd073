"""Runs a copy of a thread until it ends, fails, or needs something from the operator."""

import difflib
from collections.abc import Callable, Iterator
from typing import Any

from langgraph.errors import GraphRecursionError
from langgraph.types import Command
from pydantic import ValidationError

from ..common.tracebacks import own_traceback, reason_of
from ..errors import Refusal
from ..graphs.code import reach_of
from ..graphs.edits import Editor
from ..graphs.loader import Agent
from ..graphs.objects import revive
from ..protocol import received
from ..protocol.results import Ask, Finding, ForkResult, ForkStop
from ..replay import baseline_walk
from ..replay.attempts import Unanswered
from ..replay.base_process import BaseProcess, BaseReply
from ..replay.baseline_walk import AT_ONCE
from ..replay.comparison import findings, omissions
from ..replay.experiment import ONE_STEP, Experiment
from ..replay.lessons import GRAPH, Lessons, position_of
from ..replay.patches import interceptor
from ..replay.recording import Position, Recording, digest
from ..replay.threads import Thread
from ..sandbox import files, origins
from ..stand_ins import embeddings, tokens
from ..stand_ins.listed_tools import catalogue
from ..stand_ins.memory_store import SandboxStore, rows_in
from ..wire import Wire


def fork(job: received.Fork, wire: Wire) -> ForkResult:
    try:
        return _fork(job, wire)
    finally:
        interceptor().answerer = None  # another kind of job may follow in this process


def _fork(job: received.Fork, wire: Wire) -> ForkResult:
    if job["own_thread_id"] and job["level"] == "kernel":
        job["thread_id"] = job["thread"]["id"]
    base = BaseProcess.started
    base_reply: BaseReply = base.ask({"job": job}) if base else {}
    job["as_it_ran"] = not job["base"]["changed"] and not _newer_code(job)
    agent = baseline_walk.load(job, base_reply.get("graph", ""))
    if base and "learnt" in base_reply:
        recording = Thread(agent, job, job["start"], SandboxStore()).recording()
        lessons = Lessons(base_reply["learnt"], lambda key: base.ask({"request": key}).get("request"), from_base=True)
    else:
        baseline = baseline_walk.learn(agent, job)
        recording, lessons = baseline.recording, Lessons(baseline.learnt, baseline.requests.get, from_base=False)
    _check_fakes(agent, job)
    nodes = [] if job["replay"] else _nodes(agent, recording)
    if not job["rows"] and job["until"] not in ("", AT_ONCE, ONE_STEP, *nodes):
        raise Refusal(f"The graph has no node {job['until']!r} to pause before. Its nodes are: {', '.join(nodes)}.")

    store = SandboxStore([*rows_in(agent.graph.store), *job["memory"], *job["memory_written"]])
    experiment = interceptor().answerer = Experiment(agent, recording, job, lessons, wire, store)
    thread = Thread(agent, job, job["rows"] or job["start"], store)
    if lessons.from_base:
        experiment.findings += omissions.moved_breakpoints(agent.graph, lessons.learnt["breakpoints"], recording)
        experiment.findings += omissions.lowered_limit(agent.graph, lessons.learnt["step_limit"], recording)
    stop = _started(thread, experiment, job, wire) or _run(thread, experiment, lessons, job)
    if experiment.fault:
        raise experiment.fault
    found = [*experiment.findings, *_unchecked(experiment, lessons, job, base_reply.get("refusal", ""))]
    used = sorted(origins.imported_files() | files.opened)
    return {
        "graph": agent.name,
        "nodes": nodes,
        **stop,
        "findings": found,
        "files": used,
        "code": experiment.changes.fingerprints,
    }


def _nodes(agent: Agent, recording: Recording) -> list[str]:
    """Returns the nodes of every graph that the agent reaches, and those that the source ran."""
    graphs = [agent.graph, *(graph for _, graph in agent.graph.get_subgraphs(recurse=True))]
    graphs += (agent.reach or reach_of(agent.graph)).graphs
    ran = {position[-1][1] for position in recording.tasks}
    return sorted({*ran, *(node for graph in graphs for node in graph.nodes)} - {"__start__", "@task"})


def _newer_code(job: received.Fork) -> set[str]:
    """Returns the Python files that are newer than the thread, and that no base has an older form of."""
    return {file for file, at in job["base"]["unversioned"].items() if file.endswith(".py") and at > job["began"]}


def _check_fakes(agent: Agent, job: received.Fork) -> None:
    """Refuses a fake for an unknown tool. A node may build a tool as it runs, so a name in the code is enough."""
    known = {*catalogue.built, *job["thread"]["tools"]}
    if strangers := set(job.get("own_fakes", ())) - known - {embeddings.FAKE, tokens.FAKE}:
        reach = reach_of(agent.graph)
        named = {label.rpartition(".")[2].rpartition(" ")[2] for label in reach.digests} - set(agent.graph.nodes)
        for name in sorted(strangers - reach.texts.keys() - named):
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Its tools are: {', '.join(sorted(known)) or 'none'}."
            raise Refusal(f"The agent has no tool {name!r}, so there is nothing to fake. {hint}")


def _started(thread: Thread, experiment: Experiment, job: received.Fork, wire: Wire) -> ForkStop | None:
    """Makes the edits. Returns where the fork has stopped, or None if it should run."""
    if not job["rows"]:
        try:
            _edit(thread, experiment, job)
        except Unanswered:  # a router has called a model
            return {"outcome": "needs_answer", "asks": experiment.outside.asks}
        wire.send({"type": "rows", "rows": thread.saver.rows()})
    thread.saver.emit = lambda rows: wire.send({"type": "rows", "rows": rows})
    return {"outcome": "paused", "asks": []} if job["until"] == AT_ONCE else None


def _edit(thread: Thread, experiment: Experiment, job: received.Fork) -> None:
    if job["edits"] or job["as_node"]:
        editor = Editor(thread.graph, thread.saver, thread.config, job["ns"], through_tools=True)
        editor.set_in_place(editor.new_values(job["edits"], rerouted=bool(job["as_node"])))
        if job["as_node"]:
            editor.route_as(job["as_node"], {})
    if not job["as_node"] and (missing := set(job["due"]) - set(thread.graph.nodes)):
        if not job["replay"]:
            raise Refusal(
                f"Today's graph has no node {min(missing)!r}, which this step would run next."
                " Route the fork as another node, or fork from another step."
            )
        gone = findings.finding("diverged", None, f"today's graph has no node `{min(missing)}`")
        experiment.findings.append({**gone, "step": thread.snapshot().metadata["step"] + 1})


def _run(thread: Thread, experiment: Experiment, lessons: Lessons, job: received.Fork) -> ForkStop:
    """Runs the fork, and gives it the source's answers and later turns, until it cannot go on."""
    answer = _answerer(lessons.learnt["answers"] if job["follow"] else {}, experiment.recording, job)
    turns = lessons.learnt["turns"][job["turns_taken"] :] if job["follow"] else []
    value: Any = None
    paused_at = None
    while True:
        error = thread.advance(value)
        if experiment.asks:
            return {"outcome": "needs_answer", "asks": list(experiment.asks.values())}
        head, questions = thread.snapshot(), thread.questions()
        # A replay stops without asking at a task that the source did not get to either.
        stopped, error = isinstance(error, Unanswered), None if isinstance(error, Unanswered) else error
        if experiment.paused or experiment.fault:
            return {"outcome": "paused", "asks": []}
        answers = {} if error else answer(questions)
        if (answers or not questions) and (update := _update_to_follow(thread, head, lessons, job)):
            value = Command(resume=answers or None, update=update)
        elif answers:
            value = Command(resume=answers)
        elif turns and (turns[0][0] == thread.last_seen() or (job.get("any_wording") and not (error or head.next))):
            value = thread.saver.load(job["turns"][turns.pop(0)[1]])
        elif error:
            trace = own_traceback(error)
            return {"outcome": "failed", "asks": [], "error": _why(error, job), "traceback": trace}
        elif stopped:
            return {"outcome": "paused", "asks": []}
        elif job["follow"] and head.next and not questions and paused_at != head.config and _went_on(experiment, head):
            value, paused_at = None, head.config
        else:
            asks = [_ask(question, experiment) for question in questions]
            return {"outcome": "interrupted" if head.next or asks else "finished", "asks": asks}


def _update_to_follow(thread: Thread, head: Any, lessons: Lessons, job: received.Fork) -> list[tuple[str, Any]]:
    """Returns what the source's caller wrote here, if the fork has stopped in the way that the caller saw."""
    seen = job["follow"] and lessons.learnt["updates"].get(str(head.metadata.get("step")))
    return thread.update_due() if seen and seen == thread.last_seen() else []


def _why(error: BaseException, job: received.Fork) -> str:
    if isinstance(error, GraphRecursionError):
        return (
            f"The fork was stopped after {job['max_steps']} steps, the sandbox's step limit."
            " To allow more, raise max_steps in the source's sandbox table."
        )
    if isinstance(error, MemoryError):
        return (
            f"The fork ran out of memory: the sandbox's memory limit is {job['containment']['memory_mb']} MB."
            " To allow more, raise memory_mb in the source's sandbox table."
        )
    if isinstance(error, ValidationError):  # its own text quotes the state
        return f"ValidationError in {error.title}: {reason_of(error)}"
    return f"{type(error).__name__}: {error}"


def _went_on(experiment: Experiment, head: Any) -> bool:
    """Tells whether the source was resumed from the breakpoint that the fork has reached."""
    step = head.metadata["step"] + 1
    return any(key[0][0] == step and task.finished for key, task in experiment.recording.tasks.items())


def _answerer(
    learnt: dict[str, list[tuple[Position, int]]], recording: Recording, job: received.Fork
) -> Callable[[list[Any]], dict[str, Any]]:
    """Returns a function that answers questions: with the operator's answers, or else with the source's."""
    written = dict(job["answers"])
    known = {
        asked: [recording.tasks[position_of(position)].answers[number] for position, number in places]
        for asked, places in learnt.items()
    }
    for asked, given in reversed(job["interrupt_answers"]):
        known.setdefault(asked, []).insert(0, revive(given))

    def answer(questions: list[Any]) -> dict[str, Any]:
        answers = {}
        for question in questions:
            if _key(question) in written:
                answers[question.id] = revive(written.pop(_key(question)))
            elif recorded := known.get(digest(question.value)):
                answers[question.id] = recorded.pop(0)
        return answers

    return answer


def _key(question: Any) -> str:
    return digest(["interrupt", question.id, question.value])


def _ask(question: Any, experiment: Experiment) -> Ask:
    position = experiment.asked_at.get(question.id, ())
    recorded = experiment.recording.tasks.get(position)
    hint = recorded.answers[0] if recorded and recorded.answers else None
    node = position[-1][1] if position else ""
    return {
        "kind": "interrupt",
        "key": _key(question),
        "node": node,
        "name": node,
        "asked": digest(question.value),
        "content": findings.for_server({"request": question.value, "hint": hint}),
    }


def _unchecked(experiment: Experiment, lessons: Lessons, job: received.Fork, base_problem: str) -> Iterator[Finding]:
    """Yields a finding for each thing that the run as a whole could not check."""
    gap, reach = job["gap"], experiment.agent.reach
    if gap and reach and (labels := experiment.changes.certain(GRAPH, reach)):
        text = f"{gap} The code has changed ({findings.listed(labels)})."
        cause = "the code changed, and some steps cannot be run again"
        yield {**findings.finding("unverified", None, cause, text), "name": cause}
    unknown = experiment.changes.unknown & set(lessons.learnt["files"])
    if unknown and (experiment.used_recording or gap):
        names = findings.listed(unknown)
        why = f"the base does not load. {base_problem}" if base_problem else "there is no base that has the older form."
        text = f"{names} changed after the thread ran, and {why} So a changed prompt or tool would not show."
        yield findings.finding("unknown", None, f"{names} changed, with no base to compare with", text)
