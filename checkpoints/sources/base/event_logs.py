"""The base for frameworks that record events instead of checkpoints, such as CrewAI and Temporal.

An adapter goes through a thread's events and builds a `Chronicle` from them.
"""

import json
import threading
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any, NamedTuple

from agentdebug.core import databases
from agentdebug.core.addresses import Location
from agentdebug.sdk.tables import Attempt, Operation
from checkpoints.history.due_tasks import START
from checkpoints.history.remarks import Remark
from checkpoints.history.storage.decoder import Decoder
from checkpoints.sources.base.adapter import Adapter
from checkpoints.sources.base.event_rows import ChronicleRows, UnreadableRows
from checkpoints.sources.base.in_memory import MemoryRows
from checkpoints.sources.base.json_states import Moment, Transcripts, Work
from checkpoints.sources.base.logs import Log, moment_id, time_in
from checkpoints.sources.base.protocols import Capabilities
from ledger.recorded import Recorded, operation_id

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
_REMEMBERED_BYTES = 64 * 2**20
_TICK = timedelta(microseconds=1)
_ATTEMPT_STATES = {"confirmed": "succeeded", "failed": "rejected"}


class SideEffect(NamedTuple):
    """A side effect that the events record, and what is known of how it went."""

    tool: str
    arguments: Any
    began: datetime
    state: str = "unknown"
    ended: datetime | None = None
    result: Any = None
    error: str | None = None
    caveat: str = ""
    label: str | None = None  # the framework's own name for this call
    earlier: str = ""  # what became of the attempts before the last
    problem_from: float = 0  # before then, it may simply be at work
    running: bool = False  # the framework may still attempt it


class Chronicle:
    """One thread as it is built up from its events: its moments, its side effects and remarks for the doctor.

    A thread's branches repeat the events that they share, so adding a thing a second time changes nothing.
    """

    def __init__(self, thread_id: str) -> None:
        self.thread_id = thread_id
        self.moments: dict[str, Moment] = {}
        self.calls: dict[str, Recorded] = {}
        self.remarks: dict[tuple[str, str, str], Remark] = {}
        self.unreadable = ""
        self.log: Log | None = None  # if the thread can be run

    def moment(
        self,
        key: str,
        parent: Moment | None,
        time: datetime,
        values: Mapping[str, Any],
        metadata: dict[str, Any],
        source: str = "loop",
    ) -> Moment:
        """Returns the moment that has this key, after adding it below `parent` if it is new."""
        if key not in self.moments:
            time = max(time, parent.time + _TICK) if parent and parent.time else time  # so that ids sort
            step = parent.step + 1 if parent and parent.step is not None else -1
            id_ = moment_id(time, key)
            self.moments[key] = Moment(id_, parent.id if parent else None, time, step, values, [], source, metadata)
        return self.moments[key]

    def repaired(self, id_: str, parent: Moment, values: Mapping[str, Any], metadata: dict[str, Any]) -> Moment:
        """Adds the moment that a repair made. It keeps the id that it had when it was approved."""
        step = None if parent.step is None else parent.step + 1
        return self.moments.setdefault(id_, Moment(id_, parent.id, time_in(id_), step, values, [], "update", metadata))

    def begin(
        self, key: str, parent: Moment | None, time: datetime, given: dict[str, Any], metadata: dict[str, Any]
    ) -> Moment:
        """Adds the start of a run, and returns the moment from which it goes on.

        As in LangGraph, one moment takes the input, and the next has that input as its state.
        """
        first = self.moment(f"{key}-input", parent, time, parent.values if parent else {}, metadata, "input")
        self.ran(first, Work(key, START, given))
        return self.moment(f"{key}-start", first, time, given, metadata)

    def ran(self, at: Moment, work: Work, *, first: bool = False) -> None:
        """Adds a task to a moment, unless the moment has it already."""
        if all(task.id != work.id for task in at.tasks):
            at.tasks = [work, *at.tasks] if first else [*at.tasks, work]

    def called(self, key: str, at: Moment, call: SideEffect) -> Recorded:
        """Records a side effect as an operation for the ledger's pages. An unknown outcome also gets a remark."""
        if key in self.calls:
            return self.calls[key]
        id_, began = operation_id(self.thread_id, key), call.began.timestamp()
        ended = call.ended.timestamp() if call.ended else None
        last = _ATTEMPT_STATES.get(call.state, "errored" if ended else "unknown")
        tries = [*([("errored", call.earlier)] if call.earlier else []), (last, call.error)]
        self.calls[key] = Recorded(
            id=id_,
            tool=call.tool,
            business_key=call.label,
            state=call.state,
            arguments=json.dumps(call.arguments),
            identity="",
            idempotent=0,
            result=json.dumps(call.result) if call.state == "confirmed" else None,
            error=call.error,
            settled_by=None,
            evidence=None,
            thread_id=self.thread_id,
            checkpoint_id=at.id,
            node=call.tool,
            created_at=began,
            updated_at=ended or began,
            deadline=began,
            attempts=[
                Attempt(f"{id_}-{n}", id_, state, error, n, self.thread_id, at.id, call.tool, began, ended)
                for n, (state, error) in enumerate(tries)
            ],
            caveat=call.caveat,
            running=call.running,
        )
        if call.state == "unknown":
            message = f"`{call.tool}` may have gone through. {call.caveat}"
            advice = "Ask the provider what happened before it runs again."
            evidence = [text for text in (call.earlier, call.error) if text]
            self.remark(
                Remark("unknown-operation", at.id, message, advice, call.tool, evidence, id_, call.problem_from)
            )
        return self.calls[key]

    def remark(self, remark: Remark) -> None:
        self.remarks[remark.check, remark.operation_id or remark.at, remark.message] = remark

    @cached_property
    def rows(self) -> MemoryRows:
        """Returns the thread as rows. They are cached, so ask only once the chronicle is complete."""
        if self.unreadable:
            return UnreadableRows(self.thread_id, list(self.moments.values()), self.unreadable)
        return ChronicleRows(self.thread_id, list(self.moments.values()), self.log)

    @property
    def head(self) -> Moment:
        return max(self.moments.values(), key=lambda moment: moment.id)


