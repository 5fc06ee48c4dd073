"""What a source holds and we do not read. It is named, so that an empty list is not taken for good news."""

from collections.abc import Sequence
from typing import NamedTuple

_NAMED = 5


class Skipped(NamedTuple):
    text: str
    has_threads: bool = True  # otherwise it is only not known to have none


def skipped(names: Sequence[str], why: str, *, has_threads: bool = True) -> list[Skipped]:
    """One line for all that are skipped for one reason."""
    shown = [name[:200] for name in sorted(names)[:_NAMED]]
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return [Skipped(f"Not read: {', '.join(shown)}{more}. {why}", has_threads)] if names else []
