"""Makes the three requests that read an Agent Server, and guards against a server that pages wrongly."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import quote

from agentdebug.core.errors import BadInput, Unavailable
from agentdebug.core.http import Refused, Remote
from checkpoints.history.values import same

Item = dict[str, Any]

_FIELDS = ["thread_id", "updated_at", "status"]
# From the most economical to what every server takes. Aegra refuses `select`, and a server may cap `limit`.
_SEARCHES: tuple[Item, ...] = ({"limit": 1000, "select": _FIELDS}, {"limit": 100}, {"limit": 10})
_HISTORY_PAGE = 100
_DEADLINES_FOR_ALL_PAGES = 6
_INVALID = (400, 422)

_searches: dict[str, int] = {}  # the first that each server took


class HistoryRefused(Unavailable):
    """The server would not give one thread's history, although it works otherwise."""


class ThreadInfo(NamedTuple):
    """What the server says of a thread, apart from its history."""

    id: str
    updated: float
    status: str
    metadata: dict[str, Any]

    @property
    def busy(self) -> bool:
        return self.status == "busy"

    @property
    def version(self) -> str:
        return f"{self.updated!r} {self.status}"


class Api:
    """A client for one server, which searches threads, gets one thread, and reads a thread's history."""

    def __init__(self, server: Remote, deadline: float) -> None:
        self._server, self._patience = server, deadline * _DEADLINES_FOR_ALL_PAGES

    @property
    def received(self) -> int:
        return self._server.received

    def ping(self) -> None:
        self._search({}, 1)

    def threads(self, sort_by: str, sort_order: str, *, few: bool = False) -> Iterator[ThreadInfo]:
        """Yields every thread.

        It goes on to an empty page, as a short page need not be the last. With `few`, it starts with small pages, for a
        caller that will stop early.
        """
        seen: set[str] = set()
        offset, until = 0, time.monotonic() + self._patience
        order = {"sort_by": sort_by, "sort_order": sort_order}
        while page := self._search({**order, "offset": offset}, max(10, offset) if few else None):
            fresh = [thread for thread in page if thread.id not in seen]
            # Threads that are added meanwhile push old ones onto the next page, but never for long.
            if not fresh and offset > 3 * len(seen):
                raise self._odd("it gives the same threads whatever the offset")
            self._must_be_before(until)
            seen.update(thread.id for thread in fresh)
            offset += len(page)
            yield from fresh

    def _search(self, asked: Item, at_most: int | None) -> list[ThreadInfo]:
        base = self._server.base
        for number in range(_searches.get(base, 0), len(_SEARCHES)):
            search = {**_SEARCHES[number], **asked}
            search["limit"] = min(search["limit"], at_most or search["limit"])
            try:
                page = self._server.json("/threads/search", search)
            except Refused as refusal:
                if refusal.code in (404, 405, 501):
                    raise BadInput(f"{base} is not an Agent Server: it has no /threads/search.") from None
                if refusal.code in _INVALID and number + 1 < len(_SEARCHES):
                    continue
                raise
            _searches[base] = number
            if type(page) is list and all(threads := list(map(_thread, page))):
                return list(filter(None, threads))
            break
        raise BadInput(f"{base} is not an Agent Server: its /threads/search gives no list of threads.")

    def thread(self, thread_id: str) -> ThreadInfo | None:
        if not thread_id.strip(".") or "/" in thread_id or not thread_id.isprintable():  # no path can name these
            return None
        try:
            thread = _thread(self._server.json(_path(thread_id)))
        except Refused as refusal:
            if refusal.code not in (*_INVALID, 404, 405):
                raise
            self.ping()
            return None
        return thread if thread and thread.id == thread_id else None

    def head(self, thread_id: str) -> list[Item]:
        return self._page(thread_id, {"limit": 1})[:1]

    def history(self, thread_id: str, ns: str) -> list[Item]:
        """Returns a namespace's checkpoints, newest first. Values that did not change are held only once."""
        items: dict[str, Item] = {}
        asked: Item = {"limit": _HISTORY_PAGE, **({"checkpoint": {"checkpoint_ns": ns}} if ns else {})}
        later: Any = None
        until = time.monotonic() + self._patience
        while page := self._page(thread_id, asked):
            ids = list(map(id_of, page))
            if ids != sorted(ids, reverse=True):
                raise self._odd("its history is not newest first")
            if items and ids[-1] >= min(items):
                if ids == [min(items)]:  # it counts `before` itself, and has nothing older
                    break
                raise self._odd("it gives the same checkpoints whatever `before` says")
            for item in page:
                later = item["values"] = _sharing(item.get("values"), later)
                items[id_of(item)] = item
            if len(page) < asked["limit"] and not parent_of(page[-1]):
                break
            self._must_be_before(until)
            asked["before"] = {"configurable": {"checkpoint_id": ids[-1]}}  # the one form that every server takes
        return list(items.values())

    def _page(self, thread_id: str, asked: Item) -> list[Item]:
        try:
            page = self._server.json(f"{_path(thread_id)}/history", asked)
        except Refused as refusal:
            if refusal.code in _INVALID and asked["limit"] > 10:
                asked["limit"] = 10
                return self._page(thread_id, asked)
            if refusal.code in (*_INVALID, 404, 500):
                raise HistoryRefused(str(refusal)) from None
            raise
        if type(page) is not list or not all(type(item) is dict and id_of(item) for item in page):
            raise HistoryRefused(f"{self._server.base} gave something other than a list of checkpoints.")
        return page

    def _must_be_before(self, until: float) -> None:
        if time.monotonic() > until:
            raise Unavailable(f"{self._server.base} was still giving pages after {self._patience:g} s.")

    def _odd(self, how: str) -> Unavailable:
        return Unavailable(f"{self._server.base} does not page as an Agent Server does: {how}.")


def part(item: Any, *keys: str) -> Any:
    """Returns the value under these nested keys, or None if the answer has another shape."""
    for key in keys:
        item = item.get(key) if type(item) is dict else None
    return item


def id_of(item: Item) -> str:
    return str(part(item, "checkpoint", "checkpoint_id") or item.get("checkpoint_id") or "")


def parent_of(item: Item) -> str | None:
    return str(part(item, "parent_checkpoint", "checkpoint_id") or item.get("parent_checkpoint_id") or "") or None


def time_in(text: Any) -> datetime | None:
    try:
        moment = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _path(thread_id: str) -> str:
    return f"/threads/{quote(thread_id, safe='', errors='backslashreplace')}"


def _thread(item: Any) -> ThreadInfo | None:
    if type(part(item, "thread_id")) is not str:
        return None
    updated, metadata = time_in(item.get("updated_at")), item.get("metadata")
    seconds = updated.timestamp() if updated else 0
    return ThreadInfo(item["thread_id"], seconds, str(item.get("status")), metadata if type(metadata) is dict else {})


def _sharing(values: Any, later: Any) -> Any:
    """Makes `values` reuse the equal parts of the `later` state, as each state repeats the whole conversation."""
    if type(values) is not dict or type(later) is not dict:
        return values
    for key, value in values.items():
        other = later.get(key)
        if type(value) is list and type(other) is list:
            value[: len(other)] = [old if same(new, old) else new for new, old in zip(value, other, strict=False)]
        elif same(value, other):
            values[key] = other
    return values
