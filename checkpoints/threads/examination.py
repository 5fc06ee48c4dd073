"""Gathers what the doctor needs beside a thread's rows: its operations, and what today's code makes of it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from agentdebug.access import places
from agentdebug.access.places import Place
from agentdebug.core.errors import NotFound, Problem
from agentdebug.launcher.client import ExamineInSeries, run_series
from agentdebug.launcher.projects import load_project
from agentdebug.masking import mask
from agentdebug.runner.protocol.jobs import ExamineJob, Needs
from agentdebug.runner.protocol.results import ExamineResult, Refused
from agentdebug.runs.leases import Claim
from agentdebug.sdk.holds import Hold
from agentdebug.sdk.tables import Operation
from checkpoints.doctor.case import VALUE_BYTES, WRITE_BYTES, Case, Entry
from checkpoints.doctor.diagnosis import diagnose
from checkpoints.doctor.findings import Finding
from checkpoints.history import lineage
from checkpoints.history.due_tasks import UNNAMED
from checkpoints.history.reader import Reader, batched
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import Header, Rows
from checkpoints.history.subgraphs import Subgraphs, node_path
from checkpoints.history.values import classes_in
from checkpoints.sources.base.protocols import Catalogue, Source
from checkpoints.sources.sql.batches import BatchRows
from checkpoints.sources.sql.rows import SqlRows
from checkpoints.sources.stores import Store
from checkpoints.threads import runner_input, secrets
from ledger import operations
from ledger.recorded import Recorded

CodeReport = dict[str, Any]
"""An `ExamineResult` or a refusal, masked, as the index stores it and the doctor reads it."""

T = TypeVar("T")

_MAX_UNKNOWN = 5_000
READ_TOGETHER, _SHORT_STEPS = 25, 40


def ledger_of(source: Source, thread_id: str) -> tuple[list[Operation], list[Entry]]:
    """Returns the thread's operations, and the entries that tell the doctor of them and of its held calls."""
    if source.config is None or (recorded := operations.of_thread(source.config, thread_id)) is None:
        return [], []
    found = _by_thread([*recorded, *operations.open_holds(source.config, thread_id)])
    return recorded, [entry for entries in found.values() for entry in entries]


def _by_thread(found: Sequence[Operation | Hold]) -> dict[str, list[Entry]]:
    undone = {item.compensates for item in found if isinstance(item, Operation) and item.state == "confirmed"}
    by_thread: dict[str, list[Entry]] = {}
    for item in found:
        state = "held" if isinstance(item, Hold) else item.status
        if (state not in ("prepared", "failed") or _overrules_the_source(item)) and item.id not in undone:
            deadline = 0 if isinstance(item, Hold) else item.deadline
            entry = Entry(item.id, item.tool, state, item.checkpoint_id, item.node, deadline)
            by_thread.setdefault(item.thread_id or "", []).append(entry)
    return by_thread


def _overrules_the_source(item: Operation | Hold) -> bool:
    """Tells whether a person has settled what the source's own history leaves unknown."""
    return isinstance(item, Recorded) and item.settled and bool(item.settled_by)


def open_by_thread(store: Store) -> dict[str, list[Entry]]:
    """Returns the unknown operations and held calls of each thread."""
    unsettled = operations.search(store.config, "unsettled", "", 0, _MAX_UNKNOWN) or []
    return _by_thread([*unsettled, *operations.open_holds(store.config)])


def with_confirmed(
    store: Store, thread_ids: Sequence[str], still_open: dict[str, list[Entry]]
) -> dict[str, list[Entry]]:
    """Adds each thread's confirmed operations to those that are still open."""
    try:
        found = operations.of_threads(store.config, thread_ids)
        confirmed = _by_thread([op for op in found if op.state == "confirmed" or _overrules_the_source(op)])
    except Problem:  # a ledger that is down leaves the threads readable
        confirmed = {}
    return {id_: [*still_open.get(id_, ()), *confirmed.get(id_, ())] for id_ in thread_ids}


def cases(catalogue: Catalogue, reader: Reader, thread_ids: Sequence[str]) -> Iterator[Case]:
    """Yields a case for each thread that exists.

    Short threads are read together, because on a server most of the cost is in the round trips.
    """
    for batch in batched(thread_ids, READ_TOGETHER):
        timelines: dict[str, list[Header]] = {}
        for header in catalogue.timelines(batch, _SHORT_STEPS + 1):
            timelines.setdefault(header.ref.thread_id, []).append(header)
        whole = {thread_id: headers for thread_id, headers in timelines.items() if len(headers) <= _SHORT_STEPS}
        nested = catalogue.with_subgraphs(batch)
        rows: Rows = catalogue
        if isinstance(catalogue, SqlRows):  # the other kinds remember what they have fetched
            rows = cast(Rows, BatchRows(catalogue, whole, set(batch) - nested))
        reader = Reader(rows, reader.decoder)  # a reader remembers what it rebuilt
        short: dict[str, list[Step]] = {}
        for step in reader.steps([header for headers in whole.values() for header in headers], WRITE_BYTES):
            short.setdefault(step.header.ref.thread_id, []).append(step)
        for head, state in reader.with_states([steps[0] for steps in short.values()], None, VALUE_BYTES):
            case = Case(reader, head.header.ref.thread_id, mask, whole=short[head.header.ref.thread_id])
            case.small_state = state
            if case.thread_id not in nested:
                case.subgraphs = Subgraphs(reader, case.thread_id, {})
            yield case
        yield from (Case(reader, thread_id, mask) for thread_id in timelines if thread_id not in short)


