"""Reads what a fork takes from its source: the rows to start from, and the recording of what came next."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise, zip_longest
from typing import Any

from agentdebug.core.errors import BadInput
from agentdebug.runner.protocol.rows import RecordedWrite, TaskRow, Turn, Update
from checkpoints.doctor.errors import did_not_route
from checkpoints.forks.inputs.stored_rows import packed
from checkpoints.history import lineage
from checkpoints.history.due_tasks import START
from checkpoints.history.reader import Reader
from checkpoints.history.steps import CALL, ERROR, INTERRUPT, RESUME, Step, Task
from checkpoints.history.storage.decoder import MAX_VALUE_BYTES
from checkpoints.history.storage.ids import time_of
from checkpoints.history.storage.rows import Header, Ref, StoredRows, Write
from checkpoints.history.subgraphs import Subgraphs, enclosing
from checkpoints.threads.runner_input import with_ancestors

MAX_STEPS = 200  # of history that is copied, and of later turns that a fork which does not follow them takes along
_CONTROL = (RESUME, INTERRUPT, ERROR)


def levels_of(reader: Reader, header: Header) -> list[Header]:
    """Returns the checkpoints that enclose this one, outermost first, and then the checkpoint itself."""
    outer = reader.rows.headers(enclosing(header))
    if header.ref.ns and not (outer and outer[0].ref.ns == ""):
        raise BadInput("The step that called this subgraph is gone. Fork from a step of the thread itself.")
    return [*outer, header]


def start_rows(reader: Reader, levels: Sequence[Header]) -> StoredRows:
    """Returns the rows that a fork starts from.

    They keep their ids, as task ids derive from those. The start's results and answers are dropped, so its tasks run.
    """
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


def sequel(reader: Reader, ref: Ref, *, whole: bool) -> list[Header]:
    """Returns what the source went on to do: `whole`, or at least this turn. An edit or a replay ends it."""
    ids = lineage.descent(reader.rows.links(ref.thread_id, ref.ns), ref.id)
    headers = reader.rows.headers([ref._replace(id=id_) for id_ in ids])

    def is_beyond(number: int, header: Header) -> bool:
        return header.source in ("update", "fork") or (not whole and number >= MAX_STEPS and header.source == "input")

    return headers[: next((n for n, header in enumerate(headers) if n and is_beyond(n, header)), len(headers))]


def times(steps: Sequence[Step]) -> dict[str, tuple[float, float]]:
    """Returns when the tasks of each step began and had ended, by the number of the step that they make."""
    found = {}
    for step, after in zip_longest(steps, steps[1:]):
        if step.time:
            end = after.time if after and after.time and after.header.source == "loop" else step.time
            found[str((step.header.step or 0) + 1)] = step.time.timestamp(), max(step.time, end).timestamp()
    return found


def turn_began(reader: Reader, header: Header) -> float:
    """Returns when the run that wrote this checkpoint began. The run did not use code that was deployed later."""
    earlier = reader.rows.window(header.ref.thread_id, "", header.ref.id, MAX_STEPS) or [header]
    first = next((other for other in earlier if other.source != "loop"), earlier[-1])
    return moment.timestamp() if (moment := first.time or time_of(first.ref.id)) else 0


def recording(reader: Reader, steps: Sequence[Step], levels: Sequence[Header]) -> list[TaskRow]:
    """Returns each task from the start on, with what it wrote. A subgraph's tasks come before their caller."""
    subgraphs = Subgraphs(reader, thread_id := levels[0].ref.thread_id)
    starts = {header.ref.ns: header.ref for header in levels}

    @cache
    def by_caller(ns: str) -> dict[Ref, list[Header]]:
        found: dict[Ref, list[Header]] = {}
        for header in reversed(reader.rows.window(thread_id, ns, None, subgraphs.sizes[ns])):
            for caller in enclosing(header):
                found.setdefault(caller, []).append(header)
        return found

    def tasks(steps: Sequence[Step], above: list[Any], run: str) -> Iterator[TaskRow]:
        for step in steps:
            calls = [task for task in step.tasks if task.name == CALL and task.output]
            for task in [*calls, *(task for task in step.tasks if task.planned and not task.edited)]:
                index = "" if task.send_index is None else str(task.send_index)
                index = index if task.planned else task.output[0].task_path
                position = [*above, [(step.header.step or 0) + 1, task.name, index + run]]
                row = _recorded(reader, step, task, position, is_last=step is steps[-1])
                for ns in (ns for ns in subgraphs.of(step, task) if len(ns) > len(step.header.ref.ns)):
                    called = by_caller(ns).get(step.header.ref, [])
                    inside = _inside(reader, called, starts.get(ns))
                    number = ns.rpartition("|")[2]  # of the run, where the task made several
                    yield from tasks(inside, position, f"@{number}" if number.isdigit() else "")
                    # A caller repeats its subgraph's question, whose asker the recording lacks if it ran earlier.
                    if row["question"] and ns in starts and _asked(reader, called):
                        row["question"] = None
                yield row

    return list(tasks(steps, [], ""))


