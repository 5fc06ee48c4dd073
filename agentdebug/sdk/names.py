"""Keeps two guarded functions from sharing a name, since the ledger knows a function only by its name."""

import inspect
from contextlib import suppress
from typing import Any, NamedTuple


class _Origin(NamedTuple):
    module: str
    name: str
    file: str
    line: int


_origins: dict[tuple[str, str], _Origin] = {}


def claim(ledger: str, name: str, function: Any) -> None:
    """Reserves a name for a function, and raises TypeError if another function has it.

    A function that is defined anew, as by a factory, counts as the same function.
    """
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    place = (code.co_filename, code.co_firstlineno) if code else ("", 0)
    new = _Origin(function.__module__, getattr(function, "__qualname__", name), *place)
    old = _origins.setdefault((ledger, name), new)
    if old.name != new.name or (old.line != new.line if old.file == new.file else old.module != new.module):
        raise TypeError(
            f"{old.module}.{old.name} and {new.module}.{new.name} are both guarded as {name!r}, so one could get the"
            ' result of the other. Rename one, or give it a name of its own with operation(name="...").'
        )


def closed_over(function: Any) -> dict[str, Any]:
    """Returns the texts and numbers that a factory has built into the function, such as an account's id."""
    function = inspect.unwrap(function)
    found = {}
    for number, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with suppress(ValueError):  # it is assigned later
            found[function.__code__.co_freevars[number]] = cell.cell_contents
    return {name: value for name, value in found.items() if type(value) in (str, int, float)}
