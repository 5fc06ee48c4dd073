"""Undoes a repair by proposing another."""

from agentdebug.access.models import User
from agentdebug.access.roles import require
from agentdebug.core.errors import Conflict
from checkpoints.history.diffs import Change, apply, diff
from checkpoints.history.paths import MISSING, lookup
from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import Ref, StoredRows
from checkpoints.history.values import same
from checkpoints.production.common import source_writes
from checkpoints.production.models import Repair, RepairState, Staged
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.production.repairs import preview, proposals, workflows
from checkpoints.threads import edits
from checkpoints.threads.documents import label_of


def undo(repair: Repair, reason: str, *, by: User) -> Repair:
    """Proposes a rewind to the checkpoint that the repair replaced or, if the thread has run since, the old values."""
    require(by, "operator", "undo a repair", repair.place)
    repairs.bring_up_to_date(repair)
    if repair.state != RepairState.APPLIED:
        raise Conflict(f"This repair is {repair.shown_state}, so there is nothing to undo.")
    if repair.layout == workflows.LAYOUT:
        raise Conflict(workflows.NO_UNDO)
    with source_writes.store_for(repair).read() as reader:
        root, latest = reader.head(repair.thread_id), reader.head(repair.thread_id, repair.ns)
        how = (
            {"at": repair.replaced_id}
            if _is_untouched(repair, reader)
            else {"at": latest.id, "changes": _reversed(repair, reader)}
        )
    reason = reason.strip() or f"Undo repair {repair.pk}."
    origin = f"the undoing of repair {repair.pk}"
    return proposals.propose(
        repair.source, repair.thread_id, {}, reason, head=root.id, by=by, undoes=repair, origin=origin, **how
    )


def _is_untouched(repair: Repair, reader: Reader) -> bool:
    shown, now = preview.preview_of(repair), reader.head(repair.thread_id, repair.ns)
    states = [
        sorted((task.id, task.state, len(task.answers)) for task in step.tasks)
        for step in (now, shown.after if shown else now)
    ]
    return now.id == repair.checkpoint_id and states[0] == states[1]


def _kept(repair: Repair) -> Reader | None:
    """Returns a reader of our own copy of the repair, for Redis, where a checkpoint may be replaced or may expire."""
    if repair.layout != "redis" or not (staged := Staged.objects.filter(repair=repair).first()):
        return None
    rows = StoredRows.unpack(staged.base) + StoredRows.unpack(staged.rows)
    return preview.reader_of(repair, rows, bytes(staged.rebuilt))


def _reversed(repair: Repair, reader: Reader) -> list[Change]:
    """Returns the changes that put the old values back. Raises `Conflict` if the thread has changed them since."""
    ids = repair.replaced_id, repair.checkpoint_id, reader.head(repair.thread_id, repair.ns).id
    kept = _kept(repair) or reader
    states = [
        source.states.at(source.header(Ref(repair.thread_id, repair.ns, id_)).ref)
        for source, id_ in zip((kept, kept, reader), ids, strict=True)
    ]
    for state in states:
        edits.must_be_known(state, state.channels)
    before, after, now = (state.channels for state in states)
    if repair.rewind_to or not (repair.edits or repair.migration):
        raise Conflict("The thread has run since, and this repair changed more than values. Rewind to before it.")
    # Only its own edits: where it completed a step, its checkpoint also holds the results of other nodes.
    own = edits.as_changes(repair.edits)
    changes = list(diff(apply(before, own) if own else after, before))
    for change in changes:
        if change.path and states[0].caveats.get(str(change.path[0])) == "incomplete":
            raise Conflict(f"Part of the history of {change.path[0]} is gone, so its old value is not known.")
        # A list's items are found by position, so it may have grown since, but not changed otherwise.
        path = next((change.path[:n] for n, key in enumerate(change.path) if type(key) is int), change.path)
        ours, theirs = lookup(after, path), lookup(now, path)
        theirs = theirs[: len(ours)] if type(ours) is type(theirs) is list else theirs
        if ours is not theirs if MISSING in (ours, theirs) else not same(ours, theirs):
            raise Conflict(f"The thread has changed {label_of(path)} since the repair. Set it by hand, or rewind.")
    return changes
