"""Finds which thread an operation or a held call belongs to."""

from collections.abc import Mapping
from typing import Any

from django.http import HttpRequest

from agentdebug import config
from agentdebug.access import visibility
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import user_of
from agentdebug.config import SourceConfig
from agentdebug.core.errors import NotFound
from agentdebug.sdk import tables
from ledger import operations


def is_hold(source: str, call_id: str) -> bool:
    return call_id.startswith("hold-") and not config.source(source).ledger_query


def place_of_call(source: str, call_id: str, user: User) -> Place:
    """Returns the place of a call. The ledger is asked for its thread only if the user's grants depend on that."""
    if all(grant.whole_source for grant in visibility.grants(user, source=source)):
        return Place(source)
    settings = config.source(source)
    try:
        found = operations.find_hold(settings, call_id) if is_hold(source, call_id) else None
        return Place(source, (found or operations.find(settings, call_id)[0]).thread_id)
    except NotFound:
        return Place(source)


def call(request: HttpRequest, given: Mapping[str, Any]) -> Place:
    named = {**getattr(given.get("body"), "__dict__", {}), **given}
    return place_of_call(named["source"], named.get("hold_id") or named["operation_id"], user_of(request))


def unsettled_threads(source: SourceConfig) -> set[str]:
    """Returns the threads that have a held call, or that started or tried an operation whose outcome is open."""
    with operations.opened(source) as session:
        if session:
            sql = (
                f"SELECT a.thread_id FROM {session.table(tables.ATTEMPTS)} a JOIN {session.table(tables.OPERATIONS)} o"
                " ON o.id = a.operation_id WHERE o.state IN ('prepared', 'unknown')"
                f" UNION SELECT thread_id FROM {session.table(tables.HOLDS)} WHERE state = 'open'"
            )
            return {thread_id for (thread_id,) in session.rows(sql)}
    return {op.thread_id or "" for op in operations.search(source, "unsettled", "", 0, 2**31 - 1) or ()}
