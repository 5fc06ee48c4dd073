"""What a fork takes from its source: the rows to start from, and the recording of what came next."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from agentdebug.errors import BadInput
from agentdebug.runs.process import Frame
from checkpoints.forks.rewriting import packed
from checkpoints.history import lineage
from checkpoints.history.decoding import MAX_VALUE_BYTES
from checkpoints.history.planning import START
from checkpoints.history.reader import Reader
from checkpoints.history.rows import Header, Ref, StoredRows, Write
from checkpoints.history.steps import CALL, INTERRUPT, RESUME, Step
from checkpoints.history.subgraphs import Subgraphs, enclosing
from checkpoints.threads.handover import with_ancestors

MAX_STEPS = 200  # of history that is copied, and of recording


def levels_of(reader: Reader, header: Header) -> list[Header]:
    """The checkpoint, after those that enclose it."""
    outer = reader.rows.headers(enclosing(header))
    if header.ref.ns and not (outer and outer[0].ref.ns == ""):
        raise BadInput("The step that called this subgraph is gone. Fork from a step of the thread itself.")
    return [*outer, header]


def start_rows(reader: Reader, levels: Sequence[Header]) -> StoredRows:
    """Ids are kept, as task ids derive from them. Results and answers at the start are not, so its tasks run."""
    refs = [ref for header in levels for ref in with_ancestors(reader, header, MAX_STEPS)]
    subgraphs, taken = Subgraphs(reader, levels[0].ref.thread_id), {header.ref.ns for header in levels}
    for ns in set(subgraphs.lasting) - taken:  # a subgraph's own memory, as it was at the time
        for header in reader.rows.window(levels[0].ref.thread_id, ns, levels[-1].ref.id, 1):
            refs += with_ancestors(reader, header)
    rows = reader.rows.stored(refs)
    starts = {(header.ref.ns, header.ref.id) for header in levels}
    outer = starts - {(levels[-1].ref.ns, levels[-1].ref.id)}
    rows.writes = [
        write
        for write in rows.writes
        if (place := (write.ns, write.checkpoint_id)) not in starts or (place in outer and write.channel == INTERRUPT)
    ]
    return rows


def sequel(reader: Reader, ref: Ref) -> list[Step]:
    """What the source went on to do. It ends at an edit or a replay, which a fork cannot repeat."""
    ids = lineage.descent(reader.rows.links(ref.thread_id, ref.ns), ref.id)[:MAX_STEPS]
    headers = reader.rows.headers([ref._replace(id=id_) for id_ in ids])
    end = next((n for n, header in enumerate(headers) if n and header.source in ("update", "fork")), len(headers))
    return reader.steps(headers[:end], MAX_VALUE_BYTES, as_planned=True)


def recording(reader: Reader, steps: Sequence[Step], levels: Sequence[Header]) -> list[Frame]:
    subgraphs = Subgraphs(reader, levels[0].ref.thread_id)
    starts = {header.ref.ns: header.ref for header in levels}

    def tasks(steps: Sequence[Step], above: list[Any]) -> Iterator[Frame]:
        for step in steps:
            calls = [task for task in step.tasks if task.name == CALL and task.output]
            for task in [*calls, *(task for task in step.tasks if task.planned and not task.edited)]:
                index = "" if task.send_index is None else str(task.send_index)
                index = index if task.planned else task.output[0].task_path
                position = [*above, [(step.header.step or 0) + 1, task.name, index]]
                for ns in subgraphs.of(step, task)[:1]:
                    if len(ns) > len(step.header.ref.ns):
                        yield from tasks(_inside(reader, step, ns, starts.get(ns)), position)
                writes = reader.rows.writes([step.header.ref], 0).get(step.header.ref, []) if task.questions else []
                own = [write for write in writes if write.channel == RESUME and write.task_id == task.id]
                loose = [write for write in step.loose_writes if write.channel == RESUME and task.questions]
                yield {
                    "position": position,
                    "writes": list(map(_row, task.output)),
                    "finished": task.state == "finished",
                    "answers": list(map(_row, own + loose)),
                }

    return list(tasks(steps, []))


def _inside(reader: Reader, caller: Step, ns: str, start: Ref | None) -> list[Step]:
    if start is None or caller.header.ref not in enclosing(reader.header(start)):
        headers = reader.rows.window(caller.header.ref.thread_id, ns, None, 5 * MAX_STEPS)
        called = [header.ref for header in headers if caller.header.ref in enclosing(header)]
        start = called[-1] if called else None
    return [step for step in sequel(reader, start) if caller.header.ref in enclosing(step.header)] if start else []


def turns(reader: Reader, steps: Sequence[Step]) -> list[Frame]:
    """The user's later input, each with the step that it followed."""
    found = []
    for before, step in pairwise(steps):
        for body in reader.rows.bodies([step.header.ref] if step.header.source == "input" else []):
            reader.rows.fill([(body, START)], MAX_VALUE_BYTES)
            if blob := body.cells.get(START):
                found.append({"after_step": before.header.step, **packed(blob)})
    return found


def _row(write: Write) -> Frame:
    return {"task_id": write.task_id, "channel": write.channel, **packed(write.blob)}