def examine(
    store: Store,
    thread_ids: Sequence[str],
    still_open: dict[str, list[Entry]] | None,
    look: Callable[[Case], T],
    report: CodeReport | None = None,
) -> dict[str, T]:
    """Returns what `look` makes of each of a few threads, with the thread's secrets known to the masking.

    `still_open` comes from `open_by_thread`. With None, the ledger is not asked.
    """
    recorded = {} if still_open is None else with_confirmed(store, thread_ids, still_open)
    found = {}
    with store.catalogue() as (catalogue, reader):
        for case in cases(catalogue, reader, thread_ids):
            case.operations, case.code = recorded.get(case.thread_id, ()), report
            with secrets.hiding(case.reader, store.identity, case.thread_id):
                found[case.thread_id] = look(case)
    return found


def diagnose_all(store: Store, thread_ids: Sequence[str]) -> tuple[list[Finding], str | None]:
    """Returns the findings of all these threads. If the source has a project, today's code is checked too.

    If that check was refused for every thread, the first reason comes with the findings.
    """
    findings: list[Finding] = []
    still_open, waiting = open_by_thread(store), iter(thread_ids)
    refusals: list[str | None] = []

    def keep(batch: Sequence[str], report: CodeReport | None) -> None:
        refusals.append((report or {}).get("refusal"))
        # The facts of a finding may hold on to a part of its thread.
        for found in examine(store, batch, still_open, diagnose, report).values():
            findings.extend(replace(finding, facts={}) for finding in found)

    if not store.capabilities.fork:  # it has a project, and is of a kind that the code can run on
        against_code(store, waiting, lambda thread_id, report: keep([thread_id], report))
    while batch := list(islice(waiting, READ_TOGETHER)):
        keep(batch, None)
    return findings, refusals[0] if refusals and all(refusals) else None


def against_code(
    store: Store, thread_ids: Iterator[str], keep: Callable[[str, CodeReport], None], claim: Claim | None = None
) -> None:
    """Gives `keep` a report for each thread. One contained process serves them all."""
    jobs = (job for thread_id in thread_ids for job in code_job(store, thread_id, partial(keep, thread_id)))
    run_series(jobs, store.config, load_project(store.config), claim)


def code_job(store: Store, thread_id: str, keep: Callable[[CodeReport], None]) -> Iterator[ExamineInSeries]:
    """Yields the runner's job that checks one thread, and its callback. A deleted thread yields nothing."""
    try:
        job, left_out = _job(store, thread_id)
    except NotFound as problem:
        keep({"refusal": str(problem)})
        return

    def keep_masked(report: ExamineResult | Refused) -> None:
        with places.hiding(Place(store.name, thread_id)):
            masked = mask({key: part for key, part in report.items() if key != "traceback"})
        masked |= {"steps_left_out": left_out} if left_out else {}
        keep({**masked, "encrypted": True} if job["encrypted"] else masked)

    yield job, keep_masked


def needs_of(reader: Reader, head: Step) -> Needs:
    """Returns the classes and subgraph nodes that the code must have for the thread to go on."""
    live = Subgraphs(reader, head.header.ref.thread_id).live(head)
    return {
        "classes": sorted(classes_in(reader.stored_states.at(head.header.ref).channels)),
        "due_inside": [
            [*node_path(step.header.ref.ns), node] for step in live for node in step.next if node != UNNAMED
        ],
    }


def _job(store: Store, thread_id: str) -> tuple[ExamineJob, int]:
    """Returns the job, and how many of the earliest steps are too much to send along for the invariants."""
    with store.read() as reader:
        head = reader.head(thread_id)
        links = reader.rows.links(thread_id, "") if store.config.invariants else {}
        ids = lineage.ancestry(links, head.id)
        refs = runner_input.with_ancestors(reader, head.header, len(ids))
        job = runner_input.job_for(
            reader, head, reader.rows.stored(refs), load_project(store.config), store.config.graph
        )
        needs = needs_of(reader, head)
    kept = {ref.id for ref in refs}
    whole: ExamineJob = {
        **job,
        **needs,
        "mode": "examine",
        "head_id": head.id,
        "invariants": store.config.invariants,
        "lineage": [id_ for id_ in reversed(ids) if id_ in kept],
    }
    return whole, len(ids) - len(whole["lineage"])
