"""Keeps what the doctor made of a long thread, for as long as nothing that it rests on has changed."""

import hashlib
from typing import Any, NamedTuple, cast

import msgspec

from agentdebug import config
from agentdebug.masking import repeats
from checkpoints.doctor import recorded
from checkpoints.doctor.case import Case
from checkpoints.doctor.diagnosis import diagnose
from checkpoints.doctor.findings import Finding
from checkpoints.doctor.fixes import has_fix
from checkpoints.doctor.stalls import next_look
from checkpoints.history.queries.fingerprints import fingerprint, marks_of_writes
from checkpoints.history.storage.rows import Ref
from checkpoints.sources.base.protocols import Catalogue, Source
from checkpoints.sources.stores import Store
from checkpoints.threads import moving, secrets
from checkpoints.threads.debugger import graph
from checkpoints.threads.remembered import Remembered
from checkpoints.threads.usage import prices, totals

_THREADS_KEPT = 1_000
_FIXABLE_NOTES = ("missing-tool-result", "repeated-prompt", "doubled-list", "unportable-value", "unrecorded-effect")


class Examined(NamedTuple):
    """All that a page shows of a thread's whole history. It is masked, and shared by requests, so never change it."""

    findings: list[Finding]  # without their facts, which are not masked
    fixable: list[bool]
    used: totals.Total
    drawing: dict[str, Any] | None


class _Kept(NamedTuple):
    examined: Examined
    watched: list[Ref]
    digest: str


_kept: Remembered[_Kept] = Remembered(_THREADS_KEPT)


def examined(source: Source, case: Case) -> Examined:
    """Returns what the doctor makes of the case, and examines it only if that is not known."""
    if not isinstance(source, Store) or not _may_be_kept(case):  # a fork's rows change in place
        return _examine(case)
    key = source.identity, case.thread_id
    hidden = secrets.of_thread(case.reader, *key, (case.extent, case.subgraphs))
    grounds = _grounds(case, hidden)
    if (known := _kept.get(key)) and known.digest == _digest(case, grounds, known.watched):
        return known.examined
    with repeats.hiding(lambda: hidden), moving.reading_only_the_new(case.reader.rows, source.identity, case):
        found = _examine(case)
    if not case.reader.decoder.met_encryption:
        watched = _watched(case)
        _kept.put(key, _Kept(found, watched, _digest(case, grounds, watched)))
    return found


def _examine(case: Case) -> Examined:
    found = diagnose(case)
    return Examined(
        [msgspec.structs.replace(finding, facts={}) for finding in found],
        [(each.severity == "problem" or each.check in _FIXABLE_NOTES) and has_fix(case, each) for each in found],
        sum((item.total for item in totals.spent_in(case)), totals.Total()),
        graph.drawing(case.steps, case.head, case.code),
    )


def _may_be_kept(case: Case) -> bool:
    """Tells whether keeping saves time. Another framework's findings can change at any moment, by waiting alone."""
    return moving.is_long(case) and not recorded.applies(case)


def _grounds(case: Case, hidden: frozenset[str]) -> str:
    """Returns all that the findings rest on, but for the rows of earlier steps that can change in place."""
    reader, state = case.reader, case.small_state
    rows = fingerprint(reader, case.thread_id, (case.extent, case.head, case.subgraphs))
    heads = cast(Catalogue, reader.rows).heads([case.thread_id])  # they count the writes of the earlier steps too
    rebuilt = [(key, caveat, state.channels[key]) for key, caveat in state.caveats.items()]  # by today's reducers
    rules = config.config().masking, sorted(hidden), prices.stamp()
    return repr((rows, heads, rebuilt, case.operations, case.code, next_look(case), rules))


def _watched(case: Case) -> list[Ref]:
    """Returns the steps whose rows can change while their number does not.

    A second run of a step replaces its errors, questions and answers. Where rows expire, the oldest go first.
    """
    steps = [step for track in case.tracks for step in track.steps.values()]
    signalled = [s for s in steps if any(task.error is not None or task.questions or task.answers for task in s.tasks)]
    oldest = sorted((s for s in steps if any(task.output for task in s.tasks)), key=lambda step: step.id)[:1]
    return [step.header.ref for step in (*signalled, *oldest)]


def _digest(case: Case, grounds: str, watched: list[Ref]) -> str:
    return hashlib.sha256(repr((grounds, marks_of_writes(case.reader, watched))).encode()).hexdigest()
