"""Checks a thread that has work due and no error, and names the likely cause."""

from collections.abc import Iterator

from checkpoints.doctor import loops
from checkpoints.doctor.case import Case, named
from checkpoints.doctor.findings import Finding
from checkpoints.history.values import Value

STALLED_AFTER_SECONDS = 15 * 60
_SAVING_SECONDS = 60


def stalls(case: Case) -> Iterator[Finding]:
    """Finds why a pending thread stands still: a breakpoint, a loop, a dead worker, or a step that was not saved."""
    if (
        case.status != "pending"
        or case.head.id in case.root.children
        or any(op.state != "confirmed" for op in case.operations)
    ):
        return
    due = [task for task in case.head.tasks if task.planned and task.state != "finished"]
    if not due:
        yield from _unfinished_step(case)
    elif not any(finding.facts["stuck"] for finding in loops.loops(case)):
        at, node = case.innermost(case.head, due[0])
        pauses = (case.code or {}).get("pauses", {"before": [], "after": []})
        before = [task.name for step in case.lineage[-2:-1] for task in step.tasks]
        if due[0].name in pauses["before"] or set(before) & set(pauses["after"]):
            message = f"The thread is paused at the graph's breakpoint before `{node}`."
            yield Finding(
                "stalled", "note", at, message, "Resume it when it should go on.", node, facts={"at_breakpoint": True}
            )
            return
        late = case.idle_seconds > STALLED_AFTER_SECONDS
        if rounds := loops.rounds_at_head(case.root)[0]:
            cause = (
                f"It came round {rounds} times in a row, as in a loop. The run may have hit the recursion limit, or its"
                " worker may have died."
            )
        else:
            cause = (
                "The worker may have died, or the graph may pause here."
                if late
                else "The run may still be working, or its worker may have died."
            ) + f" If `{node}` has a side effect, its outcome is unknown."
        yield Finding(
            "stalled",
            "problem" if late else "note",
            at,
            f"`{node}` {'has been due for over 15 minutes' if late else 'is due'}, with no result or error"
            f" stored. {cause}",
            "Check that no run is active and what the node has already done. A plain resume runs it again.",
            node,
        )


def next_look(case: Case) -> float | None:
    """Returns the Unix time at which waiting alone will change this thread's findings, or None if it will not."""
    waits = [wait for wait in (_SAVING_SECONDS, STALLED_AFTER_SECONDS) if case.idle_seconds <= wait + 1]
    return case.head.time.timestamp() + waits[0] + 2 if case.status == "pending" and waits and case.head.time else None


def _unfinished_step(case: Case) -> Iterator[Finding]:
    """Finds why no checkpoint followed a step whose tasks all finished."""
    writers: dict[str, list[tuple[str, Value]]] = {}
    for task in case.head.tasks:
        for key, value in case.outputs(task).items():
            writers.setdefault(key, []).append((task.name, value))
    # A key that several tasks wrote in an earlier step has a reducer. So, most likely, has a list.
    merged = {
        key
        for step in case.lineage[:-1]
        for key in writers
        if sum(any(write.channel == key for write in task.output) for task in step.tasks) > 1
    }
    clashes = {key: found for key, found in writers.items() if len(found) > 1 and key not in merged}
    plain = {key: found for key, found in clashes.items() if type(found[0][1]) is not list and key != "messages"}
    at, settled = case.head.header.ref, case.idle_seconds > _SAVING_SECONDS
    for key, found in (plain or (clashes if settled else {})).items():
        names = [name for name, _ in found]
        yield Finding(
            "write-conflict",
            "problem",
            at,
            f"{named(names)} wrote `{key}` in parallel, and the conflict keeps the step from completing.",
            f"Give `{key}` a reducer. Repair this thread as one of the nodes, with the value that should win.",
            names[0],
            [f"{name}: {key} = {case.shown(value, (key,))}" for name, value in found],
            facts={"key": key, "written": found},
        )
    if not plain and not (clashes and settled):
        yield Finding(
            "step-not-saved",
            "problem" if settled else "note",
            at,
            f"{named(case.head.next)} finished, but no checkpoint followed. The process died, a reducer raised,"
            " or the database refused a value such as NUL or NaN.",
            "Later nodes may have run without a record. Check their effects before you resume.",
            case.head.next[0],
        )


CHECKS = [stalls]
