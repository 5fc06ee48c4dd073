"""Judges one fork of a bisection. A fork that did not get as far as the thread is undecided, never good or bad."""

from collections.abc import Callable
from typing import Any

from agentdebug import config
from agentdebug.launcher.projects import digest_of, load_project
from agentdebug.masking import mask, mask_text
from checkpoints.doctor.case import Case
from checkpoints.forks.bisections.searches import Verdict
from checkpoints.forks.models import Fork
from checkpoints.forks.sandbox import Sandbox, copied_job
from checkpoints.forks.states import ForkState
from checkpoints.history import lineage
from checkpoints.history.queries.summaries import shortened
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import Header

Check = Callable[[Reader, Step, Fork | None], str | None]
"""Gives the check's objection to the state at a step of a fork, or of the thread itself."""

_REWORDED = (
    "The agent said something else, so the user's later turns could not be given to it."
    " If they fit whatever it says, run the bisection again with `--any-wording`."
)


def as_recorded(case: Case, check: Check) -> dict[str, Any]:
    """Returns what the check makes of the thread itself, and how far a fork must get to be judged."""
    waits = case.status in ("interrupted", "pending")
    return {
        "objection": check(case.reader, case.head, None) or ("it failed" if case.status == "failed" else None),
        "failed_at": case.head.header.step if case.status == "failed" else None,
        "waits_at": sorted(case.head.next) if waits else None,
        "stops": _stops(case) if waits else [],
    }


def _stops(case: Case) -> list[str]:
    """Returns a step's id for each answer that a thread got, and for each time that it came to where it waits now."""
    steps = (step for track in case.tracks for step in track.lineage)
    answered = [step.id for step in steps for task in step.tasks for _ in task.answers]
    return answered + [step.id for step in case.lineage if sorted(step.next) == sorted(case.head.next)]


def error_of(fork: Fork) -> str:
    """Returns the node that raised in a failed fork and the error's class, or "" if the runner itself was stopped."""
    raised = next((step for step in fork.steps if step["error"]), None)
    return f"{raised['node']} {raised['error']}" if raised and fork.state == ForkState.FAILED else ""


def gets_past_the_error(fork: Fork | None, recorded: dict[str, Any]) -> bool:
    """Tells whether a fork that waits for an answer has completed the step in which the thread itself failed."""
    if not fork or fork.state != ForkState.NEEDS_ANSWER or recorded["failed_at"] is None:
        return False
    with Sandbox(fork.pk).read() as reader:
        # Routing a fork again takes a step of its own.
        return bool((reader.head(fork.pk).header.step or 0) > recorded["failed_at"] + bool(fork.as_node))


def is_astray(fork: Fork, routes: list[list[str]]) -> bool:
    """Tells whether a fork that was routed again went neither the thread's way nor, if edited, the good thread's.

    That happens where a node chose its way with a `goto` of its own, which its edges do not repeat.
    """
    with Sandbox(fork.pk).read() as reader:
        own = _own_headers(fork, reader, reader.head(fork.pk))
        return not own or set(reader.step(own[-1].ref).next) not in map(set, routes if fork.edits else routes[:1])


def judged(fork: Fork | None, recorded: dict[str, Any], bad_errors: set[str], check: Check) -> tuple[Verdict, str]:
    """Returns the verdict on a fork that has stopped, and the reason. `bad_errors` are the ways it is known to fail."""
    if fork is None or fork.state == ForkState.CANCELLED:
        return "undecided", "The fork was cancelled or deleted."
    if fork.state == ForkState.FAILED and error_of(fork) in bad_errors - {""}:
        return "bad", f"It raised {fork.message}"
    if fork.state in (ForkState.FAILED, ForkState.REFUSED):
        message = fork.message.replace("Today's graph", "This commit's graph") if fork.commit else fork.message
        return "undecided", f"It {'fails in another way' if error_of(fork) else 'could not be run'}: {message}"
    if fork.state == ForkState.NEEDS_ANSWER:
        return "undecided", "It gets past the error. Then " * gets_past_the_error(fork, recorded) + _unanswered(fork)
    with Sandbox(fork.pk).read() as reader:
        head = reader.head(fork.pk)
        if head.next and sorted(head.next) != recorded["waits_at"]:
            return "undecided", f"It waits at `{mask_text(head.next[0])}`, and the thread has no answer to that."
        # A later turn may mend what is wrong so far, or break what is right.
        if sum(header.source == "input" for header in _own_headers(fork, reader, head)) < len(
            copied_job(fork)["turns"]
        ):
            return "undecided", _REWORDED
        if head.next and _waits_earlier(fork, reader, recorded["stops"]):
            return "undecided", f"It waits at `{mask_text(head.next[0])}` earlier than the thread does."
        objection = check(reader, head, fork)
    unverified = [found["text"] for found in fork.findings if found["kind"] == "unverified"]
    unverified += _changed_unseen(fork) if fork.commit else []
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


def _own_headers(fork: Fork, reader: Reader, head: Step) -> list[Header]:
    """Returns the checkpoints that a fork has made, newest first."""
    ids = lineage.ancestry(reader.rows.links(fork.pk, ""), head.id)
    return reader.rows.headers([head.header.ref._replace(id=id_) for id_ in ids[: ids.index(fork.checkpoint_id)]])


def _waits_earlier(fork: Fork, reader: Reader, stops: list[str]) -> bool:
    own, needed = (
        sum(id_ >= fork.checkpoint_id for id_ in ids) for ids in (_stops(Case(reader, fork.pk, mask)), stops)
    )
    return own < needed


def _changed_unseen(fork: Fork) -> list[str]:
    """Names the files that a commit has in another form than the base. A folder as the base covers only itself."""
    if fork.base or fork.base_used.get("commit"):
        return []
    project = load_project(config.source(fork.source))
    return [
        f"{name} is another in this commit, and was not compared with the thread's. Name that commit with `--base`."
        for name, digest in fork.base_used.get("files", {}).items()
        if digest and digest_of(str(project.root / name)) != digest
    ]
