"""What is particular to a repair of a Temporal workflow. It is a reset or a signal, and workers act on it at once."""

from collections.abc import Sequence
from typing import Any

from agentdebug.core.errors import BadInput, Conflict
from agentdebug.masking import mask
from agentdebug.runner.protocol.rows import Edit
from checkpoints.history import lineage
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import Ref
from checkpoints.production.models import Repair
from checkpoints.production.quarantine import lifecycle as quarantines
from checkpoints.sources.base.logs import log_of
from checkpoints.sources.stores import Store
from ledger import operations

LAYOUT = "temporal"
NO_UNDO = "A reset or a signal cannot be taken back, since workers have acted on it. Propose a reset to before it."
# A server that gets a reset twice makes two runs, and the first request may still be on its way.
NOT_AGAIN = (
    "Temporal may have been asked already, and gave no answer. It is not asked again."
    " Look at the workflow before you propose another repair."
)
ONLY = "A repair of a workflow is a reset to an earlier step, or one new signal."
_MOVED = "The workflow moved on just as this was applied, so look at what else it had been given."


def reset_point(reader: Reader, step: Step) -> Step:
    """Returns the step at which a reset to this one would go on. A workflow's input and its end are no such steps."""
    ref = step.header.ref
    log = log_of(reader.rows, ref.thread_id)
    if log is None:
        raise Conflict("This workflow's history cannot be read.")
    return reader.step(ref._replace(id=log.start(ref.id, ref.id, ()).moment_id))


def must_be_one_signal(edits: Sequence[Edit], head: Step, base: Step, signals: int) -> None:
    """Refuses any edit but one signal after the `signals` that an open workflow has had."""
    edit = edits[0]
    is_new = edit["path"] == ["signals", signals] or (edit["path"] == ["signals"] and len(edit["new"] or ()) == 1)
    if len(edits) > 1 or edit["kind"] != "added" or not is_new:
        raise BadInput(f"Temporal's history cannot be edited. {ONLY} A reset has the activities after it run again.")
    if base.id != head.id:
        raise BadInput("Temporal cannot reset and signal in one go. Propose the reset first, and then the signal.")


def preflight(store: Store, reader: Reader, thread_id: str, reset_to: str) -> list[dict[str, Any]]:
    """Returns the activities that a reset would run again. Raises `Conflict` if the repair must not be made now."""
    if (reason := quarantines.reason_for(store, thread_id)) is not None:
        raise Conflict(f"The workflow is quarantined, and a repair would let it run: {mask(reason)}")
    if not reset_to:
        return []
    later = _from(reader, thread_id, reset_to)
    again = [op for op in operations.of_thread(store.config, thread_id) or () if op.checkpoint_id in later]
    for operation in (operation for operation in again if not operation.settled):
        raise Conflict(
            f"The reset is blocked. `{operation.tool}` would run again, and it may have gone through already."
            f" Settle the operation {operation.id} first."
        )
    for task in reader.head(thread_id).tasks:
        if task.name.startswith("child ") and task.state == "due":
            raise Conflict(f"The reset is blocked. `{task.name}` is still running. Wait for it, or terminate it.")
    return [{"id": op.id, "tool": op.tool, "state": op.status} for op in again]


def must_be_as_approved(repair: Repair, store: Store, reader: Reader) -> None:
    """Makes the preflight again. A settlement can change its answer while the workflow stands still."""
    if repair.layout == LAYOUT:
        now = mask(preflight(store, reader, repair.thread_id, repair.rewind_to))
        if now != repair.rehearsal["runs_again"]:
            raise Conflict("An activity that would run again has been settled otherwise since. Propose it again.")


def late_news(repair: Repair, reader: Reader, before: Step) -> str:
    """Returns a warning if something reached the workflow between the last check and the write, and otherwise ""."""
    if repair.layout != LAYOUT:
        return ""
    links = reader.rows.links(repair.thread_id, "")
    others = _from(reader, repair.thread_id, before.id) - _from(reader, repair.thread_id, repair.checkpoint_id)
    now = reader.step(Ref(repair.thread_id, "", before.id))
    finished = [{task.id for task in step.tasks if task.output} for step in (before, now)]
    return _MOVED if repair.checkpoint_id not in links or len(others) > 1 or finished[1] - finished[0] else ""


def _from(reader: Reader, thread_id: str, checkpoint_id: str) -> set[str]:
    """Returns a step and all that descend from it, also on the branches that earlier resets left."""
    links, found = reader.rows.links(thread_id, ""), {checkpoint_id}
    for id_ in reversed(lineage.newest_first(links)):
        found |= {id_} if links[id_] in found else set()
    return found
