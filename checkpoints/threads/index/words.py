"""Full-text search. We cut text into words ourselves, so that SQLite and PostgreSQL find the same threads."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from django.db import connection

from agentdebug.core.fields import key_of
from agentdebug.masking import MASKED_TEXT
from checkpoints.threads.models import IndexedThread, ThreadText

Facet: TypeAlias = tuple[str, ...]
"""Something that a filter can ask for: its kind and its names, such as ("tool", "issue_refund")."""

MAX_BYTES = 500_000  # a tsvector ends at 1 MB
_LONGEST_WORD = 64
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_PART = re.compile(rf"[{_IDEOGRAPHS}]|[^\W_{_IDEOGRAPHS}]+")
_BETWEEN_TEXTS = "\x1f"
_PART_OR_END = re.compile(f"{_PART.pattern}|{_BETWEEN_TEXTS}")
_PHRASE = re.compile('["“„]([^"“”„]*)["”“]')
_LONGEST_PHRASE = 1000
_COMPOUND = re.compile(r"\w+(?:[-.@:/]\w+)*")
_ASKED = re.compile(rf"({_COMPOUND.pattern})([-.@:/]?\*)?")
_SHORTEST_START, _SHORTEST_STARRED = 4, 3  # a shorter start would stand for much of the index
_STARTS_OF_AN_ID = 10
# Unicode does not take these letters apart into a plain one and an accent.
_PLAIN = {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe", "þ": "th"}
_ACCENT = re.compile(f"[\u0300-\u036f{''.join(_PLAIN)}]")
_BETWEEN_NODES = re.compile("[>\u203a]")


class Term(NamedTuple):
    """A word that a thread must have."""

    word: str
    is_start: bool = False  # any word that starts so will do
    id_start: str = ""  # a thread whose id starts so need not have the word

    def is_among(self, found: Collection[str]) -> bool:
        starts = tuple(filter(None, (self.word * self.is_start, self.id_start)))
        return self.word in found or (bool(starts) and any(word.startswith(starts) for word in found))


def folded(text: str) -> str:
    """Returns the text in lower case and without accents, so that `muller` and `Müller` are one word."""
    if text.isascii():
        return text.lower()
    apart = unicodedata.normalize("NFD", text.casefold())
    return unicodedata.normalize("NFC", _ACCENT.sub(lambda found: _PLAIN.get(found[0], ""), apart))


def _parts(compound: str) -> list[str]:
    return [part[:_LONGEST_WORD] for part in _PART.findall(compound)]


def words_in(text: str) -> Iterator[str]:
    """Yields the words of a text. `A-17` gives a, 17 and a_17, so that a search for it passes over `B-17`."""
    for compound in dict.fromkeys(_COMPOUND.findall(folded(text))):
        if compound.isascii() and compound.isalnum():  # as most are
            yield compound[:_LONGEST_WORD]
        else:
            yield from (parts := _parts(compound))
            yield from map("_".join, pairwise(parts))


def words_of_id(thread_id: str) -> list[str]:
    """Returns the words by which the start of an id finds its thread.

    `acme:support-1030` also starts at `support`. It does not at `1030`, or a number would find many UUIDs by chance.
    """
    parts = _parts(folded(thread_id))
    starts = [place for place, part in enumerate(parts) if place == 0 or part.isalpha()]
    return [_id_word(parts[place:]) for place in starts[:_STARTS_OF_AN_ID]]


def _id_word(parts: Sequence[str]) -> str:
    """No label and no word of a text begins with two underscores."""
    return f"__{'_'.join(parts)}"[: 2 * _LONGEST_WORD]


def label(name: str, value: str) -> str:
    """Returns the word that stands for one entry of a thread's metadata."""
    return f"_{key_of(name, value)[:20]}"


@lru_cache(maxsize=4096)
def facet_label(facet: Facet) -> str:
    """Returns the word that stands for a facet. No metadata can give the same word, as grants rest on those."""
    kind, *names = facet
    if kind in ("node", "at"):
        names = [folded(node.strip()) for path in names for node in _BETWEEN_NODES.split(path)]
    elif kind == "tool":
        names = [*map(folded, names)]
    elif kind == "argument":
        names[2:] = map(folded, names[2:])  # the tool that it was passed to
    return f"_{key_of('', '', kind, *names)[:20]}"


def as_typed(value: Any) -> str:
    """Returns an argument's value as a person would type it. A whole number has no `.0`."""
    return value if type(value) is str else json.dumps(int(value) if type(value) is float and value % 1 == 0 else value)


