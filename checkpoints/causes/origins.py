"""Finds where a value came from, and what used it. Only masked text is matched, so no match gives a secret away."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Literal, NamedTuple, TypeAlias

from checkpoints.causes.events import Event, Events, are_side_by_side, has_failed, parts_beside_messages
from checkpoints.causes.places import Places
from checkpoints.history.paths import MISSING
from checkpoints.history.queries.summaries import line
from checkpoints.history.spellings import Part, Span, Text, Wanted, is_id, kind_of, parts_of
from checkpoints.history.values import Path, Value, form_of, leaves, name_in, without_types

Kind: TypeAlias = Literal["user", "system", "tool", "state", "model"]
"""Who had the value. What the `model` said is never an origin, since it has to have come from somewhere itself."""

MAX_ORIGINS = 20
_KINDS: dict[str, Kind] = {
    "user": "user",
    "answer": "user",
    "system": "system",
    "result": "tool",
    "note": "state",
    "write": "state",
    "question": "state",
    "error": "state",
    "reply": "model",
    "call": "model",
}
_NO_TEXT = ("$bytes", "$masked", "$opaque", "$ndarray")
_NOTHING_FOUND = re.compile(r"\b(?:no|0|not found|nothing|unknown|invalid|does not exist)\b", re.IGNORECASE)
_AROUND = 60  # characters of an excerpt on each side


class Mention(NamedTuple):
    """One place that has the value."""

    event: Event
    inner: Path  # in the event's value
    leaf: Value
    text: Text  # masked
    span: Span
    how: str = ""  # set where it is not the value itself, as in "a hundredth of it"

    @property
    def kind(self) -> Kind:
        return _KINDS[self.event.kind]

    @property
    def excerpt(self) -> tuple[str, str, str]:
        """Returns the text before the value, the value as it is written there, and the text after it."""
        text, (start, end) = self.text.text, self.span
        before = "…" * (start > _AROUND) + text[max(0, start - _AROUND) : start]
        after = text[end : end + _AROUND] + "…" * (len(text) > end + _AROUND)
        return before, text[start:end][: 5 * _AROUND], after


class Traced(NamedTuple):
    """One plain value of an event, with the earlier places that have it."""

    event: Event
    inner: Path
    value: Value  # masked
    origins: list[Mention]  # earliest first
    by_parts: bool = False  # it is a text that was put together, and the origins are those of its ids and figures
    stray: str = ""  # a part of such a text that has no origin
    said: Mention | None = None  # where the model said it, if that came before any origin
    resembles: Mention | None = None  # for an amount without an origin

    @property
    def is_masked(self) -> bool:
        return form_of(self.value) == "$masked" or (type(self.value) is str and "[masked]" in self.value)

    @property
    def made_up(self) -> str:
        """Returns "id" or "amount" if the value is one and has no origin, and otherwise ""."""
        return "" if self.origins or self.is_masked else kind_of(name_in(self.inner), self.value)


class _Piece:
    """One text of an event. It is masked only once something was found in it, as masking is the slower of the two."""

    def __init__(self, tracer: "Tracer", event: Event, inner: Path, leaf: Value) -> None:
        self._tracer, self.event, self.inner, self.leaf = tracer, event, inner, leaf
        self.raw = Text(_as_text(leaf), name_in((*event.path, *inner)))

    @cached_property
    def masked(self) -> Text:
        shown = self._tracer.masked_leaves(self.event).get(self.inner, {"$masked": True})
        return self.raw if shown == self.leaf else Text(_as_text(shown), self.raw.name)

    def mention(self, wanted: Wanted) -> Mention | None:
        span = wanted.find(self.raw)
        if span and self.masked is not self.raw:
            span = wanted.find(self.masked)
        return Mention(self.event, self.inner, self.leaf, self.masked, span) if span else None


def _as_text(leaf: Value) -> str:
    if form_of(leaf) in _NO_TEXT:
        return ""
    plain = without_types(leaf)
    if type(plain) is not str:
        return line(plain)
    if "\\" in plain and plain[:1] in "{[":  # in JSON, "\nA-17" would read as one word
        with suppress(ValueError, RecursionError):
            return json.dumps(json.loads(plain), ensure_ascii=False).replace("\\n", " ").replace("\\t", " ")
    return plain


def _parts_of(event: Event, value: Value) -> Iterator[tuple[Path, Value]]:
    return parts_beside_messages(value) if event.kind == "write" else leaves(value)


class Tracer:
    """Traces the values of one thread."""

    def __init__(self, events: Events) -> None:
        self.events, self.places = events, Places(events.case)
        self._masked: dict[Event, dict[Path, Value]] = {}
        self._searches: dict[tuple[str, str], _Search] = {}

    def masked_leaves(self, event: Event) -> dict[Path, Value]:
        if event not in self._masked:
            within = (event.arrival.key,) if event.arrival else event.path
            shown = self.events.case.mask(self._whole(event), within)
            self._masked[event] = dict(_parts_of(event, shown))
        return self._masked[event]

    def _whole(self, event: Event) -> Value:
        if event.kind == "result" and event.arrival and "artifact" in event.arrival.message:
            return f"{event.value} {line(event.arrival.message['artifact'])}"
        return event.value

    @cached_property
    def pieces(self) -> list[_Piece]:
        found = []
        last: dict[Path, Value] = {}
        for event in self.events.all:
            for inner, leaf in _parts_of(event, self._whole(event)):
                # A node may hand back all of a dict, and a subgraph gets a copy of it.
                if event.kind != "write" or last.get(path := (*event.path, *inner), MISSING) != leaf:
                    found.append(_Piece(self, event, inner, leaf))
                if event.kind == "write":
                    last[path] = leaf
        return found

    def arguments(self, call: Event, *, only_ids_and_amounts: bool = False) -> list[Traced]:
        """Traces each plain value in a call's arguments."""
        wanted = (path for path, leaf in leaves(call.value) if not only_ids_and_amounts or kind_of(name_in(path), leaf))
        return [self.part(call, inner) for inner in wanted]

    def part(self, event: Event, inner: Path) -> Traced:
        """Traces the plain value at a path in an event."""
        return self.value(event, inner, self.masked_leaves(event).get(inner, {"$masked": True}))

    def value(self, event: Event, inner: Path, shown: Value) -> Traced:
        """Traces one masked value of an event. A text that stands nowhere whole is traced by its ids and figures."""
        traced = Traced(event, inner, shown, [])
        if traced.is_masked:
            return traced
        name = name_in((*event.path, *inner))
        origins, said = self._origins(event, name, shown)
        if not origins and (parts := parts_of(shown) if type(shown) is str else []):
            found = {part: self._first_origin(event, part) for part in parts}
            if stray := next((part.text for part in parts if part.is_needed and not found[part]), ""):
                return traced._replace(stray=stray)
            origins = sorted((first for firsts in found.values() for first in firsts), key=lambda it: it.event.number)
            return traced._replace(origins=origins, by_parts=bool(origins))
        traced = traced._replace(origins=origins, said=said)
        return traced._replace(resembles=self._scaled(event, inner, shown)) if traced.made_up == "amount" else traced

    def _first_origin(self, event: Event, part: Part) -> list[Mention]:
        """Finds a part of a text. A figure in prose may be a day, and one in a sum has lost its sign."""
        name = "id" if part.is_id else "" if part.is_needed else "day"
        found = self._origins(event, name, part.text)[0]
        return (found or ([] if part.is_id else self._origins(event, name, f"-{part.text}")[0]))[:1]

    def _origins(self, event: Event, name: str, value: Value) -> tuple[list[Mention], Mention | None]:
        """Returns the earlier places that have a value, and where the model said it if that came before them all."""
        origins: list[Mention] = []
        said, sent, is_particular = None, set(), is_id(name, value) or bool(kind_of(name, value))
        for mention in self._mentions(name, value).before(event.number):
            exchange = mention.event.exchange
            if not _could_see(event, mention.event):
                continue
            if mention.kind == "model":
                said = said or (None if origins else mention)
                sent.add(exchange)
                is_particular |= bool(kind_of(name_in(mention.inner), mention.leaf))
            # A tool that quotes a made-up argument back, as in "There is no order X", is not where X came from.
            elif origins or not (exchange and exchange in sent and (is_particular or _found_nothing(mention.event))):
                origins.append(mention)
                if len(origins) == MAX_ORIGINS:
                    break
        return origins, said

    def uses(self, event: Event, inner: Path, shown: Value) -> list[Mention]:
        """Returns the later calls, replies and writes that have a value."""
        later = (
            mention
            for mention in self._mentions(name_in((*event.path, *inner)), shown).before(len(self.events.all))
            if mention.event.number > event.number and mention.event.kind in ("call", "reply", "write", "question")
        )
        return [] if Traced(event, inner, shown, []).is_masked else list(islice(later, MAX_ORIGINS))

    def taken_from(self, event: Event) -> list[Traced]:
        """Returns the arguments of later calls that this event is an origin of."""
        later = (traced for call in self.events.calls if call.number > event.number for traced in self.arguments(call))
        return [
            traced
            for traced in later
            if any(found and found.event is event for found in (*traced.origins, traced.resembles))
        ]

    def has(self, name: str, value: Value) -> bool:
        """Tells whether anything in the thread has this value."""
        wanted = Wanted(without_types(value), name)
        return any(wanted.find(piece.raw) for piece in self.pieces)

    def _mentions(self, name: str, shown: Value) -> "_Search":
        plain = without_types(shown)
        if (key := (name, repr(plain))) not in self._searches:
            self._searches[key] = _Search(self.pieces, Wanted(plain, name))
        return self._searches[key]

    def _scaled(self, event: Event, inner: Path, shown: Value) -> Mention | None:
        wanted = Wanted(shown, name_in(inner))
        for piece in reversed(self.pieces):
            earlier = piece.event.number < event.number and _KINDS[piece.event.kind] != "model"
            if earlier and wanted.scaled(piece.raw) and (found := wanted.scaled(piece.masked)):
                return Mention(piece.event, piece.inner, piece.leaf, piece.masked, *found)
        return None


class _Search:
    """Remembers how far one value has been looked for, as a thread passes the same id again and again."""

    def __init__(self, pieces: list[_Piece], wanted: Wanted) -> None:
        self._pieces, self._wanted = pieces, wanted
        self._found: list[Mention] = []
        self._next = 0

    def before(self, number: int) -> Iterator[Mention]:
        """Yields the first mention in each event that comes before the event of this number."""
        yield from (mention for mention in list(self._found) if mention.event.number < number)
        while self._next < len(self._pieces) and (piece := self._pieces[self._next]).event.number < number:
            self._next += 1
            if not (self._found and self._found[-1].event is piece.event) and (found := piece.mention(self._wanted)):
                self._found.append(found)
                yield found


def _found_nothing(result: Event) -> bool:
    is_prose = type(result.value) is str and not result.value.lstrip().startswith(("{", "["))
    return has_failed(result) or bool(is_prose and _NOTHING_FOUND.search(result.value[:100]))


def _could_see(event: Event, earlier: Event) -> bool:
    """Tells whether one event can have taken a value from another. The parts of one reply are made together."""
    return not (event.arrival and earlier.arrival is event.arrival) and not are_side_by_side(event, earlier)
