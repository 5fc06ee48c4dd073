"""Runs a production thread for real, and runs an operation's lookup or compensation."""

import asyncio
import json
import os
import re
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dotenv import load_dotenv

from ..common import ledgers
from ..errors import CannotLoad, Refusal
from ..protocol import received
from ..protocol.crewai_rows import THREAD_VARIABLE, Effect, Event, notes_of, with_notes
from ..protocol.crewai_secrets import secrets_in
from ..protocol.results import ReconcileResult, ResumeResult
from ..protocol.rows import Rows
from ..wire import Wire
from . import caches, discovery, objects
from .entries import Entry, digest, origins_of, signature_of
from .journal import Journal, marked
from .loading import Loaded, evaluate, load
from .patches import Answer
from .runs import Run, Stop, ToolCall
from .threads import Thread

_SECRET_NAME = re.compile(r"(?i)(key|token|secret|password)$")
# Each write is a whole checkpoint, so these go with the next. Any other is in the source before the run goes on.
_WAITING = ("llm_call_started", "llm_call_completed", "llm_call_failed", "crew_kickoff_started", "flow_started")


def resume(job: received.Resume, wire: Wire) -> ResumeResult:
    thread, ledger = Thread.of(job["rows"]), ledgers.LedgerCheck(job)
    _load_settings(job)
    os.environ[THREAD_VARIABLE] = job["thread_id"]
    run = _Resumption(load(job, thread), thread, wire)
    run.prepare()
    ledger.before_the_first_step()
    signal.signal(signal.SIGUSR1, lambda *_: run.cancelled.set())
    wire.send({"type": "starting"})
    _silence()
    branch = f"agentdebug-resume-{job['metadata']['agentdebug_resume']}"
    run.journal.add(marked({"kind": "resume", "metadata": job["metadata"]}, branch=branch))
    try:
        run.kick_off()
    except Stop:
        run.note_stop()
        return {"drained": True}
    except BaseException as error:
        held = type(error).__module__.startswith("agentdebug.sdk") and not isinstance(error, Exception)
        # Where the ledger itself has failed, the call may have been sent.
        run.note_stop() if type(error).__name__ == "Held" and held else run.journal.flush()
        said = run.without_keys(f"{type(error).__name__}: {error}")
        return {"error": said, "traceback": run.without_keys(traceback.format_exc()), "held": held}
    run.journal.flush()
    return {}


def reconcile(job: received.Reconcile, wire: Wire) -> ReconcileResult:
    _load_settings(job)
    chosen = job["graphs"]["chosen"]
    found = [
        reference for is_flow in (True, False) for reference in discovery.candidates(job["folder"], "", is_flow=is_flow)
    ]
    if not chosen and len(found) != 1:  # outside the sandbox, nothing is imported on a guess
        raise CannotLoad("Name the flow or the crew that declares this operation, with `graph` in the source's config.")
    evaluate(job, chosen or found[0])
    if job["tool"] not in ledgers.guards():
        raise Refusal(f"{chosen or found[0]} has no operation named {job['tool']!r}.")
    return ledgers.reconciled(ledgers.guards()[job["tool"]], job, wire)


def _silence() -> None:
    """Drops what the run prints. CrewAI prints a provider's errors, and those may quote the key."""
    with open(os.devnull, "w") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)


def _load_settings(job: received.WithGraph) -> None:
    """Reads the project's `.env`, as `crewai run` does. The keys in a checkpoint are never used."""
    load_dotenv(os.path.join(job["folder"], ".env"))


