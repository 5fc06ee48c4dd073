"""Finds good threads of the same kind as a given one."""

import json
from collections.abc import Iterator, Sequence
from decimal import Decimal, InvalidOperation
from itertools import islice

from agentdebug.access.models import User
from agentdebug.config.why import WhyConfig
from agentdebug.core.errors import BadInput
from agentdebug.core.fields import key_of
from agentdebug.core.parsing import parse_labels
from agentdebug.masking import MASKED_TEXT, mask
from checkpoints.causes import phrases
from checkpoints.causes.effects import Conduct
from checkpoints.causes.likeness import Outline, least_alike
from checkpoints.doctor.case import Case
from checkpoints.history.reader import batched
from checkpoints.history.storage.rows import Header
from checkpoints.sources.stores import Store
from checkpoints.threads import examination, inbox, marks
from checkpoints.threads.index import heads, profiles, thread_list, words
from checkpoints.threads.index.selection import Selection
from checkpoints.threads.index.thread_list import ListedThread
from checkpoints.threads.models import Mark, MarkVerdict

MAX_PEERS = 6  # each is read whole
_CANDIDATES = 300  # the newest good threads, among which similar ones are looked for
_IDENTIFIERS = 3
_HEADS_AT_ONCE = 500


class Peers:
    """Says which threads may be compared with one thread, and looks for them."""

    def __init__(self, store: Store, thread: Conduct, criteria: WhyConfig) -> None:
        self._store, self._thread, self._header = store, thread, thread.case.head.header
        self._good = next(iter(parse_labels([criteria.good], "what is good").items()), None)
        self._same = (criteria.same, self._own(criteria.same)) if criteria.same else None
        self._met_good = False  # another thread has been seen to have the good metadata

    def _own(self, name: str) -> str:
        value = _label(self._header, name)
        if value is None or MASKED_TEXT in value:
            raise BadInput(
                f"This thread has no plain, unmasked metadata {name[:60]!r}. Its metadata is: {self._names}."
            )
        return value

    @property
    def _names(self) -> str:
        return ", ".join(words.labels_in(mask(profiles.own_metadata(self._header)))) or "none"

    @property
    def can_tell_good(self) -> bool:
        marked = Mark.objects.filter(store=key_of(self._store.identity), verdict=MarkVerdict.GOOD)
        return bool(self._good) or marked.exclude(thread=key_of(self._header.ref.thread_id)).exists()

    def unmatched(self, user: User | None) -> str:
        """Returns a sentence if no other thread has the good metadata. Given a user, it asks the index."""
        if not self._good or self._met_good:
            return ""
        if user:
            standing = inbox.standing(self._store.name, user)
            for entry in _entries(*self._good):
                found, _ = thread_list.page(standing.index, Selection(metadata=[entry]), "", 2, standing.within)
                if any(thread.thread_id != self._header.ref.thread_id for thread in found):
                    return ""
        asked = phrases.name(self._thread.case, "=".join(self._good))
        return f"No other thread has the metadata {asked}. This thread's metadata is: {self._names}."

    def accepts(self, header: Header, mark: Mark | None) -> bool:
        """Tells whether a head is of a good thread of our kind. A person's mark overrules the metadata."""
        has_good = bool(self._good and _has(header, *self._good))
        self._met_good |= has_good and header.ref.thread_id != self._header.ref.thread_id
        is_good = mark.verdict == MarkVerdict.GOOD if mark else has_good
        is_alike = (
            _has(header, *self._same) if self._same else heads.graph_name(header) == heads.graph_name(self._header)
        )
        return is_good and is_alike and header.ref.thread_id != self._header.ref.thread_id

    def read(self, thread_ids: Sequence[str]) -> list[Case]:
        """Reads the candidates, and keeps those that are still good. The index may lag behind a thread or a mark."""
        marked, reader = marks.latest(self._store, thread_ids), self._thread.case.reader
        found = (header for thread_id in thread_ids for header in reader.rows.window(thread_id, "", None, 1))
        accepted = [header for header in found if self.accepts(header, marked.get(header.ref.thread_id))]
        return [Case(reader, header.ref.thread_id, mask) for header in accepted]

    def likeliest(self, found: Sequence[Conduct]) -> list[Conduct]:
        """Puts the most similar threads first. Without a metadata key, those that are not similar are left out."""
        ours = Outline.of(self._thread)
        scored = sorted(((ours.likeness(Outline.of(other)), other) for other in found), key=lambda pair: -pair[0])
        least = 0 if self._same else least_alike([score for score, _ in scored])
        return [other for score, other in scored if score >= least]

    def in_source(self) -> list[str]:
        """Returns the ids of the candidates, from the source itself. That needs no index, and takes longer."""
        accepted = list(islice(self._accepted(), _CANDIDATES))
        if len(accepted) <= MAX_PEERS:
            return accepted
        ours, scores = Outline.of(self._thread), {}
        for batch in batched(accepted, examination.READ_TOGETHER):
            with self._store.catalogue() as (catalogue, reader):
                for case in examination.cases(catalogue, reader, batch):
                    scores[case.thread_id] = ours.likeness(Outline.of(Conduct(case)))
        return sorted(scores, key=lambda thread_id: -scores[thread_id])[:MAX_PEERS]

    def _accepted(self) -> Iterator[str]:
        with self._store.catalogue() as (catalogue, _):
            thread_ids = catalogue.thread_ids()
        for batch in batched(thread_ids, _HEADS_AT_ONCE):
            with self._store.catalogue() as (catalogue, _):
                found = {head.header.ref.thread_id: head.header for head in catalogue.heads(batch)}
            marked = marks.latest(self._store, batch)
            yield from (id_ for id_ in batch if id_ in found and self.accepts(found[id_], marked.get(id_)))

    def in_index(self, user: User) -> list[str]:
        """Returns the ids of the candidates that the user may see, from the index."""
        standing, outline = inbox.standing(self._store.name, user), Outline.of(self._thread)
        listed: dict[str, ListedThread] = {}
        shared: dict[str, list[str]] = {}
        # The newest may be many, so those about the same order or customer are looked up as well.
        for text in ["", *sorted(outline.identifiers, key=len, reverse=True)[:_IDENTIFIERS]]:
            if text and len(listed) <= MAX_PEERS:
                break
            for selection in self._selections(text):
                for thread in thread_list.page(standing.index, selection, "", _CANDIDATES, standing.within)[0]:
                    listed[thread.thread_id] = thread
                    shared.setdefault(thread.thread_id, []).append(text)
        listed.pop(self._header.ref.thread_id, None)
        ours = outline._replace(nodes=frozenset())  # the index does not list them

        def likeness(thread: ListedThread) -> float:
            request, tools = thread.details.get("request") or "", thread.details.get("tools", ())
            return ours.likeness(Outline.of_texts([request], [request, *shared[thread.thread_id]], tools))

        unmarked = (thread for thread in listed.values() if thread.details.get("mark") != MarkVerdict.WRONG)
        return [thread.thread_id for thread in sorted(unmarked, key=likeness, reverse=True)[:MAX_PEERS]]

    def _selections(self, text: str) -> Iterator[Selection]:
        graph = "" if self._same else heads.graph_name(self._header)
        for kind in [[entry] for entry in _entries(*self._same)] if self._same else [[]]:
            yield Selection(graph=graph, q=text, metadata=kind, mark="good")
            for entry in _entries(*self._good) if self._good else ():
                yield Selection(graph=graph, q=text, metadata=[*kind, entry])


def _label(header: Header, name: str) -> str | None:
    """Returns one entry of the metadata as text. It is masked, so that asking for it cannot guess a secret."""
    return words.labels_in(mask({name: header.metadata[name]})).get(name) if name in header.metadata else None


def _number(text: str) -> Decimal | None:
    """Returns the number that a text spells as JSON would. "007" is an id, and no number."""
    try:
        return Decimal(text) if type(json.loads(text)) in (int, float) and Decimal(text).is_finite() else None
    except (ValueError, InvalidOperation, RecursionError):
        return None


def _spellings(text: str) -> list[str]:
    """Returns each way in which the metadata may hold a value that was typed like this."""
    number = _number(text) if len(text) < 30 else None
    if number is not None and abs(number.adjusted()) < 30:
        whole = [str(int(number))] if number == int(number) else []
        return list(dict.fromkeys([text, *whole, *([repr(float(number))] if abs(number) < 2**53 else [])]))
    return list(dict.fromkeys([text, text.lower()])) if text.lower() in ("true", "false") else [text]


def _entries(name: str, text: str) -> list[str]:
    return [f"{name}={spelling}" for spelling in _spellings(text)]


def _has(header: Header, name: str, text: str) -> bool:
    return _label(header, name) in _spellings(text)
