"""Works out where in a graph's run a call is made. The SDK reads LangGraph's private config only here."""

import dataclasses
import os
import sys
import time
import uuid
from typing import Any, NamedTuple

from .errors import Held
from .tables import Site

# Private to LangGraph. A test holds them against the installed version.
SAVER, DURABILITY, RUNTIME, SCRATCHPAD = (
    f"__pregel_{n}" for n in ("checkpointer", "durability", "runtime", "scratchpad")
)
_NO_OUTPUT = ("__error__", "__interrupt__", "__resume__", "__error_source_node__")
_SAVING_SECONDS = 30
_NONCE = uuid.uuid4().hex


class NotReadYet(Exception):
    """Raised when a checkpoint is needed that has not been read, while reading is not allowed."""


class Level(NamedTuple):
    """One task on the way to a call: a task of the root graph, or of a subgraph inside the level before."""

    ns: str
    checkpoint_id: str
    task_id: str
    step: "int | None"  # of that checkpoint, if it is known


class SavedCheckpoint(NamedTuple):
    """A checkpoint as the agent's saver returned it, without its state."""

    id: str
    parent_id: str
    step: int
    metadata: dict[str, Any]
    writes: list[tuple[str, str, Any]]

    def has_output(self, task_id: str) -> bool:
        return any(task == task_id and channel not in _NO_OUTPUT for task, channel, _ in self.writes)


@dataclasses.dataclass
class CallPlace:
    """Where a call was made: in which nested tasks, in which try of the innermost, and in which process."""

    levels: list[Level]
    path: str  # the nodes, without ids
    execution: str  # one try of one task
    process: str
    base: "str | None" = None  # where checkpoints are saved only at the end of a run: the one that it began at


class GraphRun:
    """The running graph as a call sees it: the task that is calling, and its thread's saved checkpoints."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._given, self._metadata = config["configurable"], config.get("metadata", {})
        self._saver = self._given.get(SAVER)
        self._read: dict[tuple[str, str | None], SavedCheckpoint | None] = {}
        self.may_read = True
        thread_id = self._given.get("thread_id")
        root_id = self._given.get("checkpoint_map", {}).get("")
        self.site = Site(None if thread_id is None else str(thread_id), root_id, self._metadata.get("langgraph_node"))

    @classmethod
    def current(cls) -> "GraphRun | None":
        """Returns the run that the calling code is inside, or None outside a graph's task."""
        try:
            config = sys.modules["langgraph.config"].get_config()
        except (KeyError, RuntimeError):
            return None
        return cls(config) if config.get("configurable", {}).get("checkpoint_ns") else None

    @property
    def readable(self) -> bool:
        return bool(self._saver)

    @property
    def answers(self) -> list[Any]:
        """Returns the answers that this task's interrupts have been given."""
        return list(getattr(self._given.get(SCRATCHPAD), "resume", ()))

    def question(self) -> list[Any]:
        """Returns what this task last asked with `interrupt()`, as the saver stored it."""
        level = self._graph_levels(self._levels())[-1]
        saved = self.saved(level.ns, level.checkpoint_id)
        task_id = self._given["checkpoint_ns"].rpartition(":")[2]
        found = [
            value
            for task, channel, value in (saved.writes if saved else ())
            if (task, channel) == (task_id, "__interrupt__")
        ]
        return [item.value for value in found for item in (value if isinstance(value, list | tuple) else [value])]

    def scope(self, place: CallPlace) -> str:
        """Returns the name of the thread or task whose earlier calls this call could repeat.

        In a run that is not saved, a call can only repeat one of its own task.
        """
        saved = self.site.thread_id is not None and (self.readable or len(self._graph_levels(place.levels)) > 1)
        return f"thread {self.site.thread_id}" if saved else f"task {place.levels[0].task_id}"

    def place(self) -> CallPlace:
        """Returns the place of the call that is being made.

        It first waits until the checkpoints that the call follows from are saved, as a restart would begin at them.
        """
        info = getattr(self._given.get(RUNTIME), "execution_info", None)
        if info is None:
            raise Held("This LangGraph does not tell one try of a task from the next. Upgrade it, or give key=.")
        levels = self._levels()
        path = "|".join(
            part.partition(":")[0] for part in self._given["checkpoint_ns"].split("|") if not part.isdigit()
        )
        execution = f"{info.task_id} {info.node_first_attempt_time} {info.node_attempt}"
        place = CallPlace(levels, path, execution, f"{_NONCE} {os.getpid()}")
        if self.readable and self._given.get(DURABILITY) == "exit":
            head = self.saved("", None)
            place.base = head.id if head else ""
        elif self.readable:
            for level in self._graph_levels(levels):
                levels[levels.index(level)] = level._replace(step=self._awaited(level).step)
        return place

    def _levels(self) -> list[Level]:
        parts, anchors = self._given["checkpoint_ns"].split("|"), self._given.get("checkpoint_map", {})
        levels = [
            Level(ns := "|".join(parts[:depth]), anchors.get(ns, ""), part.partition(":")[2], None)
            for depth, part in enumerate(parts)
            if not part.isdigit()
        ]
        levels[-1] = levels[-1]._replace(step=self._metadata["langgraph_step"] - 1)
        return levels

    @staticmethod
    def _graph_levels(levels: list[Level]) -> list[Level]:
        """Returns the levels that have checkpoints of their own. A `@task` has none, and repeats its caller's."""
        return [level for n, level in enumerate(levels) if level.checkpoint_id and not is_call(levels, n)]

    def _awaited(self, level: Level) -> SavedCheckpoint:
        deadline, pause = time.monotonic() + _SAVING_SECONDS, 0.0005
        while (saved := self.saved(level.ns, level.checkpoint_id)) is None:
            if time.monotonic() > deadline:
                raise Held("The checkpoint before this call was not saved, so the call was not sent.")
            time.sleep(pause := min(2 * pause, 0.1))
            del self._read[level.ns, level.checkpoint_id]
        return saved

    def saved(self, ns: str, checkpoint_id: "str | None") -> "SavedCheckpoint | None":
        """Returns a saved checkpoint, or None if it is not saved. Without an id, it returns the namespace's latest."""
        if self._saver and (ns, checkpoint_id) not in self._read:
            if not self.may_read:
                raise NotReadYet
            where = {"thread_id": self._given["thread_id"], "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}
            try:
                found = self._saver.get_tuple({"configurable": where})
            except Exception as error:
                advice = " In an async node, guard an async function." * (type(error).__name__ == "InvalidStateError")
                raise Held(f"The thread's checkpoints cannot be read ({type(error).__name__}).{advice}") from None
            self._read[ns, checkpoint_id] = found and SavedCheckpoint(
                found.checkpoint["id"],
                (found.parent_config or {}).get("configurable", {}).get("checkpoint_id") or "",
                found.metadata.get("step", -1),
                found.metadata,
                found.pending_writes or [],
            )
        return self._read.get((ns, checkpoint_id))


def is_call(levels: list[Level], depth: int) -> bool:
    """Returns whether the level at this depth is the call of a `@task`, and not a node of a graph."""
    return depth > 0 and levels[depth].checkpoint_id == levels[depth - 1].checkpoint_id
