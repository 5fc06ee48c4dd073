"""Tells whether a thread has moved."""

import hashlib
from collections.abc import Sequence

from checkpoints.history.reader import Reader
from checkpoints.history.steps import SIGNALS, Step
from checkpoints.history.storage.rows import Extent, Ref
from checkpoints.history.subgraphs import Subgraphs


def fingerprint(reader: Reader, thread_id: str, known: tuple[Extent, Step, Subgraphs] | None = None) -> str:
    """Returns a digest that changes whenever the thread moves.

    The head's id alone is not enough: a task's result, or an answer inside a subgraph, leaves the head where it is.
    `known` saves reading again what the caller has already read.
    """
    extent, head, subgraphs = known or (reader.extent(thread_id), reader.head(thread_id), Subgraphs(reader, thread_id))
    refs = [step.header.ref for step in (head, *subgraphs.live(head))]
    rows = marks_of_writes(reader, refs)
    return hashlib.sha256(repr((extent, sorted(subgraphs.sizes.items()), refs, rows)).encode()).hexdigest()[:32]


def marks_of_writes(reader: Reader, refs: Sequence[Ref]) -> list[tuple[object, ...]]:
    """Returns a mark for each write of these checkpoints, which changes when the write does."""
    writes = reader.rows.writes(refs, 0)
    # Results are written once, so their size will do. Errors, questions and answers are replaced.
    return [
        (ref, w.task_id, w.idx, w.blob.size, (w.idx < 0 or w.channel in SIGNALS) and bytes(w.blob.data))
        for ref in refs
        for w in writes.get(ref, ())
    ]
