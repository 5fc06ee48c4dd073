"""Checks a thread of a framework other than LangGraph, by its errors and by what its adapter remarks on."""

import time
from collections import Counter
from collections.abc import Iterator

from checkpoints.doctor.case import Case
from checkpoints.doctor.code import against_code
from checkpoints.doctor.effects import open_calls
from checkpoints.doctor.findings import Finding
from checkpoints.history.remarks import RowsWithRemarks

_PER_CHECK = 5


def applies(case: Case) -> bool:
    """Returns whether the thread is of another framework, and so gets these checks in place of all the others."""
    return isinstance(case.reader.rows, RowsWithRemarks)


def _rows(case: Case) -> RowsWithRemarks:
    assert isinstance(case.reader.rows, RowsWithRemarks)
    return case.reader.rows


def failures(case: Case) -> Iterator[Finding]:
    """Finds each distinct error at the head. Every task that it passed through repeats it, so the first is named."""
    failed = {task.error_text: task for task in reversed(case.head.tasks) if task.state == "failed"}
    for error, task in reversed(failed.items()):
        node = case.said(task.name)
        message = f"`{node}` failed: {case.said(error)}"
        yield Finding("failed", "problem", case.head.header.ref, message, _rows(case).after_failure, node)


def remarks(case: Case) -> Iterator[Finding]:
    """Turns the adapter's remarks into findings, and adds the ledger's open calls that they do not cover."""
    found = _rows(case).remarks(case.thread_id)
    counts: Counter[str] = Counter()
    settled = {entry.id for entry in case.operations if entry.state in ("confirmed", "failed")}
    for remark in found:
        if remark.check == "unknown-operation" and remark.operation_id in settled:
            continue
        counts[remark.check] += 1
        if counts[remark.check] <= _PER_CHECK:
            yield Finding(
                remark.check,
                "note" if remark.problem_from is None or time.time() < remark.problem_from else "problem",
                case.head.header.ref._replace(id=remark.at),
                case.mask(remark.message, ()),
                remark.advice,
                case.said(remark.node),
                [*filter(None, [remark.operation_id]), *map(case.said, remark.evidence)],
            )
    # The source may also have a ledger of ours.
    told = {remark.operation_id for remark in found}
    yield from (finding for finding in open_calls(case) if finding.evidence[0] not in told)


CHECKS = [against_code, remarks, failures]
