"""Judges today's code by how a replayed stretch of a thread went."""

from collections.abc import Sequence
from typing import NamedTuple

from agentdebug.runner.protocol.messages import StepReport
from agentdebug.runner.protocol.results import Ask, Finding, ForkResult
from agentdebug.runner.protocol.rows import Packed
from checkpoints.forks.comparison import Comparison
from checkpoints.forks.findings import UNCHECKED
from checkpoints.history.values import same

VERDICTS = ("cannot_load", "cannot_resume", "diverged", "needs_answer", "unverified", "same")
_ASK_FOR_BASE = "Name the code that the thread ran under with --base."


class Verdict(NamedTuple):
    name: str
    detail: str = ""
    cause: str = ""  # holds nothing of the one thread, so that threads can be grouped by it
    step: int | None = None  # from which a fork would show it
    content: Packed | None = None  # the diff of a changed request

    @classmethod
    def because(cls, name: str, detail: str) -> "Verdict":
        """Returns a verdict whose cause is the first sentence of its detail."""
        return cls(name, detail, detail.partition(". ")[0].rstrip("."))


def _at(name: str, number: int, text: str, cause: str = "") -> Verdict:
    return Verdict(name, f"Step {number}: {text}", cause or text.rstrip("."), number - 1)


def _of(name: str, finding: Finding) -> Verdict:
    if finding["step"] is None:
        return Verdict(name, finding["text"], finding["cause"])
    return _at(name, finding["step"], finding["text"], finding["cause"])._replace(content=finding.get("content"))


def _first(findings: Sequence[Finding], *kinds: str) -> Finding | None:
    return next((finding for finding in findings if finding["kind"] in kinds), None)


def judge(
    comparison: Comparison, result: ForkResult, steps: Sequence[StepReport], *, from_base: bool, to_the_head: bool
) -> Verdict:
    """Returns the verdict on a stretch.

    `steps` are those that the runner reported. With `from_base`, an older form of the code was run too.
    """
    findings = result["findings"]
    if found := _divergence(comparison, result, to_the_head):
        return _explained(found, findings, from_base)
    if ask := next(iter(result["asks"] if result["outcome"] == "needs_answer" else ()), None):
        return _unanswered(ask, findings, max(comparison.fork) + 1)
    if finding := _first(findings, *UNCHECKED):
        verdict = _of("unverified", finding)
        return (
            verdict if finding["kind"] == "unverified" else verdict._replace(detail=f"{verdict.detail} {_ASK_FOR_BASE}")
        )
    return _same(findings, steps, done=not comparison.source[max(comparison.source)].next)


def _divergence(comparison: Comparison, result: ForkResult, to_the_head: bool) -> Verdict | None:
    """Returns the earliest divergence. What the runner saw inside a step goes before what the step left behind."""
    found = []
    if inner := _first(result["findings"], "diverged"):
        found.append(_of("diverged", inner))
    if outer := comparison.divergence():
        found.append(_at("diverged", outer["step"], outer["text"], f"`{outer['node']}` gives another result"))
    return (
        min(found, key=lambda verdict: verdict.step or 0) if found else _other_ending(comparison, result, to_the_head)
    )


def _other_ending(comparison: Comparison, result: ForkResult, to_the_head: bool) -> Verdict | None:
    last, end = max(comparison.fork), max(comparison.source)
    ours, theirs = comparison.fork[last], comparison.source[end]
    if result["outcome"] == "needs_answer" and last <= end:
        return None
    if last < end:
        why = f"raised {result['error']}" if result["outcome"] == "failed" else "asks something new"
        what = f"`{', '.join(ours.next)}` {why}" if ours.next else "the run ends, where the source went on"
        return _at("diverged", last + 1, f"{what}.", what.partition(":")[0])
    if not to_the_head:
        return None
    nodes = f"`{', '.join(theirs.next)}`"
    if theirs.status == "interrupted":
        asked = [sorted((q.value for q in step.open_questions), key=repr) for step in (ours, theirs)]
        if last > end or not same(*map(comparison.plain, asked)):
            return _at("diverged", end + 1, f"{nodes} no longer asks the question that the thread waits on.")
    return _at("diverged", end + 1, f"{nodes} no longer fails.") if theirs.status == "failed" and last > end else None


def _explained(verdict: Verdict, findings: Sequence[Finding], from_base: bool) -> Verdict:
    """Adds what else is known of the step that diverged."""
    here = [finding for finding in findings if finding["step"] == (verdict.step or 0) + 1]
    if reason := _first(here, "request", "changed"):
        return verdict._replace(
            detail=f"{verdict.detail} {reason['text']}", cause=reason["cause"], content=reason.get("content")
        )
    if (finding := _first(here, "unreproduced", "wrong_base")) is None:
        return verdict
    advice = f"{_ASK_FOR_BASE} If the code is right, the run may need its --context or --env."
    if from_base and finding["kind"] == "unreproduced":  # today's code does just what the base does
        return _of("unverified", finding)._replace(detail=f"{verdict.detail} {finding['text']} {advice}")
    return verdict._replace(detail=f"{verdict.detail} {finding['text']} {advice}")


def _unanswered(ask: Ask, findings: Sequence[Finding], number: int) -> Verdict:
    why = f" {ask['why']}" if "why" in ask else ""
    if ask["kind"] == "node":
        return _at(
            "unverified", number, f"`{ask['node']}` cannot run.{why}", f"`{ask['node']}` cannot run in the sandbox"
        )
    if finding := _first([finding for finding in findings if finding["step"] == number], "request"):
        verdict = _of("needs_answer", finding)
        return verdict._replace(detail=verdict.detail + why)
    cause = f"`{ask['node']}` makes a call to `{ask['name']}` that is not in the recording"
    return _at("needs_answer", number, f"{cause}.{why}", cause)


def _same(findings: Sequence[Finding], steps: Sequence[StepReport], *, done: bool) -> Verdict:
    notes = [] if done else ["It gets as far as the source did."]
    copied = {step["node"] for step in steps if step["how"] == "copied"}
    inferred = {step["node"] for step in steps if any(call["answer"] == "inferred" for call in step["calls"])} - copied
    for heading, nodes in (("Copied, not run", copied), ("Run on inferred replies", inferred)):
        notes += [f"{heading}: {', '.join(sorted(nodes))}."] if nodes else []
    if finding := _first(findings, "request"):
        return Verdict(
            "same",
            " ".join([*notes, finding["text"], "The live model's reply led to the same result."]),
            content=finding["content"],
        )
    return Verdict("same", " ".join(notes))
