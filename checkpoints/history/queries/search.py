"""Finds text in one thread's history. It searches the writes, which hold each thing once, and not the states."""

from collections.abc import Callable

from msgspec import Struct

from checkpoints.history.reader import Reader, batched
from checkpoints.history.steps import Step
from checkpoints.history.values import Path, Value, walk

_MAX_CANDIDATES = 2_000
_WRITE_BYTES = 8 * 2**20
_CONTEXT = 30


class Hit(Struct):
    step: Step
    parent: Step | None  # whose tasks wrote the text; None if they are the step's own, and unfinished
    excerpt: str


def search(
    reader: Reader, thread_id: str, text: str, mask: Callable[[Value, Path], Value], limit: int
) -> tuple[list[Hit], bool]:
    """Returns the steps that wrote the text, newest first, and whether there may be more.

    Only masked text is matched, so a secret cannot be guessed by searching.
    """
    # Stores match bytes, in ASCII case only, and JSON escapes the rest.
    pieces = "".join(c if " " <= c <= "~" and c not in '"\\' else "\0" for c in text).split("\0")
    numeric = text.replace(".", "").lstrip("-").isdigit()  # msgpack does not spell numbers out
    needle = "" if numeric else max(pieces, key=len)
    candidates = reader.rows.mentions(thread_id, needle.encode(), _MAX_CANDIDATES, any_case=True)
    hits: list[Hit] = []
    for refs in batched(candidates, 50):
        writes = reader.rows.writes(refs, _WRITE_BYTES)
        for ref in refs:
            values = (mask(reader.decoder.value(w.blob), (w.channel,)) for w in writes.get(ref, ()))
            if excerpt := next(filter(None, (_excerpt(value, text) for value in values)), None):
                if len(hits) == limit:
                    return hits, True
                hits += [_hit(reader, step, excerpt) for step in reader.steps(reader.rows.headers([ref]))]
    return hits, len(candidates) == _MAX_CANDIDATES


def _excerpt(value: Value, text: str) -> str:
    for item in walk(value):
        if type(item) in (str, int, float) and (at := (whole := str(item)).lower().find(text.lower())) >= 0:
            return ("…" if at > _CONTEXT else "") + " ".join(whole[max(0, at - _CONTEXT) : at + 120].split())
    return ""


def _hit(reader: Reader, writer: Step, excerpt: str) -> Hit:
    ref = writer.header.ref
    later = reader.rows.headers([ref._replace(id=id_) for id_ in reader.rows.ids_after(ref, 20)])
    children = [header for header in later if header.parent_id == ref.id and header.source != "input"]
    return Hit(reader.steps(children[:1])[0], writer, excerpt) if children else Hit(writer, None, excerpt)
