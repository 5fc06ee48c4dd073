"""Has the project's code tell a Temporal workflow's own variables, by replaying its history in the contained runner."""

import threading
import time
from collections import OrderedDict
from functools import cached_property

import msgspec

from agentdebug.config import SourceConfig
from agentdebug.core.errors import Problem
from agentdebug.launcher.client import run_job
from agentdebug.launcher.projects import Project, load_project
from agentdebug.runner.protocol.jobs import RebuildJob
from checkpoints.history.reader import Reader
from checkpoints.history.states import VARIABLES
from checkpoints.history.storage.rows import Blob, Ref
from checkpoints.sources.base.json_states import encoded, unreadable
from checkpoints.threads import runner_input

_NEIGHBOURS = 50  # on each side: whoever reads one step is likely to read the next
_KEPT_BYTES = 64 * 2**20
_RETRY_SECONDS = 30  # for a step whose variables are not known, as its task may yet run

_known: OrderedDict[tuple[str, Ref], tuple[dict[str, Blob], float]] = OrderedDict()  # each with when it expires
_lock = threading.Lock()  # one runner at a time


class Variables:
    """Gives the variables at each step of one source's workflows. No code runs until one is asked for."""

    def __init__(self, reader: Reader, source: SourceConfig) -> None:
        self._reader, self._source = Reader(reader.rows, reader.decoder), source

    @cached_property
    def _project(self) -> Project:
        return load_project(self._source)

    @cached_property
    def _code(self) -> str:
        return repr((self._source, self._project, self._project.changed_at()))

    def at(self, ref: Ref) -> dict[str, Blob]:
        """Returns the key `variables`. Where the code cannot tell them, its value says why."""
        if self._reader.header(ref).source == "input":
            return {}
        try:
            key = self._code, ref
        except Problem as problem:
            return _unknown(problem)
        with _lock:
            if key not in _known or _known[key][1] < time.time():
                self._learn(ref)
            return _known[key][0]

    def _learn(self, ref: Ref) -> None:
        rows = self._reader.rows
        near = [
            ref.id,
            *(header.ref.id for header in rows.window(*ref, _NEIGHBOURS)),
            *rows.ids_after(ref, _NEIGHBOURS),
        ]
        step, soon = self._reader.step(ref), time.time() + _RETRY_SECONDS
        thread = runner_input.job_for(self._reader, step, rows.stored([ref]), self._project, self._source.graph)
        job: RebuildJob = {**thread, "mode": "rebuild", "ns": "", "wanted": near}
        try:
            values = run_job(job, self._source, self._project, None)["values"]
        except Problem as problem:
            _known.update({(self._code, ref._replace(id=id_)): (_unknown(problem), soon) for id_ in near})
        else:
            for id_, found in values.items():
                cells = {name: Blob(row["type"], msgspec.convert(row["data"], bytes)) for name, row in found.items()}
                _known[self._code, ref._replace(id=id_)] = cells, float("inf") if cells else soon
        _known.move_to_end((self._code, ref))
        size = sum(500 + sum(blob.size for blob in cells.values()) for cells, _ in _known.values())
        while size > _KEPT_BYTES and len(_known) > 1:
            size -= 500 + sum(blob.size for blob in _known.popitem(last=False)[1][0].values())


def _unknown(problem: Problem) -> dict[str, Blob]:
    return {VARIABLES: Blob("json", encoded(unreadable(VARIABLES, str(problem))))}
