"""Judges one fork of a bisection. A fork that did not get as far as the thread is undecided, never good or bad."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from agentdebug.masking import mask_text
from checkpoints.doctor.case import Case
from checkpoints.forks.bisections.searches import Verdict
from checkpoints.forks.models import Fork
from checkpoints.forks.sandbox import Sandbox, copied_job
from checkpoints.forks.states import ForkState
from checkpoints.history import lineage
from checkpoints.history.queries.summaries import shortened
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step

Check = Callable[[Reader, list[Step], str], list[str | None]]
"""Gives the check's objection to the state at each step. The text is the name of the graph."""

_TURNS_CHECKED = 20


def as_recorded(case: Case, check: Check) -> dict[str, Any]:
    """Returns what the check makes of the thread itself, and how far a fork must get to be judged."""
    turn_ends = [step for step, after in pairwise(case.lineage) if after.header.source == "input"]
    first = next((step for step in case.lineage if step.header.source == "loop"), case.head)
    steps = [first, *turn_ends[-_TURNS_CHECKED:], case.head]
    found = check(case.reader, steps, "")
    # A thread that went wrong in an early turn need not be followed through the later ones.
    passed = [number for number, objection in enumerate(found) if objection is None]
    needed = steps[passed[-1] + 1] if passed and found[-1] is not None else case.head
    return {
        "objection": found[-1] or ("it failed" if case.status == "failed" else None),
        "failed_at": case.head.header.step if case.status == "failed" else None,
        "needed_step": needed.header.step or 0,
        "waits_at": sorted(case.head.next) if case.status in ("interrupted", "pending") else None,
    }


def error_of(fork: Fork) -> str:
    """Returns the node that raised in a failed fork and the error's class, or "" if the runner itself was stopped."""
    raised = next((step for step in fork.steps if step["error"]), None)
    return f"{raised['node']} {raised['error']}" if raised and fork.state == ForkState.FAILED else ""


def gets_past_the_error(fork: Fork | None, recorded: dict[str, Any]) -> bool:
    """Tells whether a fork that waits for an answer has completed the step in which the thread itself failed."""
    if not fork or fork.state != ForkState.NEEDS_ANSWER or recorded["failed_at"] is None:
        return False
    with Sandbox(fork.pk).read() as reader:
        return bool((reader.head(fork.pk).header.step or 0) > recorded["failed_at"])


def judged(fork: Fork | None, recorded: dict[str, Any], bad_errors: set[str], check: Check) -> tuple[Verdict, str]:
    """Returns the verdict on a fork that has stopped, and the reason. `bad_errors` are the ways it is known to fail."""
    if fork is None or fork.state == ForkState.CANCELLED:
        return "undecided", "The fork was cancelled or deleted."
    if fork.state == ForkState.FAILED and error_of(fork) in bad_errors - {""}:
        return "bad", f"It raised {fork.message}"
    if fork.state in (ForkState.FAILED, ForkState.REFUSED):
        return "undecided", f"It {'fails in another way' if error_of(fork) else 'could not be run'}: {fork.message}"
    if fork.state == ForkState.NEEDS_ANSWER:
        return "undecided", "It gets past the error. Then " * gets_past_the_error(fork, recorded) + _unanswered(fork)
    with Sandbox(fork.pk).read() as reader:
        head = reader.head(fork.pk)
        if head.next and sorted(head.next) != recorded["waits_at"]:
            return "undecided", f"It waits at `{mask_text(head.next[0])}`, and the thread has no answer to that."
        if _lacks_turns(fork, reader, head, recorded["needed_step"]):
            return "undecided", "The agent said something else, so the user's later turns could not be given to it."
        (objection,) = check(reader, [head], fork.graph)
    unverified = [found["text"] for found in fork.findings if found["kind"] == "unverified"]
    # Changed code that could not run was answered from the recording, which may be all that gave this verdict.
    if fork.commit and unverified and (objection is None) == (recorded["objection"] is None):
        return "undecided", unverified[0]
    still = f" It waits at `{mask_text(head.next[0])}`, as the thread does." if head.next else ""
    return ("good", f"The check passes.{still}") if objection is None else ("bad", objection)


def _unanswered(fork: Fork) -> str:
    ask = fork.asks[0]
    what = "its own result" if ask["kind"] == "node" else f"the {ask['kind']} `{ask['name']}`"
    cure = {"tool": "Give that tool a fake.", "model": "A live model could answer."}.get(ask["kind"], "")
    return shortened(mask_text(f"`{ask['node']}` needs an answer for {what}. {ask.get('why') or cure}"), 500)


def _lacks_turns(fork: Fork, reader: Reader, head: Step, needed_step: int) -> bool:
    needed = sum((turn["after_step"] or 0) < needed_step for turn in copied_job(fork)["turns"])
    ids = lineage.ancestry(reader.rows.links(fork.pk, ""), head.id)
    own = reader.rows.headers([head.header.ref._replace(id=id_) for id_ in ids[: ids.index(fork.checkpoint_id)]])
    return sum(header.source == "input" for header in own) < needed
