"""Holds what the two passes of a fork share: finding a task in the recording, and comparing the two.

Checkpoints do not hold what a model was asked. The baseline replays the source unedited, under the code that it ran
under, to learn that. The experiment then gives a recorded answer only to an unchanged request.
"""

import builtins
import json
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from langchain_core.messages import RemoveMessage, convert_to_messages
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import Interrupt

from ..graphs import defaults, from_values
from ..graphs.code import Reach, reach_of, routes
from ..graphs.loader import Agent, import_scope
from ..graphs.structure import all_graphs, handlers_of, node_bodies, tools_of
from ..protocol import received
from ..sandbox import origins, scopes
from ..stand_ins.chance import ID_START
from ..stand_ins.clock import Clock
from .attempts import Attempt, Steps, restorer
from .comparison.nondeterminism import ENOUGH_DRAWS, Luck, only_chance
from .learnt import Outcome
from .recording import RUN, Position, RecordedTask, Recording, digest, messages_in, messages_of
from .threads import SandboxSaver
from .values import leaves, plain, without_addresses

START, RESUME = "__start__", "__resume__"
STORE = "read the Store"
_FEW_DRAWS, _MANY_DRAWS, _DRAWING_SECONDS = 8, 400, 1.5


class Pass:
    def __init__(self, agent: Agent, recording: Recording, job: received.Fork) -> None:
        self.agent, self.recording, self.job = agent, recording, job
        self.asked_at: dict[str, Position] = {}  # by interrupt id
        self.tool_nodes = {name for name, body in node_bodies(agent.graph) if tools_of(body)}
        self.contained = job["level"] == "kernel"  # so a tool's own code may be tried
        self.outside = Attempt(self)  # routers that run during an edit belong to no task
        self.fault: BaseException | None = None  # of the sandbox's own, which must not pass for the agent's
        channels = [pair for graph in all_graphs(agent.graph) for pair in getattr(graph, "channels", {}).items()]
        self._unsaved = {name for name, channel in channels if type(channel).__name__ == "UntrackedValue"}
        self._runs: dict[str, str] = {}  # the recorded run that each subgraph run stands for, by its namespace
        self._restorers: dict[Position, Callable[[], None]] = {}
        self._started = time.time()

    def fake(self, attempt: Attempt, name: str) -> Any:
        """Returns the operator's fake for something that is not a tool, such as a token count."""
        return None

    def owns(self, task: Any) -> bool:
        """Tells whether the task's graph keeps checkpoints in this thread. If not, it is part of the task around it."""
        saver = task.config["configurable"].get("__pregel_checkpointer")
        return isinstance(saver, SandboxSaver) and (in_a_call(task) or _graph_ns(task) in saver.opened)

    def begin(self, task: Any) -> Attempt:
        """Returns the first attempt at a task."""
        outer = scopes.attempt()
        attempt = Attempt(self, task, self._position(task, outer), (*(outer.path if outer else ()), task.name))
        attempt.outer, attempt.scope = outer, self._scope(attempt, 0)
        if outer:
            outer.nested = True
            attempt.scope.fresh = outer.scope.fresh
        self._restorers[attempt.position] = restorer(task)
        with scopes.entered(attempt.scope):
            defaults.make_again(task)
        attempt.input = digest([attempt.path, task.input, attempt.resumed_with])
        return attempt

    def again(self, last: Attempt, *, draw: int = 0, **choices: Any) -> Attempt:
        """Takes an attempt back, and returns the next one."""
        last.take_back()
        self._restorers[last.position]()
        attempt = Attempt(self, last.task, last.position, last.path, last.input, last.outer, lesson=last.lesson)
        vars(attempt).update(choices)
        attempt.scope = self._scope(attempt, draw)
        attempt.scope.skips_sleep, attempt.scope.fresh = True, last.scope.fresh
        with scopes.entered(attempt.scope):
            defaults.make_again(attempt.task)
        return attempt

    def end(self, attempt: Attempt) -> Attempt:
        """Tells the task around this one how the attempt went."""
        self._restorers.pop(attempt.position, None)
        if isinstance(attempt.error, GraphInterrupt):
            for question in attempt.error.args[0]:
                self.asked_at.setdefault(question.id, attempt.position)
        if outer := attempt.outer:
            outer.off_record |= attempt.off_record
            outer.inner_errors += [attempt.error] if attempt.error else []
            if attempt.stopped:
                outer.stopped = True
                outer.unanswered += attempt.unanswered
                outer.asks += attempt.asks
        return attempt

    def _scope(self, attempt: Attempt, draw: int) -> scopes.Scope:
        times, step = self.job.get("times") or {}, attempt.position[0][0]
        start, end = times.get(str(step)) or [[*times.values()][-1][1] if times else self._started] * 2
        chance = random.Random(repr((self.job["thread"]["id"], attempt.position, draw)))
        clock = Clock(start, end, draw=random.Random(draw) if draw else None)
        return scopes.Scope(clock=clock, chance=chance, attempt=attempt)

    def _position(self, task: Any, outer: "Attempt | None") -> Position:
        above, step = outer.position if outer else (), task.config["metadata"]["langgraph_step"]
        run = self._runs.get(ns := _graph_ns(task), last if (last := ns.rpartition("|")[2]).isdigit() else "")
        suffix = run and RUN + run
        if in_a_call(task):  # its rows have no name, and lie beside those of its caller
            return (*above[:-1], (step, "@task", _path_text(task.path) + suffix))
        return (*above, (step, task.name, (str(task.path[1]) if task.path[0] == "__pregel_push" else "") + suffix))

    def claim_run(self, attempt: Attempt) -> None:
        """Matches a subgraph's run to a recorded one by its input, since parallel runs are numbered by a race."""
        above = attempt.position[:-1]
        if attempt.node != START or len(runs := self.recording.runs.get(above, ())) < 2:
            return
        ns = _graph_ns(attempt.task)
        taken = {run for other, run in self._runs.items() if _caller(other) == _caller(ns) and other != ns}
        for run in sorted(set(runs) - taken, key=lambda run: (run and RUN + run) != attempt.position[-1][2]):
            position = (*above, (attempt.position[-1][0], START, run and RUN + run))
            recorded = self.recording.tasks.get(position)
            if recorded and self.outcome(attempt) == self.expected(attempt, recorded):
                self._runs[ns], self._restorers[position] = run, self._restorers[attempt.position]
                attempt.position = position
                return

    def was_attempted(self, attempt: Attempt) -> bool:
        """Returns False for a task that was still due when the source stopped, or was cancelled."""
        if (recorded := self.recording.tasks.get(attempt.position)) is None:
            return True
        ended = recorded.finished or recorded.error or recorded.question or attempt.position in self.recording.runs
        outer = self.recording.tasks.get(attempt.position[:-1])
        return bool(ended or (outer and outer.finished))

    def reach(self, attempt: Attempt) -> Reach:
        """Returns the project's code that the task can run, with its routers."""
        return reach_of(_body(attempt.task), self.agent.context, *routes(attempt.task.writers))

    def handling(self, attempt: Attempt) -> Reach:
        """Returns the code through which a tool node passes its tools' results and errors."""
        return reach_of(*handlers_of(attempt.task and _body(attempt.task)))

    def outcome(self, attempt: Attempt, *, exact: bool = False) -> "Outcome | None":
        """Returns the attempt's writes, question or error, or None if it was stopped or handed over to its parent."""
        error = attempt.error
        if attempt.stopped or (isinstance(error, GraphBubbleUp) and not isinstance(error, GraphInterrupt)):
            return None
        if isinstance(error, GraphInterrupt):
            return {"question": plain([self._as_stored(question.value) for question in error.args[0]])}
        if error:
            return {"error": origins.without_roots(without_addresses(repr(error)))}
        writes = [(channel, self._as_stored(value)) for channel, value in attempt.task.writes]
        return self._plain_writes(writes, self.recording.tasks.get(attempt.position), exact)

    def expected(self, attempt: Attempt, recorded: "RecordedTask | None", *, exact: bool = False) -> "Outcome | None":
        """Returns the outcome that the source had at this point, if that is known."""
        if recorded is None:
            return None
        if (rounds_left := recorded.rounds - len(attempt.resumed_with)) > 0:  # only its last question is kept
            return {"question": plain(self._questions(recorded))} if rounds_left == 1 else None
        if recorded.finished and not isinstance(attempt.error, GraphInterrupt if attempt.nested else ()):
            return self._plain_writes(self.recording.writes(recorded), recorded, exact)
        return {"error": without_addresses(recorded.error)} if recorded.error and not recorded.finished else None

    def _questions(self, recorded: RecordedTask) -> list[Any]:
        asked = self.recording.load(recorded.question) if recorded.question else []
        return [
            getattr(question, "value", question) for question in (asked if isinstance(asked, list | tuple) else [asked])
        ]

    def _as_stored(self, value: Any) -> Any:
        with suppress(Exception):
            return self.agent.serde.loads_typed(self.agent.serde.dumps_typed(value))
        return value

    def _plain_writes(self, writes: list[tuple[str, Any]], recorded: "RecordedTask | None", exact: bool) -> Outcome:
        """Converts writes for comparing. Routing and classes are left out for a source that keeps values alone."""
        inexact = bool(recorded and recorded.route)
        found: dict[str, list[Any]] = {}
        for channel, value in writes:
            if channel in (RESUME, "__no_writes__", *self._unsaved) or (inexact and from_values.is_route(channel)):
                continue
            if channel == "messages" and not any(messages_in(value)):  # some channels store them converted
                with suppress(Exception):
                    value = convert_to_messages(value if isinstance(value, list) else [value])
            found.setdefault(channel, []).append(plain(value, exact=exact and not inexact, without=self._unsaved))
        return {"writes": found}

    def is_equal(self, attempt: Attempt, recorded: "RecordedTask | None") -> bool:
        """Tells whether the attempt gave what the source did, to the last detail."""
        ours, theirs = self.outcome(attempt, exact=True), self.expected(attempt, recorded, exact=True)
        return theirs is not None and json.dumps(ours, sort_keys=True) == json.dumps(theirs, sort_keys=True)

    def is_close(self, attempt: Attempt, recorded: RecordedTask) -> bool:
        """Tells whether the attempt gave what the source did, except for fresh ids and the time."""
        return self._could_be_chance(attempt, recorded, [self._leaves(attempt, attempt)], unchanged=False)

    def matches(self, attempt: Attempt, recorded: RecordedTask, *, unchanged: bool) -> Steps[bool]:
        """Tells whether the attempt differs from the source only by chance. The task runs again to show its draws."""
        draws = [self._leaves(attempt, attempt)]
        if (found := self._could_be_chance(attempt, recorded, draws, unchanged=unchanged)) or attempt.nested:
            return found
        if attempt.stopped or (attempt.error and attempt.scope.refusals):
            return False
        last, deadline = attempt, time.monotonic() + _DRAWING_SECONDS
        for number in range(1, _MANY_DRAWS + 1):
            yield (last := self.again(last, draw=number, script=list(attempt.given)))
            if last.nested:
                break
            draws.append(self._leaves(last, attempt))
            varies = last.scope.drew or any(draw != draws[0] for draw in draws)
            ending = time.monotonic() > deadline or number == (_MANY_DRAWS if varies else _FEW_DRAWS)
            if ending or number.bit_count() == 1:
                enough = ending or number >= ENOUGH_DRAWS
                found = self._could_be_chance(attempt, recorded, draws, unchanged=unchanged, enough=enough)
            # Another draw can take a path whose calls the record does not answer.
            if (found := found or (unchanged and last.stopped and last.scope.drew)) or ending:
                break
        yield (last := self.again(last, script=list(attempt.given)))
        attempt.result, attempt.error, attempt.remembered = last.result, last.error, last.remembered
        attempt.undo = last.undo
        return found

    def _leaves(self, attempt: Attempt, first: Attempt) -> dict[Any, Any]:
        found, own, source = leaves(self.outcome(attempt, exact=not first.inferred)), *self._thread_ids
        return {path: part.replace(own, source) if type(part) is str else part for path, part in found.items()}

    @property
    def _thread_ids(self) -> tuple[str, str]:
        return self.job["thread_id"], self.job["thread"]["id"]

    def _could_be_chance(self, attempt: Attempt, recorded: RecordedTask, draws: list[Any], **rules: bool) -> bool:
        if (expected := self.expected(attempt, recorded, exact=not attempt.inferred)) is None:
            return False
        # Each process has its own order for the items of a set.
        reordered = rules["unchanged"] and "set" in self.reach(attempt).names
        if reordered and _letters(leaves(expected)) == _letters(draws[0]):
            return True
        clock, given = attempt.scope.clock, attempt.task.input
        fresh = {*attempt.scope.fresh, *import_scope.fresh, *(m.id[:ID_START] for m in messages_of(given) if m.id)}
        luck = Luck(fresh, json.dumps(plain(given)), clock.reads and clock.end - clock.start + 2)
        return only_chance(leaves(expected), draws, luck, **rules)

    def repeat(self, attempt: Attempt, recorded: RecordedTask) -> bool:
        """Ends the task as it ended in the source. Returns False if the source went no further."""
        if recorded.rounds - len(attempt.resumed_with) == 1:
            ns = attempt.task.config["configurable"]["checkpoint_ns"]
            own = attempt.error.args[0] if isinstance(attempt.error, GraphInterrupt) else ()
            ids = [question.id for question in own] or [Interrupt.from_ns(None, ns).id]
            attempt.error = GraphInterrupt([Interrupt(v, id=id_) for v, id_ in zip(self._questions(recorded), ids)])  # noqa: B905
        elif recorded.finished:
            attempt.error = None
            self._copy_writes(attempt.task, recorded)
        elif recorded.error:
            attempt.error = _recorded_error(recorded.error)
        else:
            return False
        attempt.stopped = False
        return True

    def _copy_writes(self, task: Any, recorded: RecordedTask) -> None:
        own = list(task.writes)
        if recorded.route and not recorded.routed:
            recorded.routing = from_values.routing(task, self.recording.writes(recorded), recorded.route)
            recorded.routed = True
        writes = self.recording.writes(recorded)
        self._adopt_ids(task.input, own, writes)
        task.writes.clear()
        task.writes.extend([*(write for write in own if write[0] in (RESUME, *self._unsaved)), *writes])

    def _adopt_ids(self, state: Any, own: list[Any], recorded: list[Any]) -> None:
        """Puts this run's ids on recorded messages that replace or remove a message which came without an id."""
        here = [message.id for message in messages_of(state)]
        ours, theirs = list(messages_in(own)), list(messages_in(recorded))
        unnamed = (id_ for id_ in here if id_ not in {message.id for message in theirs} | self.recording.ids)
        for number, message in enumerate(theirs):
            if message.id not in here and len(ours) == len(theirs) and ours[number].id in here:
                message.id = ours[number].id
            elif message.id not in here and isinstance(message, RemoveMessage) and message.id != "__remove_all__":
                message.id = next(unnamed, message.id)


