"""Runs a copy of a thread until it ends, fails, or needs something from the operator."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Any

from langgraph.errors import GraphRecursionError
from langgraph.types import Command

from .graphs import from_values
from .graphs.edits import NULL_TASK, Editor
from .graphs.loader import Agent, node_bodies, tools_of
from .graphs.objects import revive
from .graphs.saver import RowSaver
from .replay.baseline import Baseline, Unanswered
from .replay.experiment import Experiment, own_traceback, shown
from .replay.memory_store import SandboxStore, StoreInUse
from .replay.patches import interceptor
from .replay.recording import Recording, digest
from .wire import Frame, Refusal, Wire

AT_ONCE = "^"


class SandboxSaver(RowSaver):
    def keeps(self, channel: str, value: Any) -> bool:
        """Stopping to ask is no failure of the node, nor of the siblings cancelled with it."""
        return not isinstance(value, Unanswered | asyncio.CancelledError)


class Thread:
    """One copy of the thread, in its own saver and Store."""

    def __init__(self, agent: Agent, job: Frame, rows: Frame, store: SandboxStore) -> None:
        StoreInUse.target = store
        self._agent = agent
        self.saver = SandboxSaver(job, rows, agent.serde)
        self.graph = agent.on(self.saver, store=store, cache=None)
        self.config = {**agent.config(job["thread_id"]), "recursion_limit": job["max_steps"]}

    def advance(self, value: Any) -> BaseException | None:
        try:
            self._agent.invoke(self.graph, value, self.config)
        except (Exception, Unanswered) as error:
            return error
        return None

    def snapshot(self) -> Any:
        """Of the stored head. The live view would apply pending writes, and raise if they conflict."""
        head = self.saver.get_tuple(self.config)
        return self.graph.get_state(head.config if head else self.config)

    def subgraph_values(self) -> list[Any]:
        places = [{"configurable": {"thread_id": "", "checkpoint_ns": ns}} for ns in self.saver.checkpoints if ns]
        return [saved.checkpoint["channel_values"] for saved in map(self.saver.get_tuple, places) if saved]

    def questions(self) -> list[Any]:
        return [question for task in self.snapshot().tasks if task.result is None for question in task.interrupts]

    def closing(self) -> str:
        """What the user saw when the agent stopped, and so what their next turn was a reply to."""
        snapshot = self.snapshot()
        messages = snapshot.values.get("messages") if isinstance(snapshot.values, dict) else None
        return digest([snapshot.next, messages[-1:] if isinstance(messages, list) else None])


class Script:
    """The source's later user turns and interrupt answers, by what they responded to."""

    def __init__(self) -> None:
        self.answers: dict[str, list[Any]] = {}
        self.turns: list[tuple[str, Frame]] = []


def fork(job: Frame, wire: Wire) -> Frame:
    calls = interceptor()
    StoreInUse.target = SandboxStore(job["memory"])  # for what the project reads as it is imported
    agent = Agent(job)
    from_values.complete(agent, job)
    tool_nodes = {name for name, body in node_bodies(agent.graph) if tools_of(body)}

    source = Thread(agent, job, job["start"], SandboxStore(job["memory"]))
    start = [source.snapshot().values, *source.subgraph_values()]
    baseline = calls.answerer = Baseline(Recording(job["recording"], start, source.saver.load), tool_nodes)
    script = _learn(source, baseline, job) if job["recording"] and job["until"] != AT_ONCE else Script()

    store = SandboxStore([*job["memory"], *job["memory_written"]])
    experiment = calls.answerer = Experiment(baseline, tool_nodes, job, wire, store)
    thread = Thread(agent, job, job["rows"] or job["start"], store)
    if not job["rows"]:
        _edit(thread, job)
        wire.send("rows", rows=thread.saver.rows())
    thread.saver.emit = lambda rows: wire.send("rows", rows=rows)
    if job["until"] == AT_ONCE:
        return {"graph": agent.name, "outcome": "paused"}
    return {"graph": agent.name, **_run(thread, experiment, script if job["follow"] else Script(), job)}


def _edit(thread: Thread, job: Frame) -> None:
    if job["edits"] or job["as_node"]:
        editor = Editor(thread.graph, thread.saver, thread.config, job["ns"])
        editor.set_in_place(editor.new_values(job["edits"]))
        if job["as_node"]:
            editor.route_as(job["as_node"], {})
    if not job["as_node"] and (missing := set(job["due"]) - set(thread.graph.nodes)):
        raise Refusal(f"Today's graph has no node {min(missing)!r}, which this step would run next.")


