"""Runs a pattern over a very long text in a process of its own.

A pattern never pauses, and no other thread of its interpreter runs until it is through. Cutting the text into parts
would let a secret escape that straddles two.
"""

import multiprocessing
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from agentdebug.core import priority
from agentdebug.core.errors import Unavailable

T = TypeVar("T")

_one_at_a_time = threading.Lock()


def apart(function: Callable[[str], T], text: str) -> T:
    """Returns `function(text)`, without holding up pages. The function must depend on nothing but the text."""
    if not priority.has_read(len(text)):
        return function(text)
    context = multiprocessing.get_context("spawn")  # a fork would inherit locks that other threads hold
    ours, theirs = context.Pipe()
    with _one_at_a_time, ours:
        process = context.Process(target=_answer, args=(function, theirs), daemon=True)
        with theirs:
            process.start()
        try:
            ours.send(text)
            answer: T = ours.recv()
        except (EOFError, OSError):
            raise Unavailable("The process that was masking a large text died, perhaps for lack of memory.") from None
        finally:
            process.kill()
            process.join()
    return answer


def _answer(function: Callable[[str], Any], connection: Connection) -> None:
    priority.step_back()
    with suppress(EOFError, OSError, KeyboardInterrupt):  # the server has been stopped
        connection.send(function(connection.recv()))
