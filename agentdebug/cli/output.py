"""Prints the output of commands. Text from a thread never reaches the terminal as a control sequence."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import click

T = TypeVar("T")

_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(value: object) -> str:
    """Returns the value as text in which control characters and direction overrides are escaped."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), str(value))


def say(text: object = "") -> None:
    """Prints one line, with its control characters escaped."""
    click.echo(plain(text))


def document(value: Any) -> None:
    """Prints a value as JSON, indented if the output is a terminal."""
    click.echo(json.dumps(value, indent=2 if sys.stdout.isatty() else None))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints rows under their headings, in aligned columns."""
    cells = [list(headings), *([plain("" if cell is None else cell) for cell in row] for row in rows)]
    widths = [min(60, max(len(row[n]) for row in cells)) for n in range(len(headings))]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def progress(items: Sequence[T], label: str, few: int) -> Iterator[T]:
    """Yields the items while it shows progress on standard error. Up to `few` items get no progress."""
    if len(items) <= few:
        yield from items
    elif sys.stderr.isatty():
        with click.progressbar(items, label=label, file=sys.stderr) as bar:
            yield from bar
    else:
        for done, item in enumerate(items):
            if done % (len(items) // 10 + 1) == 0:
                click.echo(f"{label}: {100 * done // len(items)}%", err=True)
            yield item
