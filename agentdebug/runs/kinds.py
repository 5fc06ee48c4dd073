"""Finds the kinds of run. Each app lists its own as `RUN_KINDS` in its `tasks.py`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from django.apps import apps
from django.utils.module_loading import module_has_submodule

from agentdebug.access.records import Record
from agentdebug.core.errors import Problem
from agentdebug.runs.leases import Claim


@dataclass(frozen=True)
class Kind:
    """Says how a run of one kind is done. Both functions get the run's subject, which is usually a record's id."""

    queue: str
    work: Callable[[str, Claim], None]
    give_up: Callable[[str, Problem], Any]  # tells the record why the work has ended for good
    about: type[Record] | None = None  # the subject's model, if the work stores text that may repeat a thread's secret


@cache
def by_name() -> dict[str, Kind]:
    found: dict[str, Kind] = {}
    for app in apps.get_app_configs():
        if module_has_submodule(app.module, "tasks"):
            found |= getattr(import_module(f"{app.name}.tasks"), "RUN_KINDS", {})
    return found


def of_queue(queue: str) -> list[str]:
    return [name for name, kind in by_name().items() if kind.queue == queue]
