"""Makes the defaults of a state's fields again, such as a fresh id or the time. LangGraph does so for each task."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import BaseModel


def make_again(task: Any) -> None:
    """Calls the factory of each field that the thread has no value for, so that it sees the active clock and chance."""
    if task.path[0] != "__pregel_pull" or not (factories := _factories(task.input)):
        return
    for name, factory in factories.items():
        with suppress(Exception):  # it is no channel, or its factory takes the other fields
            if not task.config["configurable"]["__pregel_read"]([name], False):
                object.__setattr__(task.input, name, factory())


def _factories(state: Any) -> dict[str, Callable[..., Any]]:
    fields: dict[str, Any] = {}
    if isinstance(state, BaseModel):
        fields = dict(type(state).model_fields)
    elif dataclasses.is_dataclass(state):
        fields = {field.name: field for field in dataclasses.fields(state)}
    factories = {name: field.default_factory for name, field in fields.items()}
    return {name: made for name, made in factories.items() if callable(made) and made not in (list, dict, set)}
