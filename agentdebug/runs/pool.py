"""Spreads work over this machine's cores, for the commands and the embedded worker, which are one process each."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import TypeVar

from agentdebug import config
from agentdebug.core import gc_tuning, priority
from agentdebug.core.errors import Unavailable

T = TypeVar("T")
R = TypeVar("R")

_AHEAD = 2  # calls for each process, so that none waits while the caller takes a result


def size_for(source: config.SourceConfig) -> int:
    """Returns how many processes may read a source from this machine."""
    return min(os.cpu_count() or 1, source.max_readers)


def mapped(function: Callable[[T], R], items: Iterable[T], size: int) -> Generator[R, None, None]:
    """Yields the function's result for each item, in order. A size of 1 uses this process.

    Only a few items are under way at a time, so memory does not grow with their number.
    """
    if size == 1:
        yield from map(function, items)
        return
    with _processes(size, in_background=False) as pool:
        started: deque[Future[R]] = deque()
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) > _AHEAD * size:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def repeat(function: Callable[[], bool], size: int, must_stop: Callable[[], bool]) -> None:
    """Calls the function in each of `size` processes, again and again while it returns True. 1 uses this process."""
    if size == 1:
        while not must_stop() and function():
            pass
        return
    with _processes(size, in_background=True) as pool:
        running = {pool.submit(function) for _ in range(size)}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            if any([future.result() for future in done]) and not must_stop():  # noqa: C419, each may raise
                running |= {pool.submit(function) for _ in range(size - len(running))}


@contextmanager
def _processes(size: int, *, in_background: bool) -> Iterator[ProcessPoolExecutor]:
    # Spawned, since a fork would inherit this process's connections, and locks that its other threads hold.
    pool = ProcessPoolExecutor(size, multiprocessing.get_context("spawn"), _prepare, (config.sources(), in_background))
    try:
        yield pool
    except BrokenProcessPool:
        raise Unavailable("A process that was reading threads was killed, perhaps for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare(sources: dict[str, config.SourceConfig], in_background: bool) -> None:
    import django

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    if in_background:
        priority.step_back()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    config.use_sources(sources)
    django.setup()
    gc_tuning.tune()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