def can_be_asked_for(name: str, text: str) -> bool:
    """Tells whether threads can be found by this name and value. Long texts and secrets are left out."""
    return (
        0 < len(name) <= 200
        and "=" not in name
        and 0 < len(text) <= 200
        and text == text.strip()
        and MASKED_TEXT not in text
    )


def labels_in(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Returns the metadata that a filter can match, with each value as a person would type it."""
    scalars = {name: value for name, value in metadata.items() if type(value) not in (dict, list)}
    return {name: value if type(value) is str else json.dumps(value) for name, value in scalars.items()}


def terms_of(query: str) -> list[Term]:
    """Returns the words that must occur.

    A word may be the start of a longer one. One that ends in a digit may be so only with a `*` or in the thread's id,
    as the order `A-17` has nothing to do with `A-170`.
    """
    terms: list[Term] = []
    for compound, star in dict.fromkeys(_ASKED.findall(folded(query))):
        if parts := _parts(compound):
            *first, last = [*map("_".join, pairwise(parts))] or parts
            is_start = len(last) >= (_SHORTEST_STARRED if star else _SHORTEST_START)
            is_start &= bool(star) or not last[-1].isdigit()
            id_start = _id_word(parts) if len(compound) >= _SHORTEST_START and not is_start else ""
            terms += [*(Term(word, False, id_start) for word in first), Term(last, is_start, id_start)]
    return terms[:40]


def in_order(texts: Iterable[str]) -> str:
    """Returns the words of these texts with a space around each. A phrase cannot reach from one text into the next."""
    return f" {' '.join(_PART_OR_END.findall(folded(_BETWEEN_TEXTS.join(texts)[:MAX_BYTES])))} "


def phrases_of(query: str) -> list[str]:
    """Returns the quoted parts of a query, each as `in_order` writes it."""
    return [
        phrase[:_LONGEST_PHRASE] for quoted in _PHRASE.findall(query)[:10] if (phrase := in_order([quoted])).strip()
    ]


def matching(terms: Sequence[Term]) -> tuple[str, list[str]]:
    """Returns a query for the ids of the index rows that hold every term."""
    if connection.vendor == "sqlite":
        condition, whole, start, either, both = "threads_text MATCH %s", '"{}"', '"{}"*', " OR ", " AND "
    else:
        condition, whole, start, either, both = "words @@ %s::tsquery", "'{}'", "'{}':*", " | ", " & "
    choices = (
        (start if term.is_start else whole).format(term.word) + (term.id_start and either + start.format(term.id_start))
        for term in terms
    )
    return f"SELECT rowid FROM threads_text WHERE {condition}", [both.join(f"({choice})" for choice in choices)]


def is_held(word: str, index_id: int) -> bool:
    """Tells whether any thread of an index has this word."""
    sql, params = matching([Term(word)])
    owner = f"SELECT index_id FROM {IndexedThread._meta.db_table} WHERE id = threads_text.rowid"
    with connection.cursor() as cursor:
        cursor.execute(f"{sql} AND ({owner}) = %s LIMIT 1", [*params, index_id])
        return cursor.fetchone() is not None


def prepared(found: Iterable[str], said: Sequence[str]) -> tuple[str, str]:
    """Returns a thread's words and its texts as they are stored."""
    return " ".join(dict.fromkeys(found)).encode()[:MAX_BYTES].decode(errors="ignore"), in_order(said)


def store(threads: Mapping[int, tuple[str, str]]) -> None:
    """Replaces the words and the texts of these rows of the index, with what `prepared` gave."""
    forget(list(threads))
    texts, ordered = ([(row, parts[place]) for row, parts in threads.items()] for place in (0, 1))
    value = "%s" if connection.vendor == "sqlite" else "array_to_tsvector(array_remove(string_to_array(%s, ' '), ''))"
    with connection.cursor() as cursor:
        cursor.executemany(f"INSERT INTO threads_text (rowid, words) VALUES (%s, {value})", texts)
        cursor.executemany(f"INSERT INTO {ThreadText._meta.db_table} (thread_id, words) VALUES (%s, %s)", ordered)


def forget(rows: Sequence[int]) -> None:
    with connection.cursor() as cursor:
        cursor.executemany("DELETE FROM threads_text WHERE rowid = %s", [(row,) for row in rows])
    ThreadText.objects.filter(thread__in=rows).delete()
