"""The debugger's address. Everything that the debugger shows follows from it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

from django.urls import reverse

from checkpoints.history.storage.rows import Ref

TABS = ("changes", "conversation", "state", "tasks", "operations", "raw", "why", "history", "origin")
VALUE_TABS = ("history", "origin")  # these are about one value, and show only while they are open
FILTERS = ("", "model", "tools", "errors", "edits")


@dataclass(frozen=True)
class View:
    """Holds the parameters of the debugger's address, and makes links that change some of them."""

    base: str
    id: str
    ns: str = ""
    at: str = ""
    due: str = ""  # set where the selected row is what runs from that checkpoint, not what made it
    tab: str = ""
    path: str = ""
    against: str = ""
    other: str = ""  # another thread to compare with
    other_source: str = ""
    start: str = ""  # the newest step of the timeline's page
    filter: str = ""
    q: str = ""
    follow: str = ""
    offset: int = 0
    whole: str = ""  # large values were asked for
    same: str = ""  # this and the next two are the choices of the Why tab
    good: str = ""
    effects: str = ""

    @classmethod
    def of(cls, source: str, query: Mapping[str, Any]) -> "View":
        """Builds a view from the cleaned values of a `DebuggerQuery`."""
        return cls(reverse("thread", args=[source]), **{field.name: query[field.name] for field in fields(cls)[1:]})

    @cached_property
    def _given(self) -> dict[str, str]:
        return {f.name: _quoted(str(value)) for f in fields(self)[2:] if (value := getattr(self, f.name))}

    @property
    def source(self) -> str:
        return unquote(self.base.split("/")[-2])

    def url(self, **changes: Any) -> str:
        given = {**self._given, **{name: _quoted(str(value or "")) for name, value in changes.items()}}
        return f"{self.base}?id={_quoted(self.id)}" + "".join(
            f"&{name}={value}" for name, value in given.items() if value
        )

    @cached_property
    def _editor(self) -> str:
        return f"{reverse('edit')}?source={_quoted(self.source)}&id={_quoted(self.id)}&at={_quoted(self.at)}"

    def edit(self, label: str) -> str:
        """Returns the address of the dialog that edits the value with this path."""
        return f"{self._editor}&path={_quoted(label)}"

    def only(self, *names: str) -> "View":
        return View(self.base, self.id, **{name: getattr(self, name) for name in names})

    def to(self, ref: Ref, **changes: Any) -> str:
        return self.only().url(ns=ref.ns, at=ref.id, **changes)

    def but(self, **changes: Any) -> "View":
        return replace(self, **changes)


def _quoted(text: str) -> str:
    return quote(text, safe="", errors="replace")
