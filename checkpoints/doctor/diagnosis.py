"""Runs every check on a thread."""

import logging
import re
from collections import Counter

from agentdebug.core.errors import Problem
from checkpoints.doctor import (
    answers,
    branches,
    code,
    contents,
    conversations,
    dropped,
    effects,
    errors,
    hazards,
    hints,
    loops,
    parallel_writes,
    recorded,
    repetition,
    replies,
    stalls,
    tool_results,
)
from checkpoints.doctor.case import Case
from checkpoints.doctor.findings import Finding

# Causes come before the symptoms that they explain.
_FAMILIES = (
    *(code, branches, answers, conversations, replies, tool_results, effects, stalls, errors, dropped),
    *(parallel_writes, loops, repetition, hazards, contents, hints),
)
TRIPS = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)  # of our code, on an unforeseen state
_PER_CHECK = 5
_PARTICULAR = [
    (re.compile(r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b0x[0-9a-f]+\b", re.IGNORECASE), "<id>"),
    (re.compile(r"[\w.+-]+@[\w-]+\.[\w.]+"), "<email>"),
    (re.compile(r"(?<![\w-])(?=[\w-]*[A-Za-z])[\w-]*\d[\w-]*"), "<id>"),
    (re.compile(r"\b\d+(?:[.,]\d+)*\b(?! minutes)"), "N"),
]

logger = logging.getLogger(__name__)


def diagnose(case: Case) -> list[Finding]:
    """Returns the findings of every check, with problems before notes, and at most five of each kind."""
    findings: list[Finding] = []
    counts: Counter[tuple[str, str]] = Counter()
    families = (recorded,) if recorded.applies(case) else _FAMILIES
    for check in (check for family in families for check in family.CHECKS):
        try:
            for finding in check(case):
                counts[finding.check, finding.severity] += 1
                if counts[finding.check, finding.severity] <= _PER_CHECK:
                    findings.append(finding)
        except Problem:
            raise
        except TRIPS:
            # State can have any shape. One check that trips must not hide the others, or the thread.
            logger.exception("The check %s could not read a thread", check.__name__)
            message = f"The check `{check.__name__}` could not make sense of this thread."
            findings.append(Finding("unreadable", "note", case.head.header.ref, message, "Please report it."))
    for finding in findings:
        if step := case.step_at(finding.at):
            finding.step, finding.time = step.header.step, step.time.timestamp() if step.time else None
    # "Stalled" says only that nothing is happening, so any other problem is a better place to start.
    return sorted(findings, key=lambda finding: (finding.severity != "problem", finding.check == "stalled"))


def generalised(finding: Finding) -> str:
    """Returns a finding's message without its ids and numbers, by which the inbox groups it.

    Names in backticks stay.
    """
    parts = (finding.group or finding.message).split("`")
    for pattern, stand_in in _PARTICULAR:
        parts[::2] = [pattern.sub(stand_in, part) for part in parts[::2]]
    return "`".join(parts)
