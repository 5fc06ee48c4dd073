"""Works out what retention would delete, and what it must leave. Nothing here writes."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.db.models import Q
from django.utils import timezone

from agentdebug.core.environment import aes_key
from agentdebug.core.fields import key_of
from checkpoints.doctor import branches, dropped, errors
from checkpoints.doctor.case import Case
from checkpoints.history import lineage
from checkpoints.history.deltas import delta_channels
from checkpoints.history.reader import Reader
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Header, Ref
from checkpoints.history.subgraphs import enclosing, task_ids
from checkpoints.production.common import source_writes
from checkpoints.production.models import (
    Hold,
    HoldState,
    Quarantine,
    QuarantineState,
    Repair,
    RepairState,
    Resume,
    ResumeState,
    lock_of,
)
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.production.resumes import lifecycle as resumes
from checkpoints.production.retention import aliases, erasure, source_rows
from checkpoints.sources.stores import Store
from checkpoints.threads import examination
from checkpoints.threads.index.heads import Summary, summarise
from ledger import fences
from ledger.models import Compensation, Settlement
from ledger.owners import unsettled_threads

REASONS = {
    "recent": "was active too recently",
    "unfinished": "has not finished",
    "cut_short": "only looks finished: the doctor finds work that never ran",
    "quarantined": "is quarantined",
    "unsettled": "has an unsettled operation, a held call or an open compensation",
    "open_repair": "has an open repair or resume",
    "hold": "is on hold",
    "delta": "needs its ancestors for a DeltaChannel",
    "short": "has no more checkpoints than are to be kept",
    "moved": "has moved since the plan was made",
}
_CUT_SHORT = (dropped.dead_joins, dropped.edits, errors.routers, branches.clock_skew)
_LEDGER_WORK = ("proposed", "queued", "approved", "running")
ANY_AGE = math.inf


class Chosen(NamedTuple):
    """A thread to delete, with the fields of `Doomed`."""

    thread_id: str
    stamp: str
    updated_at: float
    checkpoints: int
    size: int


@dataclass
class Plan:
    doomed: list[Chosen] = field(default_factory=list)
    kept: Counter[str] = field(default_factory=Counter)


@dataclass
class Totals:
    """Adds up the plans of a source's parts."""

    threads: int = 0
    checkpoints: int = 0
    bytes: int = 0
    kept: Counter[str] = field(default_factory=Counter)

    def add(self, parts: Iterable[Plan]) -> Iterator[Chosen]:
        """Yields the threads to delete, and counts each part as it passes."""
        for part in parts:
            self.threads += len(part.doomed)
            self.checkpoints += sum(thread.checkpoints for thread in part.doomed)
            self.bytes += sum(thread.size for thread in part.doomed)
            self.kept.update(part.kept)
            yield from part.doomed

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "kept": dict(self.kept.most_common())}


def protected(store: Store) -> dict[str, str]:
    """Returns the threads that must stay, each with the reason. It raises if a ledger is down, which stops all."""
    ours = {"store": source_writes.store_key(store)}
    configs = [alias.config for alias in aliases.of(store)]
    marks = Quarantine.objects.exclude(state=QuarantineState.RELEASED).values_list("key", "thread_id")
    open_states = (RepairState.PROPOSED, *repairs.WORKING, ResumeState.PROPOSED, *resumes.WORKING)
    found: dict[str, Iterable[str]] = {
        "open_repair": [
            thread_id
            for model in (Repair, Resume)
            for thread_id in model.objects.filter(**ours, state__in=open_states)
            .exclude(_lapsed())
            .values_list("thread_id", flat=True)
        ],
        "unsettled": [
            *(thread_id for source in configs for thread_id in unsettled_threads(source)),
            *(
                thread_id
                for model in (Settlement, Compensation)
                for thread_id in model.objects.filter(source__in=aliases.names(store), state__in=_LEDGER_WORK)
                .exclude(_lapsed())
                .values_list("thread_id", flat=True)
            ),
        ],
        "quarantined": [
            *(thread_id for key, thread_id in marks if key == lock_of(ours["store"], thread_id)),
            *(thread_id for source in configs for thread_id in fences.quarantined(source) or ()),
        ],
        "hold": Hold.objects.filter(**ours, state=HoldState.ACTIVE).values_list("thread_id", flat=True),
    }
    return {thread_id: reason for reason, thread_ids in found.items() for thread_id in thread_ids}


