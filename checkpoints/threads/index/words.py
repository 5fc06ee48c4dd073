"""Full-text search. We cut text into words ourselves, so that SQLite and PostgreSQL find the same threads."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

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


def _parts(text: str) -> Iterator[list[str]]:
    for compound in dict.fromkeys(_COMPOUND.findall(text.casefold())):
        simple = compound.isascii() and compound.isalnum()
        yield [compound[:_LONGEST_WORD]] if simple else [part[:_LONGEST_WORD] for part in _PART.findall(compound)]


def words_in(text: str) -> Iterator[str]:
    """Yields the words of a text. `A-17` gives a, 17 and a_17, so that a search for it passes over `B-17`."""
    for parts in _parts(text):
        yield from parts
        yield from map("_".join, pairwise(parts))


def label(name: str, value: str) -> str:
    """Returns the word that stands for one entry of a thread's metadata."""
    return f"_{key_of(name, value)[:20]}"


def facet_label(facet: Facet) -> str:
    """Returns the word that stands for a facet. No metadata can give the same word, as grants rest on those."""
    return f"_{key_of('', '', *facet)[:20]}"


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


def terms_of(query: str) -> list[tuple[str, bool]]:
    """Returns each word that must occur, and whether it may match as a prefix. A number never may."""
    terms = []
    for parts in _parts(query):
        if len(parts) == 1:
            terms.append((parts[0], len(parts[0]) > 3 and not parts[0][-1].isdigit()))
        else:
            terms += [("_".join(pair), False) for pair in pairwise(parts)]
    return terms[:40]


def in_order(texts: Iterable[str]) -> str:
    """Returns the words of these texts with a space around each. A phrase cannot reach from one text into the next."""
    return f" {' '.join(_PART_OR_END.findall(_BETWEEN_TEXTS.join(texts)[:MAX_BYTES].casefold()))} "


def phrases_of(query: str) -> list[str]:
    """Returns the quoted parts of a query, each as `in_order` writes it."""
    return [
        phrase[:_LONGEST_PHRASE] for quoted in _PHRASE.findall(query)[:10] if (phrase := in_order([quoted])).strip()
    ]


def matching(terms: Sequence[tuple[str, bool]]) -> tuple[str, list[str]]:
    """Returns a query for the ids of the index rows that hold every term."""
    if connection.vendor == "sqlite":
        expression = " ".join(f'"{word}"{"*" * prefix}' for word, prefix in terms)
        return "SELECT rowid FROM threads_text WHERE threads_text MATCH %s", [expression]
    expression = " & ".join(f"'{word}'{':*' * prefix}" for word, prefix in terms)
    return "SELECT rowid FROM threads_text WHERE words @@ %s::tsquery", [expression]


def is_held(word: str, index_id: int) -> bool:
    """Tells whether any thread of an index has this word."""
    sql, params = matching([(word, False)])
    owner = f"SELECT index_id FROM {IndexedThread._meta.db_table} WHERE id = threads_text.rowid"
    with connection.cursor() as cursor:
        cursor.execute(f"{sql} AND ({owner}) = %s LIMIT 1", [*params, index_id])
        return cursor.fetchone() is not None


def store(threads: Mapping[int, tuple[Iterable[str], Sequence[str]]]) -> None:
    """Replaces the words and the texts of these rows of the index."""
    forget(list(threads))
    texts = [
        (row, " ".join(dict.fromkeys(found)).encode()[:MAX_BYTES].decode(errors="ignore"))
        for row, (found, _) in threads.items()
    ]
    ordered = [(row, in_order(said)) for row, (_, said) in threads.items()]
    value = "%s" if connection.vendor == "sqlite" else "array_to_tsvector(array_remove(string_to_array(%s, ' '), ''))"
    with connection.cursor() as cursor:
        cursor.executemany(f"INSERT INTO threads_text (rowid, words) VALUES (%s, {value})", texts)
        cursor.executemany(f"INSERT INTO {ThreadText._meta.db_table} (thread_id, words) VALUES (%s, %s)", ordered)


def forget(rows: Sequence[int]) -> None:
    with connection.cursor() as cursor:
        cursor.executemany("DELETE FROM threads_text WHERE rowid = %s", [(row,) for row in rows])
    ThreadText.objects.filter(thread__in=rows).delete()
