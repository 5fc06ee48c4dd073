"""Finds what today's code would run next for a thread, and runs none of it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from crewai.tasks.conditional_task import ConditionalTask

from . import objects
from .loading import Loaded
from .runs import Misfit, Run, Stop
from .threads import Thread

_QUIET_TURNS = 50  # of the event loop, after which no other branch of a flow is still on its way


def due_in(loaded: Loaded, thread: Thread) -> list[str]:
    """Returns the methods or the tasks that would run next. Raises `Misfit` if the thread cannot go on."""
    survey = _Survey(loaded, thread)
    survey.prepare()
    return survey.due_methods() if loaded.is_flow else survey.due_tasks()


class _Survey(Run):
    def __init__(self, loaded: Loaded, thread: Thread) -> None:
        super().__init__(loaded, thread)
        self._due: list[str] = []

    def due_methods(self) -> list[str]:
        with suppress(Stop):
            self.kick_off()
        if self.unreached:
            instead = f"It would run `{self._due[0]}` first." if self._due else "It ends before that."
            raise Misfit(f"Today's flow does not come to `{self.unreached[0]}`, which the thread has run. {instead}")
        return self._due

    async def new_method(self, name: str, method: Any, arguments: list[Any], execute: Callable[..., Any]) -> Any:
        self._due.append(name)
        seen, quiet = None, 0
        while quiet < _QUIET_TURNS:
            now = len(self._due), len(self.unreached)
            seen, quiet = now, quiet + 1 if now == seen else 0
            await asyncio.sleep(0)
        raise Stop

    def due_tasks(self) -> list[str]:
        unfinished: list[Any] = []
        for task in self.root.tasks:
            if output := self.finished_output(task):
                objects.task_output(task, output)
                # A conditional task before a finished one was passed over.
                unfinished = [task for task in unfinished if not isinstance(task, ConditionalTask)]
            else:
                unfinished.append(task)
        together = next((n for n, task in enumerate(unfinished) if not task.async_execution), len(unfinished))
        return [self.task_name(task) for task in unfinished[: together or 1]]
