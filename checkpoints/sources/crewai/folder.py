"""The files that `checkpoint=CheckpointConfig(location)` writes: `{branch}/{id}_p-{parent}.json`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import filterfalse, takewhile
from pathlib import Path
from typing import NamedTuple

from checkpoints.history.decoding import Decoder
from checkpoints.history.remarks import Remark
from checkpoints.sources.chronicles import (
    MALFORMED,
    Chronicle,
    Chronicler,
    Chronicles,
    browsing_only,
    told,
    unreadable_chronicle,
)
from checkpoints.sources.crewai import events
from checkpoints.sources.crewai.records import Record, read_record, with_errors
from checkpoints.sources.folders import File, json_files, stamps_of, why_unreadable

NO_FORK = "Only LangGraph threads can be forked. CrewAI's own fork is no sandbox: it calls the real tools."
_NAME = re.compile(r"(\d{8}T\d{6}_[0-9a-f]+)(?:_p-(.+))?\.json")


Line = tuple[File, ...]
"""The last file of a branch, and then its ancestors."""


class _Label(NamedTuple):
    thread_id: str
    damage: str = ""


@lru_cache(maxsize=200_000)
def _label(file: File) -> _Label:
    try:
        return _Label(read_record(file.read()).thread_id)
    except (OSError, *MALFORMED) as error:
        return _Label(file.name.removesuffix(".json"), why_unreadable(file, error))


def _is_damaged(file: File) -> bool:
    return bool(_label(file).damage)


def _records(line: Line) -> Iterator[Record]:
    return (read_record(file.read()) for file in filterfalse(_is_damaged, line))


@lru_cache(maxsize=32)
def _chronicle(thread_id: str, lines: tuple[Line, ...]) -> Chronicle:
    time = lines[0][0].time
    damage = [_label(file).damage for line in lines for file in takewhile(_is_damaged, line)]
    readable = [_records(line) for line in lines if not all(map(_is_damaged, line))]
    if not readable:
        return unreadable_chronicle(thread_id, damage[0], time)

    def tell(chronicle: Chronicle) -> None:
        events.tell(chronicle, [with_errors(next(records), records) for records in readable])
        for reason in damage:
            advice = "The steps that only it holds are missing here. It may still be being written."
            chronicle.remark(Remark("unreadable", chronicle.head.id, reason, advice))

    return told(thread_id, tell, time)


def _is_checkpoint(file: File) -> bool:
    return bool(_NAME.fullmatch(file.name)) or b'"crewai_version"' in file.opening()[:100]


class Folder(Chronicles):
    after_failure = events.AFTER_FAILURE

    def __init__(self, decoder: Decoder, path: Path) -> None:
        super().__init__(decoder)
        self._path = path

    @cached_property
    def _lines(self) -> dict[str, list[Line]]:
        """A file holds all the events of its parent, so only the last of each branch is read."""
        files: dict[tuple[str, str], tuple[File, tuple[str, str]]] = {}
        for file in filter(_is_checkpoint, json_files(self._path)):
            location, named = os.path.dirname(os.path.dirname(file.path)), _NAME.fullmatch(file.name)
            files[location, named[1] if named else file.path] = file, (location, named[2] if named else "")
        found: dict[str, list[Line]] = {}
        for key in files.keys() - {parent for _, parent in files.values()}:
            line: dict[File, None] = {}
            while key in files and files[key][0] not in line:
                file, key = files[key]
                line[file] = None
            newest_whole = next(filterfalse(_is_damaged, line), file)
            found.setdefault(_label(newest_whole).thread_id, []).append(tuple(line))
        return found

    def stamps(self) -> dict[str, str]:
        return stamps_of({thread_id: [line[0] for line in lines] for thread_id, lines in self._lines.items()})

    def tell(self, thread_id: str) -> Chronicle:
        if not (lines := self._lines.get(thread_id)):
            return Chronicle(thread_id)
        try:
            return _chronicle(thread_id, tuple(sorted(lines)))
        except OSError as error:  # it was pruned just now
            return unreadable_chronicle(thread_id, why_unreadable(lines[0][0], error), lines[0][0].time)


class CrewaiCheckpoints(Chronicler):
    title = "CrewAI checkpoints"
    capabilities = browsing_only("CrewAI", NO_FORK, "Nothing that happened after the last checkpoint is on record.")

    @classmethod
    def recognises(cls, path: Path, tables: dict[str, set[str]]) -> bool:
        return not tables and any(map(_is_checkpoint, json_files(path)))

    @contextmanager
    def open(self, decoder: Decoder, deadline: float) -> Iterator[Chronicles]:
        yield Folder(decoder, self.path)
