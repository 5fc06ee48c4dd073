"""Reads the histories that `temporal workflow show -o json`, the web UI or an SDK exported."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from checkpoints.history.remarks import Remark
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Layout
from checkpoints.sources.base.event_logs import (
    MALFORMED,
    Chronicle,
    Chronicles,
    EventLogAdapter,
    build_chronicle,
    cached_chronicle,
    printable,
    unreadable_chronicle,
)
from checkpoints.sources.base.folders import File, json_files, skipped_in, why_unreadable
from checkpoints.sources.base.protocols import Capabilities
from checkpoints.sources.base.skipped import Skipped
from checkpoints.sources.temporal import runs
from checkpoints.sources.temporal.events import WorkflowRun, events_in

CAPABILITIES = Capabilities(
    fork=None,
    repair="An exported history cannot be changed. To reset or signal the workflow, serve its Temporal server.",
    edit="Temporal's history cannot be edited. A repair of a workflow is a reset or a signal.",
    resume="A workflow needs no resume. Its own workers go on as soon as a repair has reset or signalled it.",
    lock="Temporal cannot make a reset or a signal depend on the history being unchanged.",
    fence="Temporal's workers cannot be kept from running a workflow.",
    delete="Temporal deletes histories itself, after the namespace's retention period.",
    exact="History holds a workflow's input, results and signals. Its variables are worked out by your code.",
)
_HISTORY, _DESCRIPTION = b'"workflowExecutionStartedEventAttributes"', b'"workflowExecutionInfo"'


class _Label(NamedTuple):
    thread_id: str
    run_id: str = ""
    length: int = 0
    is_history: bool = True
    damage: str = ""


def _run_in(document: Any) -> WorkflowRun:
    if type(document) is dict:
        document = document.get("history", document)["events"]
    return WorkflowRun(events_in(document))


@lru_cache(maxsize=200_000)
def _label(file: File) -> _Label | None:
    """Returns which workflow and run a file is about, or None for JSON of another kind.

    Old histories do not name their workflow, so the file's name stands in.
    """
    opening, stem = file.opening(), file.stem
    try:
        if opening and _HISTORY not in opening and _DESCRIPTION not in opening:
            return None
        document = json.loads(file.read())
        if type(document) is dict and (info := document.get("workflowExecutionInfo")):
            names = info["execution"]
            return _Label(printable(names["workflowId"]), names["runId"], int(info["historyLength"]), False)
        run = _run_in(document)
        return _Label(printable(run.events[0].details.get("workflowId") or stem), run.id, len(run.events))
    except (OSError, *MALFORMED) as error:
        return None if _DESCRIPTION in opening else _Label(stem, damage=why_unreadable(file.name, error))


def _chronicle(thread_id: str, files: tuple[File, ...]) -> Chronicle:
    labels = {file: label for file in files if (label := _label(file))}
    damage = [label.damage for label in labels.values() if label.damage]
    # Of several exports of one run, the longest counts.
    by_length = sorted(labels.items(), key=lambda pair: pair[1].length)
    histories = {label.run_id: (file, label) for file, label in by_length if label.is_history and not label.damage}
    descriptions = {label[1:3]: file for file, label in by_length if not label.is_history}
    if not histories:
        return unreadable_chronicle(thread_id, damage[0], files[0].time)

    def read(file: File, label: _Label) -> WorkflowRun:
        described = descriptions.get(label[1:3])
        return _run_in(json.loads(file.read()))._replace(description=described and json.loads(described.read()))

    def tell(chronicle: Chronicle) -> None:
        runs.tell(chronicle, [read(*pair) for pair in histories.values()])
        for reason in damage:
            chronicle.remark(Remark("unreadable", chronicle.head.id, reason, "Export that run again."))

    return build_chronicle(thread_id, tell, files[0].time)


class Exports(Chronicles):
    """The catalogue of the workflows in a file or a folder of exports."""

    layout: Layout = "temporal"
    after_failure = runs.AFTER_FAILURE
    threads_at_once = 200  # each reading lists the folder

    def __init__(self, decoder: Decoder, path: Path) -> None:
        super().__init__(decoder)
        self._path = path

    @cached_property
    def files(self) -> dict[str, list[File]]:
        found: dict[str, list[File]] = {}
        with_history = set()
        for file in json_files(self._path):
            if label := _label(file):
                found.setdefault(label.thread_id, []).append(file)
                with_history |= {label.thread_id} if label.is_history else set()
        return {thread_id: files for thread_id, files in found.items() if thread_id in with_history}

    def stamps(self) -> dict[str, str]:
        order = sorted(self.files, key=lambda thread_id: -max(file.modified for file in self.files[thread_id]))
        return {thread_id: repr(sorted(self.files[thread_id])) for thread_id in order}

    def tell(self, thread_id: str) -> Chronicle:
        if not (files := self.files.get(thread_id)):
            return Chronicle(thread_id)
        try:
            stamp, size = tuple(sorted(files)), sum(file.size for file in files)
            return cached_chronicle((self._path, thread_id), stamp, lambda: (_chronicle(thread_id, stamp), size))
        except OSError as error:  # it was replaced just now
            return unreadable_chronicle(thread_id, why_unreadable(files[0].name, error), files[0].time)


class TemporalExports(EventLogAdapter):
    title = "Temporal histories"
    capabilities = CAPABILITIES

    @classmethod
    def recognises(cls, path: Path, tables: dict[str, set[str]]) -> bool:
        return not tables and any(_HISTORY in file.opening() for file in json_files(path))

    @contextmanager
    def open(self, decoder: Decoder, deadline: float) -> Iterator[Chronicles]:
        yield Exports(decoder, self.path)

    def skipped(self, deadline: float) -> list[Skipped]:
        read = {file.path for files in Exports(Decoder(), self.path).files.values() for file in files}
        return skipped_in(self.path, read)
