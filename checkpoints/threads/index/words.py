"""Full-text search. We cut text into words ourselves, so that SQLite and PostgreSQL find the same threads."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from django.db import connection

from agentdebug.core.fields import key_of

MAX_BYTES = 500_000  # a tsvector ends at 1 MB
_LONGEST_WORD = 64
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_PART = re.compile(rf"[{_IDEOGRAPHS}]|[^\W_{_IDEOGRAPHS}]+")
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


def matching(terms: Sequence[tuple[str, bool]]) -> tuple[str, list[str]]:
    """Returns a query for the ids of the index rows that hold every term."""
    if connection.vendor == "sqlite":
        expression = " ".join(f'"{word}"{"*" * prefix}' for word, prefix in terms)
        return "SELECT rowid FROM threads_text WHERE threads_text MATCH %s", [expression]
    expression = " & ".join(f"'{word}'{':*' * prefix}" for word, prefix in terms)
    return "SELECT rowid FROM threads_text WHERE words @@ %s::tsquery", [expression]


def store(words: dict[int, Iterable[str]]) -> None:
    forget(list(words))
    texts = [
        (row, " ".join(dict.fromkeys(found)).encode()[:MAX_BYTES].decode(errors="ignore"))
        for row, found in words.items()
    ]
    value = "%s" if connection.vendor == "sqlite" else "array_to_tsvector(array_remove(string_to_array(%s, ' '), ''))"
    with connection.cursor() as cursor:
        cursor.executemany(f"INSERT INTO threads_text (rowid, words) VALUES (%s, {value})", texts)


def forget(rows: Sequence[int]) -> None:
    with connection.cursor() as cursor:
        cursor.executemany("DELETE FROM threads_text WHERE rowid = %s", [(row,) for row in rows])
