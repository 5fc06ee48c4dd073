"""Groups CrewAI's checkpoints into threads, whether they are files or rows.

A checkpoint holds all the events of its parent, so only the last of each branch is read.
"""

from abc import abstractmethod
from collections.abc import Hashable
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import filterfalse, takewhile
from pathlib import Path
from typing import NamedTuple, Protocol

from checkpoints.history.remarks import Remark
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Layout
from checkpoints.sources.base.event_logs import (
    MALFORMED,
    Chronicle,
    Chronicles,
    build_chronicle,
    cached_chronicle,
    unreadable_chronicle,
)
from checkpoints.sources.base.folders import why_unreadable
from checkpoints.sources.base.protocols import Capabilities
from checkpoints.sources.crewai import events
from checkpoints.sources.crewai.records import Record, read_record, with_errors

CAPABILITIES = Capabilities(
    fork=None,
    repair=None,
    fence="CrewAI only logs a checkpoint that is refused, so a fence would not stop it.",
    delete="CrewAI's checkpoints are not deleted here. Prune them with its `max_checkpoints`.",
    exact="Nothing that happened after the last checkpoint is on record.",
)


class CrewaiCheckpoint(Hashable, Protocol):
    """One version of a CrewAI checkpoint, in a file or in a row."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def time(self) -> datetime: ...

    def read(self) -> bytes: ...


Line = tuple[CrewaiCheckpoint, ...]
"""The last checkpoint of a branch, and then its ancestors."""


class _Label(NamedTuple):
    thread_id: str
    damage: str = ""


@lru_cache(maxsize=200_000)
def _label(saved: CrewaiCheckpoint) -> _Label:
    try:
        return _Label(read_record(saved.read()).thread_id)
    except (OSError, *MALFORMED) as error:
        return _Label(saved.name.removesuffix(".json"), why_unreadable(saved.name, error))


def _is_damaged(saved: CrewaiCheckpoint) -> bool:
    return bool(_label(saved).damage)


def whole_ones(line: Line) -> list[CrewaiCheckpoint]:
    return list(filterfalse(_is_damaged, line))


def record_of(line: Line, *, with_keys: bool = False) -> Record:
    """Returns all that is known of a branch."""
    records = (read_record(saved.read(), with_keys=with_keys) for saved in filterfalse(_is_damaged, line))
    return with_errors(next(records), records)


def _chronicle(thread_id: str, lines: list[Line]) -> Chronicle:
    time = lines[0][0].time
    damage = [_label(saved).damage for line in lines for saved in takewhile(_is_damaged, line)]
    readable = [line for line in lines if not all(map(_is_damaged, line))]
    if not readable:
        return unreadable_chronicle(thread_id, damage[0], time)

    def tell(chronicle: Chronicle) -> None:
        events.tell(chronicle, list(map(record_of, readable)))
        for reason in damage:
            advice = "The steps that only it holds are missing here. It may still be being written."
            chronicle.remark(Remark("unreadable", chronicle.head.id, reason, advice))

    return build_chronicle(thread_id, tell, time)


class CheckpointThreads(Chronicles):
    """The catalogue of the threads in a set of CrewAI checkpoints. A subclass lists the checkpoints."""

    after_failure = events.AFTER_FAILURE
    layout: Layout = "crewai"
    threads_at_once = 200  # each reading lists them all

    def __init__(self, decoder: Decoder, path: Path) -> None:
        super().__init__(decoder)
        self.path = path

    @abstractmethod
    def listed(self) -> dict[Hashable, tuple[CrewaiCheckpoint, Hashable]]:
        """Returns each checkpoint and its parent's id, by the checkpoint's id."""

    @cached_property
    def _lines(self) -> dict[str, list[Line]]:
        listed = self.listed()
        found: dict[str, list[Line]] = {}
        for key in listed.keys() - {parent for _, parent in listed.values()}:
            line: dict[CrewaiCheckpoint, None] = {}
            while key in listed and listed[key][0] not in line:
                saved, key = listed[key]
                line[saved] = None
            newest_whole = next(filterfalse(_is_damaged, line), saved)
            found.setdefault(_label(newest_whole).thread_id, []).append(tuple(line))
        return found

    def lines(self, thread_id: str) -> list[Line]:
        """Returns the branches of a thread that can be read."""
        return [line for line in self._lines.get(thread_id, ()) if not all(map(_is_damaged, line))]

    def with_keys(self, thread_id: str) -> tuple[Chronicle, list[tuple[Record, Line]]]:
        """Tells a thread with nothing masked, for what goes back to production. Each record comes with its line."""
        chronicle = Chronicle(thread_id)
        records = [(record_of(line, with_keys=True), line) for line in self.lines(thread_id)]
        events.tell(chronicle, [record for record, _ in records])
        return chronicle, records

    def stamp(self, thread_id: str) -> str:
        return repr(sorted(repr(line[0]) for line in self._lines.get(thread_id, ())))

    def stamps(self) -> dict[str, str]:
        order = sorted(self._lines, key=lambda id_: max(line[0].time for line in self._lines[id_]), reverse=True)
        return {thread_id: self.stamp(thread_id) for thread_id in order}

    def tell(self, thread_id: str) -> Chronicle:
        if not (lines := self._lines.get(thread_id)):
            return Chronicle(thread_id)
        stamp, size = self.stamp(thread_id), sum(line[0].size for line in lines)
        try:
            return cached_chronicle((self.path, thread_id), stamp, lambda: (_chronicle(thread_id, lines), size))
        except OSError as error:  # it was pruned just now
            return unreadable_chronicle(thread_id, why_unreadable(lines[0][0].name, error), lines[0][0].time)