def _inside(reader: Reader, called: list[Header], start: Ref | None) -> list[Step]:
    """Returns the steps of one run of a subgraph, from the fork's start if that lies in it."""
    known = {header.ref.id: header for header in called}
    first = start.id if start and start.id in known else next(iter(known), "")
    path = [known[id_] for id_ in lineage.descent({id_: header.parent_id for id_, header in known.items()}, first)]
    end = next((n for n, header in enumerate(path) if n and header.source in ("update", "fork")), len(path))
    return reader.steps(path[:end], MAX_VALUE_BYTES, as_planned=True)


def _asked(reader: Reader, called: list[Header]) -> bool:
    """Tells whether any step of a subgraph's run stopped to ask."""
    writes = reader.rows.writes([header.ref for header in called], 0)
    return any(write.channel == INTERRUPT for of_step in writes.values() for write in of_step)


def _recorded(reader: Reader, step: Step, task: Task, position: list[Any], *, is_last: bool) -> TaskRow:
    stopped = task.questions or task.error is not None
    writes = reader.rows.writes([step.header.ref], 0).get(step.header.ref, []) if stopped else []
    own = {write.channel: _row(write) for write in writes if write.task_id == task.id and write.channel in _CONTROL}
    loose = [_row(write) for write in step.loose_writes if write.channel == RESUME]
    # A router's error is stored beside its node's output. Where the thread went on, the error is of an earlier try.
    erred = (
        is_last and did_not_route(task) and (len(step.tasks) == 1 or reader.rows.erred_last(step.header.ref, task.id))
    )
    return {
        "position": position,
        "writes": list(map(_row, task.output)),
        "finished": task.state == "finished" and not erred,
        "answers": [*filter(None, [own.get(RESUME)]), *loose] if task.questions else [],
        "question": own.get(INTERRUPT),
        "error": own.get(ERROR),
    }


def turns(reader: Reader, steps: Sequence[Step]) -> list[Turn]:
    """Returns the user's later inputs, each with the step that it followed."""
    found: list[Turn] = []
    for before, step in pairwise(steps):
        for body in reader.rows.bodies([step.header.ref] if step.header.source == "input" else []):
            reader.rows.fill([(body, START)], MAX_VALUE_BYTES)
            if blob := body.cells.get(START):
                found.append({"after_step": before.header.step, **packed(blob)})
    return found


def updates(steps: Sequence[Step]) -> list[Update]:
    """Returns what callers wrote with `Command(update=…)` or `Command(goto=…)`, each with the step before it."""
    loose = ((step.header.step, write) for step in steps for write in step.loose_writes)
    return [{"after_step": step, **_row(write)} for step, write in loose if write.channel not in _CONTROL]


def _row(write: Write) -> RecordedWrite:
    return {"task_id": write.task_id, "channel": write.channel, **packed(write.blob)}
