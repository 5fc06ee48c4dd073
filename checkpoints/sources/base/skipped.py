"""Describes what a source holds and agentdebug does not read, so that an empty list is not taken for good news."""

from collections.abc import Sequence
from typing import NamedTuple

_NAMED = 5


class Skipped(NamedTuple):
    """One line that names what was not read, and says why."""

    text: str
    has_threads: bool = True  # otherwise it is only not known to have none


def skipped(names: Sequence[str], why: str, *, has_threads: bool = True) -> list[Skipped]:
    """Returns one line for all the names that are skipped for one reason, or no line if there are none."""
    shown = [name[:200] for name in sorted(names)[:_NAMED]]
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return [Skipped(f"Not read: {', '.join(shown)}{more}. {why}", has_threads)] if names else []
