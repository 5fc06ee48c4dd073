"""Finds the secrets of a thread, which are the values that any of its stored steps holds under a secret's name."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import NamedTuple

from django.conf import settings
from django.utils.module_loading import import_string

from agentdebug import config
from agentdebug.core.environment import aes_key
from agentdebug.masking import repeats, under_secret
from agentdebug.masking.secret_values import may_hold_any, secrets_in
from checkpoints.history.reader import Reader, batched
from checkpoints.history.states import is_state
from checkpoints.history.steps import SIGNALS
from checkpoints.history.storage.decoder import MAX_VALUE_BYTES
from checkpoints.history.storage.rows import Blob, Extent, Header, Ref
from checkpoints.history.subgraphs import Subgraphs
from checkpoints.threads.remembered import Remembered

_THREADS_KEPT = 20_000
_STEPS_AT_ONCE = 25


class _Progress(NamedTuple):
    """Remembers how far a thread has been read. It is kept in memory only."""

    secrets: frozenset[str] = frozenset()
    ends: dict[str, tuple[int, str]] = {}
    rules: str = ""


_with_secrets: Remembered[_Progress] = Remembered(_THREADS_KEPT)
_without: Remembered[_Progress] = Remembered(_THREADS_KEPT, expires=False)  # it holds only ids
_open: ContextVar[tuple[tuple[str, str], Callable[[], frozenset[str]]] | None] = ContextVar("open_thread", default=None)


@contextmanager
def found_by(source: str, thread_id: str, find: Callable[[], frozenset[str]]) -> Iterator[None]:
    """Offers the secrets of a thread that is open already, so that masking need not open its source a second time."""
    token = _open.set(((source, thread_id), cache(find)))
    try:
        yield
    finally:
        _open.reset(token)


def offered(source: str, thread_id: str) -> frozenset[str] | None:
    """Returns the thread's secrets inside its `found_by` block, and None elsewhere."""
    place, find = _open.get() or (None, frozenset)
    return find() if place == (source, thread_id) else None


def hiding(reader: Reader, store_identity: str, thread_id: str) -> AbstractContextManager[None]:
    return repeats.hiding(partial(of_thread, reader, store_identity, thread_id))


def of_thread(
    reader: Reader, store_identity: str, thread_id: str, counted: tuple[Extent, Subgraphs] | None = None
) -> frozenset[str]:
    """Returns the thread's secrets. Pass an empty `store_identity` for rows that can change in place.

    `counted` saves counting the checkpoints again, if that has been done with this reader.
    """
    given: frozenset[str] = import_string(settings.CONTEXT_SECRETS)(store_identity, thread_id)
    return _stored(reader, store_identity, thread_id, counted) | given


def _stored(
    reader: Reader, store_identity: str, thread_id: str, counted: tuple[Extent, Subgraphs] | None
) -> frozenset[str]:
    """Returns the secrets in the thread's rows. It reads only the rows that are new since the last call."""
    key, rules = (store_identity, thread_id), repr((config.config().masking, bool(aes_key())))
    known = _with_secrets.get(key) or _without.get(key)
    known = known if known and known.rules == rules else _Progress()
    if (extent := counted[0] if counted else reader.rows.extent(thread_id, "")) is None:
        return known.secrets
    secrets, ends = set(known.secrets), dict(known.ends)
    last_root_id = known.ends.get("", (0, ""))[1]
    nested = counted[1].sizes if counted else reader.rows.subgraphs(thread_id)
    for ns, size in {"": extent.checkpoints, **nested}.items():
        old_size, old_head = known.ends.get(ns, (0, ""))
        if size == old_size and old_head < last_root_id:  # the thread had left this subgraph behind
            continue
        headers = reader.rows.window(thread_id, ns, None, max(0, size - old_size) + 1)
        if old_head and not (headers and headers[-1].ref.id == old_head):  # pruned, or written out of order
            headers, old_head = reader.rows.window(thread_id, ns, None, size), ""
        secrets.update(_in_steps(reader, headers, old_head, every_state=not store_identity))
        ends[ns] = size, headers[0].ref.id if headers else ""
    found = _Progress(frozenset(secrets), ends, rules)
    if store_identity:
        (_without if secrets else _with_secrets).drop(key)
        (_with_secrets if secrets else _without).put(key, found)
    return found.secrets


def _in_steps(reader: Reader, headers: Sequence[Header], read_before: str, *, every_state: bool) -> Iterator[str]:
    """Yields the secrets in every write, and in each state that the writes before it do not account for."""
    wrote_state: set[str] = set()
    wrote: dict[str | None, int | None] = {}  # each checkpoint that has writes, with its step
    for batch in batched(headers, _STEPS_AT_ONCE):
        writes = reader.rows.writes([header.ref for header in batch], MAX_VALUE_BYTES)
        for header in batch:
            if may_hold_any(repr(header.metadata).encode(errors="replace")):
                yield from secrets_in(header.metadata)
            for write in writes.get(header.ref, ()):
                yield from _in_blob(reader, write.channel, write.blob)
                if write.channel not in SIGNALS:
                    wrote[header.ref.id] = header.step
                if is_state(write.channel):
                    wrote_state.add(header.ref.id)
    steps = {header.ref.id: header.step for header in headers}

    def is_accounted_for(header: Header) -> bool:
        if every_state or header.tasks is not None or header.step is None:
            return False
        if header.source == "input":  # it has its parent's state, and the input
            return header.ref.id in wrote_state and (header.step < 0 or header.parent_id in steps)
        return header.source == "loop" and wrote.get(header.parent_id) == header.step - 1

    unclear = [header.ref for header in headers if header.ref.id != read_before and not is_accounted_for(header)]
    for refs in batched(unclear, 4):
        yield from _in_states(reader, refs)


def _in_states(reader: Reader, refs: Sequence[Ref]) -> Iterator[str]:
    bodies = list(reader.rows.bodies(refs))
    reader.rows.fill([(body, channel) for body in bodies for channel in body.versions], MAX_VALUE_BYTES)
    for body in bodies:
        for channel, blob in body.cells.items():
            yield from _in_blob(reader, channel, blob)


def _in_blob(reader: Reader, channel: str, blob: Blob) -> set[str]:
    blob = reader.decoder.decrypted(blob)
    if under_secret([channel]) or may_hold_any(bytes(blob.data)):
        return secrets_in(reader.decoder.value(blob), [channel])
    return set()
