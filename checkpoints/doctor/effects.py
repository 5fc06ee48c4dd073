"""Checks the ledger against the checkpoints."""

from collections.abc import Iterator

from checkpoints.doctor.case import Case
from checkpoints.doctor.findings import Finding
from checkpoints.history.storage.rows import Ref

_OPEN = {
    "unknown": (
        "unknown-operation",
        "`{}` was sent and no answer was recorded. It may have gone through.",
        "Ask the provider what happened and settle the operation. The thread cannot be resumed until then.",
    ),
    "held": (
        "held-call",
        "A call of `{}` was held, as it may repeat an earlier one or differs from what was approved.",
        "Decide whether it is the same operation or a new one. The thread cannot be resumed until then.",
    ),
}


def open_calls(case: Case) -> Iterator[Finding]:
    """Finds operations whose outcome is unknown, and calls that are held."""
    for entry in case.operations:
        if entry.state in _OPEN:
            at = case.steps.get(entry.checkpoint_id or "", case.head).header.ref
            yield open_call(entry.state, entry.id, entry.tool, entry.node, at)


def open_call(state: str, call_id: str, tool: str, node: str | None, at: Ref) -> Finding:
    """Returns the finding for a call that is `unknown` or `held`."""
    check, message, advice = _OPEN[state]
    return Finding(check, "problem", at, message.format(tool), advice, node or "", [call_id])


def unrecorded_effects(case: Case) -> Iterator[Finding]:
    """Finds confirmed operations whose result never reached the state.

    An operation is filed under the step that last called for it, so that step should have been completed.
    """
    completed = {
        step.id
        for step, child in case.moves()
        if child.header.source == "loop"
        or "agentdebug_absorbs" in child.header.metadata
        or any(task.edited for task in step.tasks)  # an edit stood in for the task
    }
    for entry in case.operations:
        step = case.steps.get(entry.checkpoint_id or "")
        if entry.state != "confirmed" or step is None or step.id in completed:
            continue
        if step is case.head and all(task.state == "finished" for task in step.tasks):
            continue
        ended = case.status == "done"
        yield Finding(
            "unrecorded-effect",
            "problem" if ended else "note",
            step.header.ref,
            f"`{entry.tool}` went through, but the thread's state does not have its result.",
            "Write the result into the state, or compensate the operation."
            if ended
            else "If the call is made again, it gets the stored result and nothing is sent.",
            entry.node or "",
            [entry.id],
        )


CHECKS = [open_calls, unrecorded_effects]
