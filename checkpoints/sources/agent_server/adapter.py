"""Reads LangGraph's Agent Server, and Aegra, over their HTTP API."""

import base64
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from agentdebug.core.errors import BadInput
from agentdebug.core.http import remote
from checkpoints.history.storage.decoder import Decoder
from checkpoints.sources.agent_server.api import Api, HistoryRefused, ThreadInfo
from checkpoints.sources.agent_server.thread import HistoryRows, MissingHistoryRows, moments_of
from checkpoints.sources.base.adapter import Adapter
from checkpoints.sources.base.in_memory import MemoryRows
from checkpoints.sources.base.json_states import MomentRows
from checkpoints.sources.base.protocols import Capabilities, Catalogue, Probe
from checkpoints.sources.base.whole_threads import Threadwise

_KEPT_BYTES = 32 * 2**20  # of the answers that the kept threads were made from
_RUNNING_SECONDS, _RETRY_SECONDS = 5, 60


class AgentServer(Adapter):
    title = "Agent Server"
    schemes = ("https", "http")
    capabilities = Capabilities(
        fork=None,
        repair="An Agent Server is only read: its API cannot make a change depend on the thread not having moved.",
        exact="An Agent Server gives plain JSON: values have lost their types, and answers to questions are missing.",
    )

    @contextmanager
    def open(self, decoder: Decoder, deadline: float) -> Iterator[Catalogue]:
        address = self.server
        if address.options:
            raise BadInput(
                f"The address of an Agent Server takes no options. Write {address}, and give a key as api_key."
            )
        headers = dict(self.config.expand(self.config.headers))
        if address.user or address.password:
            headers["Authorization"] = (
                f"Basic {base64.b64encode(f'{address.user}:{address.password}'.encode()).decode()}"
            )
        if self.config.api_key:
            headers["x-api-key"] = self.config.expand(self.config.api_key)
        with remote(str(address), headers, deadline) as server:
            memory = _memories.setdefault((server.base, *sorted(headers.items())), _Memory())
            yield ServerThreads(Api(server, deadline), memory, decoder)


class _Kept(NamedTuple):
    version: Any
    rows: HistoryRows
    size: int


class _Memory:
    """The threads that this process has cached of one server, as one API key sees them."""

    def __init__(self) -> None:
        self.empty: dict[str, str] = {}  # threads that have never run, with their stamps
        self.failed: set[str] = set()
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._lock = threading.Lock()

    def recall(self, thread_id: str) -> _Kept | None:
        with self._lock:
            if thread_id in self._kept:
                self._kept.move_to_end(thread_id)
            return self._kept.get(thread_id)

    def keep(self, thread_id: str, kept: _Kept) -> None:
        with self._lock:
            self._kept[thread_id] = kept
            size = sum(other.size for other in self._kept.values())
            while size > _KEPT_BYTES and len(self._kept) > 1:
                size -= self._kept.popitem(last=False)[1].size


_memories: dict[Any, _Memory] = {}


class ServerThreads(Threadwise):
    """The catalogue of an Agent Server's threads."""

    threads_at_once = 10

    def __init__(self, api: Api, memory: _Memory, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._api, self._memory = api, memory
        self._about: dict[str, ThreadInfo | None] = {}

    def ping(self) -> None:
        self._api.ping()

    def stamps(self) -> dict[str, str]:
        threads = sorted(self._api.threads("created_at", "asc"), key=lambda thread: thread.updated, reverse=True)
        stamps = {thread.id: self._stamp(thread) for thread in threads}
        return {id_: stamp for id_, stamp in stamps.items() if self._memory.empty.get(id_) != stamp}

    def stamp(self, thread_id: str) -> str:
        return self._stamp(thread) if (thread := self._thread(thread_id)) else ""

    def _stamp(self, thread: ThreadInfo) -> str:
        """Returns a thread's stamp, which also changes with time while it is busy or could not be read.

        A run adds checkpoints without touching its thread, and a failure to read one may pass.
        """
        period = _RUNNING_SECONDS if thread.busy else _RETRY_SECONDS if thread.id in self._memory.failed else 0
        return f"{thread.version} {period and time.time() // period}"

    def _thread(self, thread_id: str) -> ThreadInfo | None:
        if thread_id not in self._about:
            self._about[thread_id] = self._api.thread(thread_id)
        return self._about[thread_id]

    def probes(self) -> list[Probe]:
        return [Probe("recently updated", 0.02, self._recently_updated)]

    def _recently_updated(self, mark: Any) -> tuple[set[str], Any]:
        found: dict[str, float] = {}
        for thread in self._api.threads("updated_at", "desc", few=True):
            if mark is not None and thread.updated <= mark:
                break
            if mark is None:
                return set(), thread.updated
            found[thread.id] = thread.updated
        return set(found), max(found.values(), default=mark or 0)

    def load(self, thread_id: str) -> MemoryRows:
        if (thread := self._thread(thread_id)) is None:
            return MomentRows(thread_id, [], self.decoder)
        try:
            rows = self._current(thread)
        except HistoryRefused as refusal:  # its graph may be gone, which says nothing of the other threads
            self._memory.failed.add(thread_id)
            return MissingHistoryRows(thread, str(refusal), self.decoder)
        self._memory.failed.discard(thread_id)
        if not rows.moments and thread.status in ("error", "interrupted"):
            reason = (
                f"The server gives its status as {thread.status}, but no checkpoint. Its run may never have started."
            )
            return MissingHistoryRows(thread, reason, self.decoder)
        if not rows.moments:
            self._memory.empty[thread_id] = self._stamp(thread)
        return rows

    def _current(self, thread: ThreadInfo) -> HistoryRows:
        """Returns a thread's rows, from the cache if its head is unchanged.

        So stepping through a thread asks for its head each time, and for its whole history only after a change.
        """
        kept = None if thread.busy else self._memory.recall(thread.id)
        if kept and kept.version == (thread.version, self._api.head(thread.id)):
            return kept.rows
        before = self._api.received
        items = self._api.history(thread.id, "")
        version = thread.version, items[:1]
        rows = HistoryRows(thread.id, moments_of(items, thread.metadata), self.decoder)
        if not thread.busy:
            self._memory.keep(thread.id, _Kept(version, rows, self._api.received - before))
        return rows

    def whole_thread(self, thread_id: str) -> MemoryRows:
        """Returns a thread with its subgraphs. Each takes a request, so they are fetched only when one is needed."""
        rows = self.thread(thread_id)
        if not isinstance(rows, HistoryRows) or not rows.unvisited:
            return rows
        before, moments = self._api.received, list(rows.told)
        waiting, refused = list(rows.unvisited), False
        for inner in waiting:  # it grows
            try:
                found = moments_of(self._api.history(thread_id, inner), {})
            except HistoryRefused:  # today's graph no longer has that subgraph
                refused = True
                continue
            known = {(moment.ns, moment.id) for moment in moments}
            moments += [moment for moment in found if (moment.ns, moment.id) not in known]
            waiting += [deeper for moment in found for deeper in moment.inside if deeper not in waiting]
        whole = self._threads[thread_id] = HistoryRows(thread_id, moments, self.decoder, whole=True)
        if not refused and (kept := self._memory.recall(thread_id)) and kept.rows is rows:
            self._memory.keep(thread_id, _Kept(kept.version, whole, kept.size + self._api.received - before))
        return whole