def _learn(source: Thread, baseline: Baseline, job: Frame) -> Script:
    """Walks the source's own path to its end."""
    script = Script()
    turns = list(job["turns"])
    given: Counter[Any] = Counter()
    value: Any = None
    stuck_at = None
    while True:
        source.advance(value)
        head = source.snapshot()
        answers = {}
        for question in source.questions():
            position = baseline.asked_at.get(question.id, ())
            recorded = baseline.recording.tasks.get(position)
            known = _answers_of(source, recorded.answers) if recorded else []
            if given[position] < len(known):
                answers[question.id] = known[given[position]]
                given[position] += 1
                script.answers.setdefault(digest(question.value), []).append(answers[question.id])
        if answers:
            value = Command(resume=answers)
        elif turns and turns[0]["after_step"] == head.metadata.get("step"):
            script.turns.append((source.closing(), turns[0]))
            value = source.saver.load(turns.pop(0))
        elif head.next and stuck_at != head.config:  # perhaps only a breakpoint
            value, stuck_at = None, head.config
        else:
            return script


def _answers_of(source: Thread, rows: list[Frame]) -> list[Any]:
    """A task's own list of answers can lack the last, which then lies under the null task."""
    answers: list[Any] = []
    for row in rows:
        value = source.saver.load(row)
        if row["task_id"] != NULL_TASK:
            answers += value
        elif not answers or answers[-1] != value:
            answers.append(value)
    return answers


def _run(thread: Thread, experiment: Experiment, script: Script, job: Frame) -> Frame:
    answer = _answerer(script, job)
    turns = script.turns[job["turns_taken"] :]
    value: Any = None
    paused_at = None
    while True:
        error = thread.advance(value)
        if experiment.asks:
            return {"outcome": "needs_answer", "asks": list(experiment.asks.values())}
        if experiment.paused:
            return {"outcome": "paused"}
        head, questions = thread.snapshot(), thread.questions()
        if not error and (answers := answer(questions)):
            value = Command(resume=answers)
        elif turns and turns[0][0] == thread.closing():
            value = thread.saver.load(turns.pop(0)[1])
        elif error:
            return {
                "outcome": "failed",
                "error": _why(error, job),
                "traceback": own_traceback(error),
            }
        elif job["follow"] and head.next and not questions and paused_at != head.config and _went_on(experiment, head):
            value, paused_at = None, head.config
        else:
            asks = [_ask(question, experiment) for question in questions]
            return {"outcome": "interrupted" if head.next or asks else "finished", "asks": asks}


def _why(error: BaseException, job: Frame) -> str:
    if isinstance(error, GraphRecursionError):
        return f"It was stopped after {job['max_steps']} steps, the sandbox's step limit."
    if isinstance(error, MemoryError):
        return f"It ran out of memory: the sandbox's memory limit is {job['containment']['memory_mb']} MB."
    return f"{type(error).__name__}: {error}"


def _went_on(experiment: Experiment, head: Any) -> bool:
    """Whether the source was resumed from the breakpoint that the fork has reached."""
    step = head.metadata["step"] + 1
    return any(key[0][0] == step and task.finished for key, task in experiment.recording.tasks.items())


def _answerer(script: Script, job: Frame) -> Callable[[list[Any]], dict[str, Any]]:
    written = dict(job["answers"])
    for asked, given in reversed(job["interrupt_answers"]):
        script.answers.setdefault(asked, []).insert(0, revive(given))

    def answer(questions: list[Any]) -> dict[str, Any]:
        answers = {}
        for question in questions:
            if _key(question) in written:
                answers[question.id] = revive(written.pop(_key(question)))
            elif recorded := script.answers.get(digest(question.value)):
                answers[question.id] = recorded.pop(0)
        return answers

    return answer


def _key(question: Any) -> str:
    return digest(["interrupt", question.id, question.value])


def _ask(question: Any, experiment: Experiment) -> Frame:
    position = experiment.asked_at.get(question.id, ())
    recorded = experiment.recording.tasks.get(position)
    hint = experiment.recording.load(recorded.answers[0]) if recorded and recorded.answers else None
    if recorded and recorded.answers and recorded.answers[0]["task_id"] != NULL_TASK:
        hint = hint[0] if hint else None
    node = position[-1][1] if position else ""
    ask = {"kind": "interrupt", "key": _key(question), "node": node, "name": node, "asked": digest(question.value)}
    return {**ask, "content": shown({"request": question.value, "hint": hint})}
