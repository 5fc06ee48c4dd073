"""Prints the output of commands. Text from a thread never reaches the terminal as a control sequence."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any, TypeVar

import click

T = TypeVar("T")

_MEASURED_ROWS = 1000
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(value: object) -> str:
    """Returns the value as text in which control characters and direction overrides are escaped."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), str(value))


def say(text: object = "") -> None:
    """Prints one line, with its control characters escaped."""
    click.echo(plain(text))


def document(value: Any) -> None:
    """Prints a value as JSON, indented if the output is a terminal.

    An iterator, as the value or in it, is printed as a list, each item as it comes. A function in a dictionary is
    called when its turn has come.
    """
    sys.stdout.writelines(_pieces(value, "\n" if sys.stdout.isatty() else ""))
    click.echo()


def _pieces(value: Any, margin: str) -> Iterator[str]:
    """Yields the JSON of a value. `margin` starts each of its lines, and is empty if all is on one."""
    parts: Iterable[tuple[str, Any]]
    if isinstance(value, Iterator):
        brackets, parts = "[]", (("", item) for item in value)
    elif type(value) is dict and any(isinstance(part, Iterator) for part in value.values()):
        brackets = "{}"
        parts = ((f"{json.dumps(key)}: ", part() if callable(part) else part) for key, part in value.items())
    else:
        yield json.dumps(value, indent=2).replace("\n", margin) if margin else json.dumps(value)
        return
    inner, count = margin and f"{margin}  ", 0
    for count, (name, part) in enumerate(parts, 1):
        yield (f"{brackets[0]}{inner}" if count == 1 else f",{inner or ' '}") + name
        yield from _pieces(part, inner)
    yield margin + brackets[1] if count else brackets


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], remarks: Iterable[str] = ()) -> None:
    """Prints rows under their headings, in columns that are as wide as the first rows need.

    Each of `remarks` ends a row. It needs no width, so it is not asked for until the rows before it are printed.
    """
    cells = ([plain("" if cell is None else cell) for cell in row] for row in rows)
    first = [list(headings), *islice(cells, _MEASURED_ROWS)]
    widths = [min(60, max(len(row[n]) for row in first)) for n in range(len(headings))]
    for row, remark in zip(chain(first, cells), chain([""], remarks, repeat("")), strict=False):
        click.echo("  ".join([*map(str.ljust, row, widths), plain(remark)]).rstrip())


def progress(items: Sequence[T], label: str, few: int, *, beside_output: bool = False) -> Iterator[T]:
    """Yields the items while it shows progress on standard error. Up to `few` items get no progress.

    With `beside_output`, a terminal that gets the output too is shown lines, since that output would break a bar.
    """
    if len(items) <= few:
        yield from items
    elif sys.stderr.isatty() and not (beside_output and sys.stdout.isatty()):
        with click.progressbar(items, label=label, file=sys.stderr) as bar:
            yield from bar
    else:
        for done, item in enumerate(items):
            if done % (len(items) // 10 + 1) == 0:
                click.echo(f"{label}: {100 * done // len(items)}%", err=True)
            yield item
