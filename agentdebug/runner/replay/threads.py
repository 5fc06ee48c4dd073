"""Runs one copy of a thread, with its own saver and Store."""

import asyncio
from typing import Any

from ..graphs.edits import NULL_TASK
from ..graphs.loader import Agent
from ..graphs.saver import RowSaver
from ..graphs.structure import unvalidated
from ..protocol import received
from ..protocol.jobs import ThreadFacts
from ..protocol.rows import Rows
from ..stand_ins.memory_store import SandboxStore, StoreInUse
from .attempts import Unanswered, forget_operations
from .recording import Recording, digest


class SandboxSaver(RowSaver):
    def __init__(self, job: ThreadFacts, rows: Rows, serde: Any) -> None:
        super().__init__(job, rows, serde)
        self.opened: set[str] = set()
        """The namespaces whose graphs have asked for a checkpoint. One that keeps none never does."""

    def get_tuple(self, config: Any) -> Any:
        self.opened.add(config["configurable"].get("checkpoint_ns", ""))
        return super().get_tuple(config)

    def keeps(self, channel: str, value: Any) -> bool:
        """Drops the errors that come of stopping to ask. Those are no failure of the node or of its siblings."""
        return not isinstance(value, Unanswered | asyncio.CancelledError)


class Thread:
    def __init__(self, agent: Agent, job: received.Fork, rows: Rows, store: SandboxStore) -> None:
        StoreInUse.target = store
        forget_operations()
        self._agent, self._job = agent, job
        self.saver = SandboxSaver(job, rows, agent.serde)
        self.graph = agent.on(self.saver, store=store, cache=None)
        # The limit is on the steps beyond those that the source is known to have taken.
        limit = job["max_steps"] + len({tuple(level[0] for level in task["position"]) for task in job["recording"]})
        self.config = {**agent.config(job["thread_id"]), "recursion_limit": limit}

    def recording(self) -> Recording:
        """Returns what the source did from here. Call it before the thread has moved."""
        places = [{"configurable": {"thread_id": "", "checkpoint_ns": ns}} for ns in self.saver.checkpoints if ns]
        inner = [saved.checkpoint["channel_values"] for saved in map(self.saver.get_tuple, places) if saved]
        return Recording(self._job["recording"], [self.snapshot().values, *inner], self.saver.load)

    def advance(self, value: Any) -> BaseException | None:
        """Runs the thread until it stops, and returns what it raised, if anything."""
        try:
            self._agent.invoke(self.graph, value, self.config)
        except BaseException as error:
            return error
        return None

    def snapshot(self) -> Any:
        """Returns the state of the stored head. The live view would apply pending writes, which may conflict."""
        head = self.saver.get_tuple(self.config)
        with unvalidated():
            return self.graph.get_state(head.config if head else self.config)

    def questions(self) -> list[Any]:
        return [question for task in self.snapshot().tasks if task.result is None for question in task.interrupts]

    def update_due(self) -> list[tuple[str, Any]]:
        """Returns what the source's caller wrote at this step with a `Command`, unless this copy has it already."""
        if not (self._job["updates"] and (head := self.saver.get_tuple(self.config))):
            return []
        if any(task == NULL_TASK and channel != "__resume__" for task, channel, _ in head.pending_writes or ()):
            return []
        due = (row for row in self._job["updates"] if row["after_step"] == head.metadata.get("step"))
        return [(row["channel"], self.saver.load(row)) for row in due]

    def last_seen(self) -> str:
        """Returns a digest of what the user saw when the agent stopped, which their next turn was a reply to."""
        snapshot = self.snapshot()
        messages = snapshot.values.get("messages") if isinstance(snapshot.values, dict) else None
        return digest([snapshot.next, messages[-1:] if isinstance(messages, list) else None])