class _Resumption(Run):
    def __init__(self, loaded: Loaded, thread: Thread, wire: Wire) -> None:
        super().__init__(loaded, thread)
        self._wire, self.journal = wire, Journal(thread, self._store, _WAITING)
        self.cancelled, self._draining, self._has_moved = threading.Event(), False, False
        self._running: list[str] = []
        self._due: list[str] = []
        self._keys = {value for name, value in os.environ.items() if _SECRET_NAME.search(name)}
        accounted_for = origins_of(thread.events[: self.progress.since])
        self._effects = [effect for effect in thread.run.get("effects", ()) if effect["id"] not in accounted_for]
        self._known: dict[str, Effect] = {}  # by the start event of the call that repeats it
        self._note_keys(thread.events)
        # Not only the past, which lacks a call that was cut off.
        acts = [entry for entry in self.entries if entry.began >= self.progress.since and self._is_act(entry)]
        self._last_act = max((entry.began if entry.kind == "tool" else entry.ended for entry in acts), default=0)

    def prepare(self) -> None:
        super().prepare()
        if not self.progress.flow:
            caches.refill(self.root, (entry for entry in self.entries if entry.ended < self.progress.since))

    def _is_act(self, entry: Entry) -> bool:
        return entry.kind == "tool" or self._is_edited(entry) or (entry.kind == "task" and entry.succeeded)

    def repeats(self, entry: Entry) -> bool:
        """A reply stands only if something came of it. The one on which a task failed must be asked for again."""
        if entry.kind == "tool":
            end = entry.end or {}
            is_sound = entry.succeeded and not end.get("failure")
            if is_sound and end.get("from_cache") and "of" not in notes_of(end):  # CrewAI did not send it either
                return True
            return self._is_edited(entry) | (is_sound and self._take_effect(entry.signature) is not None)
        return entry.succeeded and (entry.kind != "model" or entry.ended <= self._last_act)

    def _is_edited(self, entry: Entry) -> bool:
        return entry.end is not None and entry.end["event_id"] in self.progress.amended

    def _take_effect(self, signature: str) -> "Effect | None":
        with self.lock:
            found = next((e for e in self._effects if digest([e["tool"], e["arguments"]]) == signature), None)
            self._effects = [effect for effect in self._effects if effect is not found]
        return found

    def _store(self, rows: Rows) -> None:
        self._draining |= self._wire.send({"type": "rows", "rows": rows}) == "drain"

    def _note_keys(self, value: Any) -> None:
        found = {json.loads(b'"%s"' % key) for key in secrets_in(json.dumps(value, default=str).encode())}
        with self.lock:
            self._keys = self._keys | found  # another thread may be going through the old set

    def without_keys(self, text: str) -> str:
        """Masks the keys that an error may quote."""
        if self.progress.flow:
            with suppress(Exception):  # no event has what a method set before it raised
                self._note_keys(objects.plain(self.root._copy_and_serialize_state()))
        for key in sorted((key for key in self._keys if len(key) >= 8), key=len, reverse=True):
            text = text.replace(key, "[masked]")
        return text

    def record(self, event: Event, origin: "Entry | None") -> None:
        self._note_keys(event)
        self.journal.add({**event, "error": self.without_keys(str(event["error"]))} if "error" in event else event)

    def note_stop(self) -> None:
        due = list(dict.fromkeys(self._due))
        self.journal.add(marked({"kind": "stop", "due": due, "unsent": sorted(self.unsent)}))

    @contextmanager
    def _unit(self, name: str) -> Iterator[None]:
        self._due.append(name)
        if self.cancelled.is_set() or (self._draining and self._has_moved and not self._running):
            raise Stop
        self._running.append(name)
        try:
            yield
        finally:
            self._running.remove(name)
        self._due.remove(name)
        self._has_moved = True

    async def new_method(self, name: str, method: Any, arguments: list[Any], execute: Callable[..., Any]) -> Any:
        while self.cancelled.is_set() and self._running:  # their ends must be recorded first
            await asyncio.sleep(0.05)
        with self._unit(name):
            return await execute(method, *arguments)

    def new_task(self, task: Any, context: "str | None", execute: Callable[[], Any]) -> Any:
        with self._unit(self.task_name(task)):
            return execute()

    def new_model(self, llm: Any, given: dict[str, Any], start: Event, real: Callable[[], Any]) -> "Answer | None":
        self._note_keys({"api_key": str(getattr(llm, "api_key", ""))})
        return None

    def tool_begins(self, call: ToolCall) -> None:
        if self.cancelled.is_set():
            raise Stop
        # The record of a call without an end has only the model's spelling of the tool.
        as_written = signature_of("tool", {**call.start, "tool_name": call.written})
        if effect := self._take_effect(signature_of("tool", call.start)) or self._take_effect(as_written):
            self._known[call.start["event_id"]] = effect
            call.fields = with_notes({"from_cache": True}, of=effect["id"])  # so it is not listed as another call
        self.note(call.start)

    def new_tool(self, call: ToolCall, tool: Any, real: Callable[[], Any]) -> "Answer | None":
        if effect := self._known.get(call.start["event_id"]):
            return Answer(effect["result"])
        try:
            return Answer(real())
        except BaseException as error:
            if type(error).__name__ == "Held":
                self.unsent.add(call.start["event_id"])
            raise
