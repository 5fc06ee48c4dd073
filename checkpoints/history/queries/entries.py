"""Turns steps into the JSON that `agentdebug history` and the API give."""

from collections.abc import Iterator, Sequence

from checkpoints.history.due_tasks import START
from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import Header, Ref
from checkpoints.history.values import Value


def entries(reader: Reader, headers: Sequence[Header], *, values: bool) -> Iterator[dict[str, Value]]:
    """Yields the JSON of each of these checkpoints. With `values`, it includes the state."""
    steps = reader.steps(headers, as_planned=True)
    formats = [body.format for body in reader.rows.bodies([_head_of(reader, header) for header in headers[:1]])]
    upgraded = max(formats, default=0) >= 3
    for step, state in reader.with_states(steps, None if values else ()):
        header = step.header
        entry: dict[str, Value] = {
            "checkpoint_id": step.id,
            "parent_id": header.parent_id,
            "created_at": state.created_at or (step.time.isoformat() if step.time else None),
            "step": header.step,
            "source": header.source,
            "next": step.next,
            "tasks": [
                {
                    "id": (upgraded and task.id_after_upgrade) or task.id,
                    "name": task.name,
                    "error": task.error,
                    "interrupts": [question.value for question in task.questions],
                }
                for task in step.tasks
                if task.planned
            ],
        }
        if values:
            # An entrypoint that has not returned yet has no state at all.
            entrypoint = header.source == "input" and step.next not in ([START], [])
            entry["values"] = None if entrypoint and state.values == {} else state.values
            if state.caveats:
                entry["caveats"] = state.caveats
        yield entry


def _head_of(reader: Reader, header: Header) -> Ref:
    return reader.rows.window(header.ref.thread_id, header.ref.ns, None, 1)[0].ref
