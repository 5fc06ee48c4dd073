"""Runs many production threads again under today's code: the check to make before a deploy."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from django.db import transaction
from django.db.models import Count

from agentdebug.access.masking import mask, mask_text
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import require
from agentdebug.errors import BadInput, Conflict, NotFound
from agentdebug.fields import key_of
from agentdebug.projects import load_project, revision_of
from agentdebug.runs.models import Run
from agentdebug.runs.process import Frame, run_series
from agentdebug.runs.queueing import Claim, Kind, enqueue, register
from checkpoints.doctor.case import Case
from checkpoints.doctor.code import against_code
from checkpoints.forks import jobs
from checkpoints.forks.comparing import Comparison
from checkpoints.forks.copying import MAX_STEPS
from checkpoints.forks.forking import expiry
from checkpoints.forks.models import WORKING, Replay, Replayed
from checkpoints.history import lineage
from checkpoints.history.reader import Reader
from checkpoints.history.rows import Header, Ref
from checkpoints.history.values import same
from checkpoints.sources.stores import Store
from checkpoints.threads import examining
from checkpoints.threads.index import listing
from checkpoints.threads.index.heads import index_of
from checkpoints.threads.registry import store_named

VERDICTS = ("cannot_resume", "diverged", "needs_answer", "same")
MAX_LISTED = 10_000
_THREADS_A_LANE = 25  # fewer are not worth importing the project again
_MAX_LANES = 8


def of_listed(source: str, status: str, limit: int, *, by: User) -> Replay:
    """The newest threads of the index."""
    require(by, "operator", "replay threads", Place(source))
    if not 0 < limit <= MAX_LISTED:
        raise BadInput(f"Replay 1 to {MAX_LISTED:,} threads at a time.")
    threads, _ = listing.page(index_of(store_named(source)), listing.Selection(status=status), limit=limit)
    return create(source, [thread.thread_id for thread in threads], by=by)[0]


def create(
    source: str, thread_ids: Sequence[str], *, by: User, lanes: int = _MAX_LANES, wake_worker: bool = True
) -> tuple[Replay, list[Run]]:
    require(by, "operator", "replay threads", Place(source))
    store = store_named(source)
    if store.capabilities.fork:
        raise Conflict(store.capabilities.fork)
    load_project(store.config)
    lanes = min(lanes, math.ceil(len(thread_ids) / _THREADS_A_LANE))
    with transaction.atomic():
        state = "running" if thread_ids else "finished"
        replay = Replay.objects.create(source=source, state=state, created_by=by, expires_at=expiry(source))
        Replayed.objects.bulk_create(
            Replayed(replay=replay, lane=n % lanes, thread_id=thread_id) for n, thread_id in enumerate(thread_ids)
        )
        replay.audit(by, "created", threads=len(thread_ids))
        subjects = [f"{replay.pk}/{lane}" for lane in range(lanes)]
        return replay, [
            enqueue("replay", s, key_of("replay", s), "It is running.", wake_worker=wake_worker) for s in subjects
        ]


def counts(replay: Replay) -> dict[str, int]:
    """By verdict. Those that are still to come are under the empty one."""
    return dict(replay.replayed_set.values_list("verdict").annotate(Count("pk")))


def describe(replay: Replay) -> dict[str, Any]:
    found = counts(replay)
    about = {"id": replay.pk, "source": replay.source, "state": replay.state, "message": replay.message}
    about["revision"] = replay.revision or None
    return {**about, "threads": sum(found.values()), "verdicts": {name: found.get(name, 0) for name in VERDICTS}}


def results(replay: Replay) -> list[dict[str, Any]]:
    done = replay.replayed_set.exclude(verdict="").order_by("pk")
    return [dict(row) for row in done.values("thread_id", "verdict", "detail", "checkpoint_id")]


class _Lane:
    def __init__(self, store: Store, claim: Claim) -> None:
        self._store, self._claim, self._trial = store, claim, jobs.Trial()

    def keep(self, frame: Frame) -> None:
        self._trial.keep(frame)

    def jobs_for(self, item: Replayed) -> Iterator[tuple[Frame, Callable[[Frame], None]]]:
        try:
            with self._store.read() as reader:
                unfinished = reader.head(item.thread_id).status != "done"
            if unfinished:
                yield from examining.code_job(self._store, item.thread_id, partial(self._check_resume, item))
            if not item.verdict:
                with self._store.read() as reader:
                    header = _first_replayable(reader, item.thread_id)
                    start, copied = jobs.copy_of(reader, header, item.thread_id)
                self._trial, item.checkpoint_id = jobs.Trial(), header.ref.id
                job = jobs.runnable(copied, start, self._store.config, jobs.Trial.ID, follow=True)
                yield job, partial(self._judge, item, copied)
        except NotFound:
            item.delete()

    def _check_resume(self, item: Replayed, report: Frame) -> None:
        with self._store.read() as reader:
            case = Case(reader, item.thread_id, mask, code=report)
            for finding in (f for f in against_code(case) if f.severity == "problem" and f.check != "invariant"):
                item.checkpoint_id = case.head.id
                return self._decide(item, "cannot_resume", finding.message)
        return self._decide(item, "cannot_resume", report["refusal"]) if "refusal" in report else None

    def _judge(self, item: Replayed, copied: Frame, result: Frame) -> None:
        if "refusal" in result:
            return self._decide(item, "diverged", result["refusal"])
        with self._store.read() as reader:
            comparison = Comparison(self._trial.reader(copied["layout"]), jobs.Trial.ID, reader, item.thread_id, copied)
            if not comparison.source:
                return self._decide(item, "needs_answer", "Its history was pruned while it was replayed.")
            verdict, detail, number = _verdict(comparison, result)
            item.checkpoint_id = comparison.source[number].id if number in comparison.source else item.checkpoint_id
        copies = sorted({step["node"] for step in self._trial.steps if step["how"] == "copied"})
        if verdict == "same" and copies:
            detail += f" Copied, not run: {', '.join(copies)}."
        return self._decide(item, verdict, detail.strip())

    def _decide(self, item: Replayed, verdict: str, detail: str) -> None:
        item.verdict, item.detail = verdict, mask_text(detail)[:1000]
        with self._claim.transaction():
            # Not `save`, which would bring back the row of a thread that has been erased since.
            Replayed.objects.filter(pk=item.pk).update(
                verdict=item.verdict, detail=item.detail, checkpoint_id=item.checkpoint_id
            )


def _first_replayable(reader: Reader, thread_id: str) -> Header:
    """A fork cannot repeat an edit, a replay or steps that were not saved, so it starts after the last of those."""
    head = reader.head(thread_id).header
    ids = lineage.ancestry(reader.rows.links(thread_id, ""), head.ref.id)[: MAX_STEPS - 10]
    found = head
    for parent in reader.rows.headers([Ref(thread_id, "", id_) for id_ in ids[1:]]):
        if found.source in ("update", "fork") or (found.step or 0) - (parent.step or 0) != 1:
            break
        found = parent
    return found


def _verdict(comparison: Comparison, result: Frame) -> tuple[str, str, int | None]:
    """With a sentence, and the step from which a fork would show it."""
    if found := comparison.divergence():
        return "diverged", f"Step {found['step']}: {found['text']}", found["step"] - 1
    last, end = max(comparison.fork), max(comparison.source)
    ours, theirs = comparison.fork[last], comparison.source[end]
    if last < end and result["outcome"] == "needs_answer":
        ask = result["asks"][0]
        return (
            "needs_answer",
            f"Step {last + 1}: `{ask['node']}` makes a call to `{ask['name']}` that is not in the recording.",
            last,
        )
    if last < end:
        why = f"raised {result['error']}" if result["outcome"] == "failed" else "asks something new"
        what = f"`{', '.join(ours.next)}` {why}" if ours.next else "the run ends, where the source went on"
        return "diverged", f"Step {last + 1}: {what}.", last
    if theirs.status == "interrupted":
        asked = [sorted((q.value for q in step.open_questions), key=repr) for step in (ours, theirs)]
        if result["outcome"] == "needs_answer" and last == end:
            return "needs_answer", f"Step {end + 1}: a call before its question is not in the recording.", end
        if last > end or not same(*map(comparison.plain, asked)):
            return (
                "diverged",
                f"Step {end + 1}: `{', '.join(theirs.next)}` no longer asks the question that the thread waits on.",
                end,
            )
    if theirs.status == "failed" and last > end:
        return "diverged", f"Step {end + 1}: `{', '.join(theirs.next)}` no longer fails.", end
    return "same", "" if theirs.status == "done" else "It gets as far as the source did.", None


def _run(subject: str, claim: Claim) -> None:
    replay_id, lane = subject.split("/")
    replay = Replay.find(replay_id)
    store = store_named(replay.source)
    work, project = _Lane(store, claim), load_project(store.config)
    Replay.objects.filter(pk=replay.pk).update(revision=revision_of(project))
    due = list(replay.replayed_set.filter(lane=int(lane), verdict="").order_by("pk"))
    series = (job for item in due for job in work.jobs_for(item))
    run_series(series, store.config, project, claim, work.keep)
    with claim.finishing():
        Replay.objects.select_for_update().get(pk=replay.pk)  # lanes that end together take turns
        if not replay.replayed_set.filter(verdict="").exists():
            replay.move(WORKING, "finished")


def _give_up(subject: str, reason: str) -> None:
    for replay in Replay.objects.filter(pk=int(subject.partition("/")[0])):
        replay.move(WORKING, "refused", message=reason)


register("replay", Kind("sandbox", _run, _give_up))