def _lapsed() -> Q:
    return Q(state="proposed", expires_at__lt=timezone.now())


def stamp_of(summary: Summary) -> str:
    return key_of(summary.head_id, str(summary.all_checkpoints), str(summary.all_writes))


def plan(store: Store, thread_ids: Sequence[str], before: float, keep_last: int = 0) -> Plan:
    """Plans to delete those of a few threads that finished before a time, or all but their last checkpoints."""
    made, spared, source = Plan(), protected(store), source_rows.of(store, thread_ids)
    with source.opened() as rows:
        reader, due = Reader(rows, Decoder(aes_key())), {}
        for summary in summarise(rows, reader, thread_ids):
            # A thread whose time cannot be told is not known to be old.
            recent = not 0 < summary.updated_at < before and before != ANY_AGE
            reason = "unfinished" if summary.status != "done" else "recent" if recent else spared.get(summary.thread_id)
            if reason:
                made.kept[reason] += 1
            else:
                due[summary.thread_id] = summary
        for case in examination.cases(rows, reader, list(due)):
            summary = due[case.thread_id]
            only, reason = surplus(reader, case.thread_id, keep_last) if keep_last else (None, "")
            if reason := "cut_short" if _is_cut_short(case) else reason:
                made.kept[reason] += 1
                continue
            count, size = len(only or ()) or summary.all_checkpoints, source.size_of(case.thread_id, only)
            made.doomed.append(Chosen(case.thread_id, stamp_of(summary), summary.updated_at, count, size))
    return made


def plan_erasure(store: Store, thread_id: str) -> Plan:
    """Plans the erasure of one thread. If the application has deleted it, our own copies are still to be erased."""
    made = plan(store, [thread_id], ANY_AGE)
    if made.doomed or made.kept or not erasure.holds_anything(store, thread_id):
        return made
    if reason := protected(store).get(thread_id):
        return Plan(kept=Counter([reason]))
    return Plan([Chosen(thread_id, stamp="", updated_at=0, checkpoints=0, size=0)])


def _is_cut_short(case: Case) -> bool:
    found = (finding for check in _CUT_SHORT for finding in check(case))
    return any(finding.severity == "problem" and finding.check != "edit-lost-result" for finding in found)


def surplus(reader: Reader, thread_id: str, keep_last: int) -> tuple[list[Ref], str]:
    """Returns the checkpoints that the last ones do not need and, if there are none, the reason."""
    headers = {
        header.ref.id: header
        for header in reader.rows.window(thread_id, "", None, reader.extent(thread_id).checkpoints)
    }
    line = lineage.ancestry({id_: header.parent_id for id_, header in headers.items()}, max(headers))
    depth = min(keep_last, len(line))
    needed = {channel for header in headers.values() for channel in delta_channels(header)}
    while depth < len(line) and (needed := _unresolved(reader, headers[line[depth - 1]], needed)):
        depth += 1
    kept = set(line[:depth])
    refs = [header.ref for id_, header in headers.items() if id_ not in kept]
    for ns in filter(task_ids, reader.rows.subgraphs(thread_id)):  # one with a checkpointer of its own spans runs
        callers = [ref for header in reader.rows.window(thread_id, ns, None, 1) for ref in enclosing(header)]
        if callers and not callers[0].ns and callers[0].id not in kept:
            refs += [Ref(thread_id, ns, id_) for id_ in reader.rows.links(thread_id, ns)]
    return refs, "" if refs else "delta" if depth > keep_last else "short"


def _unresolved(reader: Reader, header: Header, channels: set[str]) -> set[str]:
    """Returns the delta channels whose value at this checkpoint is rebuilt from its ancestors."""
    if not (unclear := channels - set(delta_channels(header))):
        return channels
    (body,) = reader.rows.bodies([header.ref])
    reader.rows.fill([(body, channel) for channel in unclear], 0)
    whole = {channel for channel in unclear if channel in body.cells or channel not in body.versions}
    return channels if body.unreadable else channels - whole
