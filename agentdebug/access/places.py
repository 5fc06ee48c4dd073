"""A place is what a right applies to: a source, or one of its threads. The apps above say what a thread is."""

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
    """What this app needs to know about threads. The setting `THREAD_DIRECTORY` names the implementation."""

    def labels(self, source: str, thread_id: str) -> Mapping[str, str]:
        """Returns the metadata of the thread's head, as text."""

    def labelled(self, source: str, labels: Mapping[str, str]) -> RawSQL:
        """Returns a query for the ids of the threads that have all these labels."""

    def secrets(self, source: str, thread_id: str) -> Collection[str]:
        """Returns every value that the thread has held under a secret's name."""


def directory() -> Directory:
    found: Directory = import_string(settings.THREAD_DIRECTORY)()
    return found


def is_copy(place: Place) -> bool:
    return place.source == SANDBOX_SOURCE and place.thread_id is not None


def original(place: Place) -> Place:
    """Returns the place of the thread that a fork was copied from. Any other place is returned as it is."""
    return import_string(settings.FORK_PLACE)(place.thread_id) if is_copy(place) else place


def secrets_of(place: Place | None) -> set[str]:
    """Returns the secrets of a thread, and of the thread that it copies. A source that is down adds none."""
    found: set[str] = set()
    if place and place.thread_id:
        with suppress(Problem):
            found.update(directory().secrets(place.source, place.thread_id))
            if is_copy(place):
                found |= secrets_of(original(place))
    return found


def hiding(place: Place, *, at_once: bool = False) -> AbstractContextManager[None]:
    """Returns a context in which masking also hides the thread's secrets wherever they are repeated."""
    return repeats.hiding(partial(secrets_of, place), at_once=at_once)


# Locators tell a route's rule which place a request is about. They get the request and the view's arguments.
Locator = Callable[[HttpRequest, Mapping[str, Any]], Place]


def _named(request: HttpRequest, given: Mapping[str, Any], *names: str) -> str:
    """Returns the first of these parameters that the request has.

    The view's arguments and body come before the query, which an API route with a body never reads.
    """
    holders = (given, getattr(given.get("body"), "__dict__", {}), request.GET)
    return next((str(holder[name]) for holder in holders for name in names if name in holder), "")


def anywhere(request: HttpRequest, given: Mapping[str, Any]) -> Place:
    return ANYWHERE


def source(request: HttpRequest, given: Mapping[str, Any]) -> Place:
    return Place(_named(request, given, "source"))


def thread(request: HttpRequest, given: Mapping[str, Any]) -> Place:
    return Place(_named(request, given, "source"), _named(request, given, "id", "thread_id"))


def record(model: Any, name: str = "id") -> Locator:
    """Returns a locator for the `Record` whose id is the parameter `name`."""

    def locate(request: HttpRequest, given: Mapping[str, Any]) -> Place:
        place: Place = model.find(_named(request, given, name)).place
        return place

    return locate
