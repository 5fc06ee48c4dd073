"""Compares a thread with today's code, and runs none of its methods or tasks."""

import sys
from collections.abc import Sequence
from typing import Any

from ..common import checks
from ..errors import Refusal
from ..protocol import received
from ..protocol.results import CheckResult, ExamineResult, GraphFit, JudgeResult, Validation
from .loading import Loaded, load
from .runs import Misfit
from .surveys import due_in
from .threads import Thread


def examine(job: received.Examine) -> ExamineResult:
    thread = Thread.of(job["rows"])
    loaded = load(job, thread)
    lineage = [id_ for id_ in job["lineage"] if id_ in thread.run["moments"]]
    return {
        "graph": loaded.reference,
        **_fit(loaded, thread)[0],
        "tools": [],
        "edges": [],
        "schema_errors": [],
        "violations": list(checks.violations(job["invariants"], lineage, lambda id_: thread.at(id_).values)),
    }


def judge(job: received.Judge) -> JudgeResult:
    thread = Thread.of(job["rows"])
    sys.path[:0] = job["paths"]
    return checks.judged(job, lambda id_: thread.at(id_).values)


def check(job: received.Check) -> CheckResult:
    thread = Thread.of(job["rows"])
    loaded = load(job, thread)
    # Opening a SQLite file counts as a change, and many a module does that as it loads.
    if acts := [action for action in loaded.before_kickoff if not action.startswith(("change", "read"))]:
        raise Refusal(
            f"Before it kicks off, {loaded.reference} tries to {acts[0]}. A resume would do that for"
            " real. Build the crew or the flow apart from running it, and name that with --graph."
        )
    (fit, due), values = _fit(loaded, thread), thread.progress.values
    return {
        "graph": loaded.reference,
        "tasks": due,
        "context": None,
        "guarded": {},
        **fit,
        **validation(values, values, job["invariants"]),
    }


def validation(before: Any, after: Any, invariants: Sequence[str]) -> Validation:
    """Checks each invariant before and after a change. A state that the flow's schema rejects is a `Misfit`."""
    return {"schema_enforced": True, "schema_errors": [], "invariants": checks.invariants_on(invariants, before, after)}


def _fit(loaded: Loaded, thread: Thread) -> tuple[GraphFit, list[str]]:
    try:
        due, misfit = due_in(loaded, thread), ""
    except Misfit as error:
        due, misfit = [], str(error)
    return {
        "nodes": loaded.nodes,
        "keys": list(thread.progress.values),
        "pauses": {"before": [], "after": []},
        "missing_inside": [],
        "missing_classes": [],
        "misfit": misfit,
    }, due
