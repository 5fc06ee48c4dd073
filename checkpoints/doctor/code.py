"""Checks a thread against today's code, from what a runner in the sandbox reported."""

from collections.abc import Iterator
from typing import Any

from checkpoints.doctor.case import Case
from checkpoints.doctor.findings import Finding, Severity
from checkpoints.history.due_tasks import UNNAMED


def against_code(case: Case) -> Iterator[Finding]:
    """Finds nodes, keys and classes that the code lacks, values that fail its schema, and broken invariants."""
    report, at = case.code, case.head.header.ref
    if report is None:
        return
    if "refusal" in report:
        yield Finding("code-unchecked", "note", at, report["refusal"], "The checks that need the code were not made.")
        return
    # A finished thread meets today's code only if it gets another turn.
    severity: Severity = "note" if case.status == "done" else "problem"
    if misfit := report.get("misfit"):
        advice = "Go back to the code that it ran under, or make the change so that older threads keep their path."
        yield Finding("code-misfit", severity, at, f"Today's code does not fit: {case.said(misfit)}", advice)
    if "misfit" not in report:
        yield from _lacking(case, report, severity)
    for error in report["schema_errors"]:
        message = f"`{error['path']}` fails today's state schema: {case.said(error['message'])}."
        yield Finding("schema", severity, at, message, "Repair the value, or widen the schema.")
    if left_out := report.get("steps_left_out"):
        message = f"The invariants were not checked on the first {left_out:,} steps, as the thread is too large."
        yield Finding("code-unchecked", "note", at, message, "A rule may have been broken earlier than is said here.")
    for violation in report["violations"]:
        message = f"The invariant `{violation['name']}` {'is' if violation['lasting'] else 'was'} broken"
        yield Finding(
            "invariant",
            "problem" if violation["lasting"] else "note",
            at._replace(id=violation["checkpoint_id"]),
            f"{message}: {case.said(violation['message']).rstrip('.')}.",
            "Look at what this step changed.",
        )


def _lacking(case: Case, report: dict[str, Any], severity: Severity) -> Iterator[Finding]:
    """Finds the nodes, keys and classes that today's graph lacks."""
    at = case.head.header.ref
    missing = [node for node in dict.fromkeys(case.head.next) if node not in (*report["nodes"], UNNAMED)]
    for node in [*missing, *map(" > ".join, report["missing_inside"])]:
        yield Finding(
            "missing-node",
            "problem",
            at,
            f"The thread is at `{node}`, but today's graph has no such node. A resume would do nothing, silently.",
            "Repair the thread as the node before it, so that it routes to the new name.",
            node,
            [f"today's nodes: {', '.join(name for name in report['nodes'] if name != '__start__')}"],
        )
    for key in case.state.channels:
        if key not in report["keys"]:
            message = f"The state has `{key}`, but today's graph has no such key. Its value would be dropped."
            yield Finding("missing-key", severity, at, message, "If it was renamed, repair the value into the new key.")
    for module, name in report["missing_classes"]:
        message = (
            f"The state holds a `{module}.{name}`, a class that today's code lacks. It would load as a plain value."
        )
        advice = "Restore the class under its old name, or repair the value to the new class."
        yield Finding(
            "missing-class", severity, case.where_written(name), message, advice, facts={"class": (module, name)}
        )


CHECKS = [against_code]
