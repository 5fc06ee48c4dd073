"""Takes a command through all the threads of a source, a batch at a time and on every core."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar

import click

from agentdebug.cli import output
from agentdebug.runs import pool
from checkpoints.history.reader import batched
from checkpoints.sources.stores import Store

R = TypeVar("R")

_BATCH = 200
FEW_THREADS = 1000  # are examined in the time that other processes need to start


def chosen(store: Store, thread_id: str | None) -> list[str]:
    """Returns the id of the one thread, which must exist, or else of all threads, newest first."""
    if thread_id is None:
        return store.thread_ids()
    with store.read() as reader:
        return [reader.head(thread_id).header.ref.thread_id]


def over(
    store: Store, thread_ids: Sequence[str], work: Callable[[Store, list[str]], R], label: str, few: int = FEW_THREADS
) -> Iterator[R]:
    """Yields what `work` returns for each batch of the threads, in order, and shows the progress.

    With more than `few` threads it runs in other processes, so it must be a module's function, or a `partial` of one.
    """
    size = pool.size_for(store.config) if len(thread_ids) > few else 1
    results = pool.mapped(partial(_on_source, work, store.name), batched(thread_ids, _BATCH), size)
    click.get_current_context().with_resource(closing(results))  # the command may stop early
    for _ in output.progress(range(0, len(thread_ids), _BATCH), label, few=few // _BATCH, beside_output=True):
        yield next(results)


def _on_source(work: Callable[[Store, list[str]], R], name: str, thread_ids: list[str]) -> R:
    from checkpoints.threads.registry import store_named

    return work(store_named(name), thread_ids)
