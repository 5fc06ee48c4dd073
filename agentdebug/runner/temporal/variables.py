"""Reads a running workflow's own variables as plain JSON."""

import dataclasses
import datetime as dt
import decimal
import enum
import math
import sys
import uuid
from collections import deque
from collections.abc import Mapping
from typing import Any

from ..sandbox import origins

_DEPTH = 30
_AS_TEXT = (dt.date, dt.time, dt.timedelta, decimal.Decimal, uuid.UUID)


def variables_of(instance: Any, local: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the attributes of the workflow's object under `self`, and beside it the variables of its run method."""
    own = {name: value for name, value in local.items() if value is not instance}
    return {"self": _plain(getattr(instance, "__dict__", {}), (id(instance),)), **_plain(own, (id(instance),))}


def _plain(value: Any, above: tuple[int, ...]) -> Any:
    """Converts a value. An object of a library, such as a lock or a handle, shows only as its class."""
    try:
        return _converted(value, above)
    except Exception:  # a proxy of Temporal's sandbox may refuse even to be asked for its class
        return f"<{type(value).__name__}>"


def _converted(value: Any, above: tuple[int, ...]) -> Any:
    if isinstance(value, enum.Enum):
        return _plain(value.value, above)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, _AS_TEXT):
        return str(value)
    if id(value) not in above and len(above) < _DEPTH:
        above = (*above, id(value))
        if isinstance(value, Mapping):
            return {str(key): _plain(part, above) for key, part in value.items()}
        if isinstance(value, list | tuple | deque | set | frozenset):
            items = [_plain(item, above) for item in value]
            return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {part.name: _plain(getattr(value, part.name, None), above) for part in dataclasses.fields(value)}
        if _has_data(type(value)):
            return _plain(getattr(value, "__dict__", {}), above)
    return f"<{type(value).__name__}>"


def _has_data(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or "<>"
    return hasattr(kind, "model_fields") or bool(origins.project_name(file))
