"""Splits a thread into the stretches that a replay can run. A replay cannot repeat an edit, or unsaved steps."""

from itertools import pairwise
from typing import NamedTuple

from checkpoints.history import lineage
from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import Header
from checkpoints.sources.base.logs import log_of


class Stretches(NamedTuple):
    each: list[list[Header]]  # oldest first. The last ends at the head.
    gap: str  # a sentence on the steps that none of them covers


def stretches_of(reader: Reader, thread_id: str) -> Stretches:
    head = reader.head(thread_id).header
    ids = lineage.ancestry(reader.rows.links(thread_id, ""), head.ref.id)
    headers = reader.rows.headers([head.ref._replace(id=id_) for id_ in reversed(ids)]) or [head]
    found, gap = [[headers[0]]], ""
    if headers[0].source == "loop":
        gap = f"Its steps before step {headers[0].step} are not stored."
    is_log = log_of(reader.rows, thread_id) is not None
    for before, step in pairwise(reader.steps(headers)):
        parent, header = before.header, step.header
        # A run that saves only as it ends leaves no results, even of a step that lies between two checkpoints.
        has_results = is_log or header.source != "loop" or any(task.output for task in before.tasks)
        # A workflow's run is replayed whole: a reset or a signal is an event like any other.
        edited = header.source in ("update", "fork") and reader.rows.layout != "temporal"
        follows = (header.step or 0) - (parent.step or 0) == 1 and has_results
        if not (edited or follows):
            gap = gap or f"Its steps between {parent.step} and {header.step} were not saved."
        if follows and not (edited or (is_log and header.source == "input")):  # a log is replayed run by run
            found[-1].append(header)
        else:
            found.append([header])
    return Stretches([stretch for stretch in found if len(stretch) > 1 or stretch is found[-1]], gap)
