"""Runs commands between MULTI and EXEC, so that no other client sees a part of them."""

from collections.abc import Sequence
from typing import Any

Command = tuple[Any, ...]


def transact(pipeline: Any, commands: Sequence[Command]) -> list[Any]:
    """Returns the commands' answers. Raises the client's `WatchError` if a watched key has changed."""
    from redis import ResponseError

    pipeline.multi()
    for command in commands:
        pipeline.execute_command(*command)
    try:
        return list(pipeline.execute())
    except ResponseError as error:  # the client's own text quotes the command, with the thread's values
        raise type(error)(str(error).rpartition("caused error: ")[2]) from None