def _letters(found: dict[Any, Any]) -> list[str]:
    """Returns a value that is equal for two results with the same items in another order, in lists or in a text."""
    return sorted(json.dumps(list(found.values())))


def _recorded_error(text: str) -> Exception:
    """Makes an exception that stands for an error of which the thread keeps only the repr."""
    name = text.partition("(")[0] if text.partition("(")[0].isidentifier() else "Error"
    kind = getattr(builtins, name, None)
    base = kind if isinstance(kind, type) and issubclass(kind, Exception) else Exception
    members = {"__repr__": lambda _: text, "__str__": lambda _: text.removeprefix(name), "__init__": lambda _: None}
    error: Exception = type(name, (base,), members)()
    return error


def _body(task: Any) -> Any:
    return getattr(task.proc, "steps", [task.proc])[0]


def in_a_call(task: Any) -> bool:
    """Tells whether the task is a `@task` of the functional API."""
    return bool(task.path[0] == "__pregel_push" and not isinstance(task.path[1], int))


def _graph_ns(task: Any) -> str:
    return str(task.config["configurable"]["checkpoint_ns"]).rpartition("|")[0]


def _caller(ns: str) -> str:
    """Returns the namespace of the task that runs this subgraph."""
    above, _, last = ns.rpartition("|")
    return above if last.isdigit() else ns


def _path_text(path: Any) -> str:
    """Returns a task's path as the savers store it."""
    if isinstance(path, tuple | list):
        return "~" + ", ".join(map(_path_text, path))
    return f"{path:010d}" if isinstance(path, int) else str(path)