def unreadable_chronicle(thread_id: str, reason: str, time: datetime) -> Chronicle:
    """Returns a chronicle that only says why a thread cannot be read, so that the others still can."""
    chronicle = Chronicle(thread_id)
    chronicle.unreadable = reason
    at = chronicle.moment("unreadable", None, time, {}, {})
    chronicle.remark(Remark("unreadable", at.id, reason, "The other threads are not affected.", problem_from=0))
    return chronicle


def build_chronicle(thread_id: str, tell: Callable[[Chronicle], None], time: datetime) -> Chronicle:
    """Returns a new chronicle that `tell` has filled, or an unreadable one if the events are malformed."""
    chronicle = Chronicle(thread_id)
    try:
        tell(chronicle)
    except MALFORMED as error:
        reason = f"Its history is damaged, or in a format that agentdebug does not know ({type(error).__name__})."
        return unreadable_chronicle(thread_id, reason, time)
    return chronicle


def utc_time(text: str) -> datetime:
    """Parses an ISO time into UTC. A time without a zone is taken as UTC."""
    time = datetime.fromisoformat(text)
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def printable(value: Any) -> str:
    """Returns the value as text with lone surrogates escaped. JSON can spell one, but no page can hold it."""
    return str(value).encode(errors="backslashreplace").decode()


class _ChronicleCache:
    """Keeps the chronicles that were built last, since a page and the index each ask for a thread several times."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, tuple[Hashable, Chronicle, int]] = OrderedDict()
        self._weight = 0
        self._lock = threading.Lock()

    def recall(self, key: Hashable, stamp: Hashable, tell: Callable[[], tuple[Chronicle, int]]) -> Chronicle:
        """Returns the kept chronicle if its stamp is unchanged, and otherwise builds it anew.

        `tell` returns the chronicle and the number of bytes that it read.
        """
        with self._lock:
            if (kept := self._kept.get(key)) and kept[0] == stamp:
                self._kept.move_to_end(key)
                return kept[1]
        chronicle, weight = tell()
        with self._lock:
            self._weight += weight - (replaced[2] if (replaced := self._kept.pop(key, None)) else 0)
            self._kept[key] = stamp, chronicle, weight
            while self._weight > _REMEMBERED_BYTES and len(self._kept) > 1:
                self._weight -= self._kept.popitem(last=False)[1][2]
        return chronicle


cached_chronicle = _ChronicleCache().recall


class Chronicles(Transcripts):
    """The catalogue of a source that records events. A subclass implements `stamps` and `tell`."""

    after_failure: str

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._chronicles: dict[str, Chronicle] = {}

    @abstractmethod
    def tell(self, thread_id: str) -> Chronicle:
        """Builds a thread's chronicle from its events. It has no moments if there is no such thread."""

    def ledger_stamps(self) -> dict[str, str]:
        """Returns the stamps of the threads whose side effects the ledger's pages list."""
        return self.stamps()

    def chronicle(self, thread_id: str) -> Chronicle:
        if thread_id not in self._chronicles:
            self._chronicles[thread_id] = self.tell(thread_id)
        return self._chronicles[thread_id]

    def moments(self, thread_id: str) -> Sequence[Moment]:
        return list(self.chronicle(thread_id).moments.values())

    def load(self, thread_id: str) -> MemoryRows:
        return self.chronicle(thread_id).rows

    def log(self, thread_id: str) -> Log | None:
        return self.chronicle(thread_id).log

    def remarks(self, thread_id: str) -> list[Remark]:
        """Returns the remarks on a thread, newest first."""
        return list(reversed(self.chronicle(thread_id).remarks.values()))


def browsing_only(title: str, fork: str, exact: str) -> Capabilities:
    """Returns the capabilities of a source that can only be browsed. `fork` and `exact` are reasons to show."""
    read_only = f"{title} is only read here."
    return Capabilities(fork=fork, repair=read_only, fence=read_only, delete=read_only, exact=exact)


_ledgers: dict[Location, dict[str, tuple[str, list[Recorded]]]] = {}


class EventLogAdapter(Adapter):
    """The base of adapters whose events record side effects, which then show as the ledger's operations."""

    records_operations = True

    @abstractmethod
    def open(self, decoder: Decoder, deadline: float) -> AbstractContextManager[Chronicles]: ...

    def operations(self, thread_ids: Sequence[str] | None) -> list[Operation]:
        with self.open(Decoder(), databases.DEADLINE_SECONDS) as threads:
            if thread_ids is not None:
                return [call for thread_id in thread_ids for call in threads.tell(thread_id).calls.values()]
            # The index asks every few seconds, so only the threads that moved are read again.
            known, ledger = _ledgers.get(self.location, {}), {}
            for thread_id, stamp in threads.ledger_stamps().items():
                last = known.get(thread_id)
                fresh = last if last and last[0] == stamp else (stamp, list(threads.tell(thread_id).calls.values()))
                ledger[thread_id] = fresh
        _ledgers[self.location] = ledger
        return [call for _, calls in ledger.values() for call in calls]
