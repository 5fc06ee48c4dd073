"""Has the project's own reducers rebuild DeltaChannels, in the contained runner."""

import logging
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import msgspec

from agentdebug.config import SourceConfig
from agentdebug.core.errors import Problem
from agentdebug.launcher.client import run_job
from agentdebug.launcher.projects import Project, load_project
from agentdebug.runner.protocol.jobs import RebuildJob
from checkpoints.history.deltas import is_of_deepagents
from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import Blob, Ref
from checkpoints.history.subgraphs import node_path
from checkpoints.threads import runner_input
from checkpoints.threads.index.heads import graph_name

_NEIGHBOURS = 50  # on each side: whoever reads one step is likely to read the next
_KEPT_BYTES = 64 * 2**20
_RETRY_SECONDS = 30

logger = logging.getLogger(__name__)


@dataclass
class _RebuiltValues:
    """Holds the values that one version of a project's code has rebuilt. It is kept in memory only."""

    values: OrderedDict[Ref, dict[str, Blob]] = field(default_factory=OrderedDict)
    # By graph, the channels whose reducers are deepagents' own. Those are rebuilt here, which is much quicker.
    of_deepagents: dict[str, list[str]] = field(default_factory=dict)
    failed_at: dict[tuple[str, str], float] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)  # one runner at a time


@lru_cache(maxsize=4)
def _learnt_under(code: str) -> _RebuiltValues:
    return _RebuiltValues()


def with_reducers(reader: Reader, source: SourceConfig, graph: str = "") -> Reader:
    """Lets the reader ask the project's reducers for values.

    No code runs until a value is needed. Without a project that loads, the reader works as before.
    """
    if source.project:
        reader.states.reducers = _Reducers(reader, source, graph).value
    return reader


class _Reducers:
    def __init__(self, reader: Reader, source: SourceConfig, graph: str) -> None:
        self._reader = Reader(reader.rows, reader.decoder)  # without reducers
        self._source, self._graph = source, graph

    @cached_property
    def _project(self) -> Project:
        return load_project(self._source)

    @cached_property
    def _learnt(self) -> _RebuiltValues:
        return _learnt_under(repr((self._source, self._project, self._project.changed_at())))

    def value(self, ref: Ref, channel: str) -> Blob | None:
        """Returns the channel's value, or None if the code cannot tell it or would tell nothing new."""
        try:
            learnt, header = self._learnt, self._reader.header(ref)
        except Problem:
            return None
        graph = repr((self._graph, graph_name(header), node_path(ref.ns)))
        if is_of_deepagents(header, channel) and channel in learnt.of_deepagents.get(graph, ()):
            return None
        with learnt.lock:
            if ref not in learnt.values and time.time() > learnt.failed_at.get(ref[:2], 0) + _RETRY_SECONDS:
                try:
                    learnt.of_deepagents[graph] = self._rebuild(ref)
                except Problem as problem:
                    learnt.failed_at[ref[:2]] = time.time()
                    logger.warning("The code of %s could not rebuild a DeltaChannel: %s", self._source.name, problem)
            return learnt.values.get(ref, {}).get(channel)

    def _rebuild(self, ref: Ref) -> list[str]:
        result = run_job(self._job(ref), self._source, self._project, None)
        kept = self._learnt.values
        for checkpoint_id, values in reversed(result["values"].items()):
            blobs = {name: Blob(row["type"], msgspec.convert(row["data"], bytes)) for name, row in values.items()}
            kept[ref._replace(id=checkpoint_id)] = blobs
        kept.move_to_end(ref)
        size = sum(blob.size + 500 for blobs in kept.values() for blob in blobs.values())
        while size > _KEPT_BYTES and len(kept) > 1:
            size -= sum(blob.size + 500 for blob in kept.popitem(last=False)[1].values())
        return list(result["of_deepagents"])

    def _job(self, ref: Ref) -> RebuildJob:
        reader = self._reader
        older = [header.ref.id for header in reader.rows.window(*ref, _NEIGHBOURS)]
        newer = reader.rows.ids_after(ref, _NEIGHBOURS)
        nearest = sorted([*enumerate(older), *enumerate(newer, 1)])
        wanted = [id_ for _, id_ in nearest if ref._replace(id=id_) not in self._learnt.values]
        rows = reader.rows.stored(reader.states.needed_for([ref._replace(id=id_) for id_ in wanted]))
        job = runner_input.job_for(
            reader, reader.head(ref.thread_id), rows, self._project, self._source.graph, self._graph
        )
        return {**job, "mode": "rebuild", "ns": ref.ns, "wanted": wanted}
