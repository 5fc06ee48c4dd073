"""Tells which threads a source no longer has, so that a record's page links only to what can be opened."""

from collections.abc import Iterable

from agentdebug import config
from agentdebug.core.errors import Problem
from checkpoints.history.storage.rows import Ref
from checkpoints.threads.registry import store_named


def gone(source: str, thread_ids: Iterable[str]) -> set[str]:
    """Returns those of the threads that were deleted, or whose source was. One that is down is taken to have them."""
    if not (wanted := set(filter(None, thread_ids))) or source not in config.sources():
        return wanted
    try:
        with store_named(source).read() as reader:
            return {thread_id for thread_id in wanted if not reader.rows.extent(thread_id, "")}
    except Problem:
        return set()


def kept(source: str, refs: list[Ref]) -> set[str]:
    """Returns the ids of those checkpoints that can be opened now."""
    if not refs:
        return set()
    try:
        with store_named(source).read() as reader:
            return {header.ref.id for header in reader.rows.headers(refs)}
    except Problem:
        return set()
