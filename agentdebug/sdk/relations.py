"""Works out how an earlier call stands to the one that is being made, which tells a repeat from a new call."""

import enum

from .places import CallPlace, GraphRun, Level, SavedCheckpoint, is_call


class Relation(enum.IntEnum):
    """How an earlier call stands to the present one.

    An operation that was called from several places has the greatest of their relations.
    """

    FORGOTTEN = 0  # the state does not know of it: its task is being run again, or was rolled back
    UNCLEAR = 1
    UNCLEAR_IF_EQUAL = 2  # a call with other arguments is surely another
    BESIDE = 3  # in a task that runs in parallel
    BEFORE = 4  # its result has reached this run
    ABSORBED = 5  # a repair wrote its result into the state


def relation(earlier: CallPlace, now: CallPlace, run: GraphRun) -> Relation:
    """Compares the places of two calls, level by level, and returns how the earlier stands to the present one."""
    if earlier.execution == now.execution:
        return Relation.BEFORE
    for depth, (theirs, ours) in enumerate(zip(earlier.levels, now.levels, strict=False)):
        if theirs.ns != ours.ns:  # LangGraph numbers a retry of a subgraph like a second call of it
            return Relation.UNCLEAR
        calls = is_call(earlier.levels, depth), is_call(now.levels, depth)
        if any(calls) and theirs.task_id != ours.task_id:  # and likewise a `@task`
            return Relation.UNCLEAR_IF_EQUAL
        if theirs.checkpoint_id != ours.checkpoint_id:
            return _across_steps(earlier, now, theirs, ours, run)
        if theirs.task_id != ours.task_id:
            return Relation.BESIDE
    return Relation.FORGOTTEN if len(earlier.levels) == len(now.levels) else Relation.UNCLEAR_IF_EQUAL


def _across_steps(earlier: CallPlace, now: CallPlace, theirs: Level, ours: Level, run: GraphRun) -> Relation:
    """Returns the relation of two calls that were made from different checkpoints of one namespace."""
    if not run.readable:
        return Relation.UNCLEAR_IF_EQUAL
    if theirs.step is not None and ours.step is not None and theirs.step >= ours.step:
        return Relation.FORGOTTEN
    if now.base is not None and (earlier.base, earlier.process) == (now.base, now.process):
        return Relation.BEFORE
    if now.base is None:
        child = run.saved(ours.ns, ours.checkpoint_id)
    else:
        child = run.saved(ours.ns, ours.checkpoint_id) or run.saved(ours.ns, None)
    if child is None:  # nothing was ever saved
        return Relation.FORGOTTEN
    if child.id == theirs.checkpoint_id:  # this unsaved run began there
        return Relation.BEFORE if child.has_output(theirs.task_id) else Relation.FORGOTTEN
    while child and child.parent_id != theirs.checkpoint_id:
        if theirs.step is not None and child.step <= theirs.step:
            return Relation.FORGOTTEN
        if earlier.base is not None and child.parent_id < theirs.checkpoint_id < child.id:
            return Relation.BEFORE  # it lies among the steps that an unsaved run made on its way here
        if not child.parent_id:
            return Relation.FORGOTTEN
        child = run.saved(ours.ns, child.parent_id)
    return _by_child(child, earlier, theirs, run) if child else Relation.UNCLEAR_IF_EQUAL  # the way there was pruned


def _by_child(child: SavedCheckpoint, earlier: CallPlace, theirs: Level, run: GraphRun) -> Relation:
    """Returns the relation by how the thread left the earlier call's checkpoint: by a step, an edit or a repair."""
    source = child.metadata.get("source")
    if source == "loop":
        return Relation.BEFORE
    absorbed = str(child.metadata.get("agentdebug_absorbs", "")).split(",")
    if any(level.task_id in absorbed for level in earlier.levels):  # its node's task, or a `@task` inside that
        return Relation.ABSORBED
    if source == "update" and "agentdebug_repair" not in child.metadata:
        anchor = run.saved(theirs.ns, theirs.checkpoint_id)
        # The edit may have stood in for the task, or may have discarded its result.
        if anchor is None or anchor.has_output(theirs.task_id):
            return Relation.UNCLEAR
    return Relation.FORGOTTEN
