"""Operations that a source's own history records, such as a workflow's activities. They are only read."""

from collections.abc import Callable, Sequence

from agentdebug.config import SourceConfig
from agentdebug.sdk.tables import Operation

Supplier = Callable[[Sequence[str] | None], list[Operation]]
"""Gives the operations of these threads, or of all."""

_finders: list[Callable[[SourceConfig], Supplier | None]] = []


def find_suppliers_with(finder: Callable[[SourceConfig], Supplier | None]) -> None:
    """For the app that knows the kinds of source, which lies above this one."""
    _finders.append(finder)


def supplier_of(source: SourceConfig) -> Supplier | None:
    """A ledger that the configuration names takes its place."""
    if source.ledger or source.ledger_query:
        return None
    return next(filter(None, (finder(source) for finder in _finders)), None)
