"""Draws the project's random numbers and ids from its scope, so that two runs of the same step draw alike."""

import os
import random
from collections.abc import Callable
from typing import Any

from ..sandbox import origins, scopes

ID_START = 6  # hex digits, by which a fresh id is known again
_PLUMBING = ("uuid", "secrets", "random", "shortuuid", "nanoid", "pydantic")


def install() -> None:
    real = os.urandom

    def urandom(size: int) -> bytes:
        if (scope := scopes.active()) is None:
            return real(size)
        ours = scope.chance if origins.in_project(origins.caller(_PLUMBING)) else None
        data = ours.randbytes(size) if ours else real(size)
        if size < 4:
            scope.drew |= ours is not None
        else:
            scope.fresh.add(data.hex()[:ID_START])
        return data

    os.urandom = vars(random)["_urandom"] = staticmethod(urandom)
    for name in random.__all__:
        if not isinstance(function := getattr(random, name), type):
            setattr(random, name, staticmethod(_scoped(name, function)))


def _scoped(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    def draw(*arguments: Any, **options: Any) -> Any:
        scope = scopes.active()
        if scope is None or scope.chance is None or not origins.in_project(origins.caller()):
            return real(*arguments, **options)
        scope.drew = True
        return getattr(scope.chance, name)(*arguments, **options)

    return draw
