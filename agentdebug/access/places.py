"""What a right is about: a source or one of its threads. The apps above say what a thread is."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

from django.conf import settings
from django.db.models.expressions import RawSQL
from django.http import HttpRequest
from django.utils.module_loading import import_string

from agentdebug.config import SANDBOX_SOURCE
from agentdebug.core.errors import Problem
from agentdebug.masking import repeats


class Place(NamedTuple):
    source: str
    thread_id: str | None = None
    also: tuple[str, ...] = ()  # permissions on the source that any use of it takes


ANYWHERE = Place("*")
"""Any right at all will do, because whoever asks goes on to filter."""


class Directory(Protocol):
    def labels(self, source: str, thread_id: str) -> Mapping[str, str]:
        """The metadata of the thread's head, as text."""

    def labelled(self, source: str, labels: Mapping[str, str]) -> RawSQL:
        """A query for the ids of the threads that have them all."""

    def secrets(self, source: str, thread_id: str) -> Collection[str]:
        """Every value that the thread has held under a secret's name."""


def directory() -> Directory:
    found: Directory = import_string(settings.THREAD_DIRECTORY)()
    return found


def is_copy(place: Place) -> bool:
    return place.source == SANDBOX_SOURCE and place.thread_id is not None


def original(place: Place) -> Place:
    """A fork has the place of the thread that it was copied from."""
    return import_string(settings.FORK_PLACE)(place.thread_id) if is_copy(place) else place


def secrets_of(place: Place | None) -> set[str]:
    """Those of a thread, and of the one that it is a copy of. A source that is down or gone adds none."""
    found: set[str] = set()
    if place and place.thread_id:
        with suppress(Problem):
            found.update(directory().secrets(place.source, place.thread_id))
            if is_copy(place):
                found |= secrets_of(original(place))
    return found


def hiding(place: Place, *, at_once: bool = False) -> AbstractContextManager[None]:
    """Inside, masking also hides the thread's secrets wherever they are repeated."""
    return repeats.hiding(partial(secrets_of, place), at_once=at_once)


# Locators tell a route's rule which place a request is about. They get the request and the view's arguments.
Locator = Callable[[HttpRequest, Mapping[str, Any]], Place]


def _named(request: HttpRequest, given: Mapping[str, Any], *names: str) -> str:
    """What the view is handed comes before the query, which an API operation with a body never reads."""
    holders = (given, getattr(given.get("body"), "__dict__", {}), request.GET)
    return next((str(holder[name]) for holder in holders for name in names if name in holder), "")


def anywhere(request: HttpRequest, given: Mapping[str, Any]) -> Place:
    return ANYWHERE


def source(request: HttpRequest, given: Mapping[str, Any]) -> Place:
    return Place(_named(request, given, "source"))


def thread(request: HttpRequest, given: Mapping[str, Any]) -> Place:
    return Place(_named(request, given, "source"), _named(request, given, "id", "thread_id"))


def record(model: Any, name: str = "id") -> Locator:
    """The place of the `Record` whose id is the view's argument or the query's value `name`."""

    def locate(request: HttpRequest, given: Mapping[str, Any]) -> Place:
        place: Place = model.find(_named(request, given, name)).place
        return place

    return locate
