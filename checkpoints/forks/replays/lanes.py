"""Runs one lane of a replay, which is the share of its threads that one worker takes."""

from collections.abc import Iterator
from functools import partial

from agentdebug.access import places
from agentdebug.access.places import Place
from agentdebug.core import encryption
from agentdebug.core.errors import NotFound
from agentdebug.launcher.client import SeriesEntry, run_series
from agentdebug.launcher.projects import load_project
from agentdebug.masking import mask, mask_text
from agentdebug.runner.protocol.jobs import SeriesJob
from agentdebug.runner.protocol.messages import ForkMessage, LiveReply
from agentdebug.runner.protocol.results import ForkResult, Refused
from agentdebug.runs.leases import Claim
from checkpoints.doctor.case import Case
from checkpoints.doctor.code import against_code
from checkpoints.forks import findings
from checkpoints.forks.comparison import Comparison
from checkpoints.forks.inputs import jobs, live
from checkpoints.forks.inputs.bases import Base, Bases, commit_in
from checkpoints.forks.inputs.stretches import stretches_of
from checkpoints.forks.models import Replay, Replayed
from checkpoints.forks.replays import verdicts
from checkpoints.forks.replays.verdicts import Verdict
from checkpoints.history.storage.ids import time_of
from checkpoints.history.storage.rows import Ref
from checkpoints.sources.stores import Store
from checkpoints.threads import examination, secrets


class Lane:
    """Replays threads one by one. Those that ran under the same code share a process, which imports it once."""

    def __init__(self, replay: Replay, store: Store, claim: Claim) -> None:
        self._replay, self._store, self._claim = replay, store, claim
        self._project = load_project(store.config)
        self._bases = Bases(store.config, self._project, replay.base)
        self._trial, self._live_calls = jobs.Trial(), 0
        self._began: dict[int, float] = {}

    def run(self, due: list[Replayed]) -> None:
        groups: dict[Base, list[Replayed]] = {}
        for item in due:
            try:
                base = self._base_of(item)
            except NotFound:
                item.delete()
                continue
            item.base = base.words
            # Without a changed file, it makes no difference which commit it was.
            alike = base._replace(words="", commit=base.commit if base.changed else base.commit and "HEAD")
            groups.setdefault(alike, []).append(item)
        for base, items in groups.items():
            with self._bases.opened(base) as told:
                entries = (entry for item in items for entry in self._jobs_for(item, base))
                series: SeriesJob = {"mode": "series", "base": told, "imported_at": self._began[items[0].pk]}
                run_series(entries, self._store.config, self._project, self._claim, self._on_message, series)

    def _base_of(self, item: Replayed) -> Base:
        with self._store.read() as reader:
            head = reader.head(item.thread_id).header
            oldest = min(reader.rows.links(item.thread_id, ""), default=head.ref.id)
            first = next(iter(reader.rows.headers([Ref(item.thread_id, "", oldest)])), head)
        moment = first.time or time_of(first.ref.id)
        began = self._began[item.pk] = moment.timestamp() if moment else 0
        return self._bases.of(began, commit_in(first.metadata) or commit_in(head.metadata))

    def _on_message(self, message: ForkMessage) -> LiveReply | None:
        if message["type"] == "live":
            return live.send(self._store.config, message, {} if self._replay.live else None, self._spend)
        self._trial.keep(message)
        return None

    def _spend(self, budget: int) -> bool:
        self._live_calls += 1
        return self._live_calls <= budget

    def _jobs_for(self, item: Replayed, base: Base) -> Iterator[SeriesEntry]:
        found: list[Verdict] = []
        self._live_calls = 0
        try:
            with self._store.read() as reader:
                head, stretches = reader.head(item.thread_id), stretches_of(reader, item.thread_id)
            for stretch in stretches.each:
                with self._store.read() as reader:
                    start, copied = jobs.copy_of(reader, stretch[0], item.thread_id, path=stretch)
                self._trial, to_the_head = jobs.Trial(), stretch is stretches.each[-1]
                job = jobs.runnable(copied, start, self._store.config, jobs.Trial.ID)
                job |= {"follow": True, "replay": True, "checking": True, "own_thread_id": True}
                job |= {
                    "began": self._began[item.pk],
                    "gap": stretches.gap,
                    "live": "fallback" if self._replay.live else "",
                }
                job["last_step"] = (stretch[-1].step or 0) + to_the_head
                del job["base"], job["imported_at"]  # the process has its own
                yield job, partial(self._judge, item, copied, base, to_the_head, found)
                if found[-1].name not in ("same", "unverified"):
                    break
            if head.status != "done" and found[-1].name != "cannot_load":
                check = partial(self._check_resume, item, found)
                for examine, keep in examination.code_job(self._store, item.thread_id, check):
                    examine["graphs"]["chosen"] = item.graph or examine["graphs"]["chosen"]
                    yield examine, keep
        except NotFound:
            item.delete()
            return
        verdict = min(reversed(found), key=lambda verdict: verdicts.VERDICTS.index(verdict.name))
        gap = stretches.gap if verdict.name == "same" else ""
        self._decide(item, verdict._replace(detail=f"{gap} {verdict.detail}".strip()))

    def _judge(
        self,
        item: Replayed,
        copied: jobs.Copied,
        base: Base,
        to_the_head: bool,
        found: list[Verdict],
        result: ForkResult | Refused,
    ) -> None:
        item.graph = "" if "refusal" in result else result["graph"]
        item.encrypted_with = encryption.key_id() if copied["encrypted"] else ""
        if "refusal" in result:
            name = "cannot_load" if result.get("cannot_load") else "unverified"
            item.checkpoint_id = copied["sequel"][0][1]
            return found.append(Verdict.because(name, result["refusal"]))
        with self._store.read() as reader, secrets.hiding(reader, self._store.identity, item.thread_id):
            noticed = list(map(findings.kept, result["findings"]))
            ours = self._trial.reader(copied["layout"], self._store.config, item.graph)
            comparison = Comparison(ours, jobs.Trial.ID, reader, item.thread_id, copied)
            if not comparison.source:
                return found.append(Verdict.because("unverified", "Its history was pruned while it was replayed."))
            result = {**result, "findings": noticed}
            verdict = verdicts.judge(
                comparison, result, self._trial.steps, from_base=bool(base.changed), to_the_head=to_the_head
            )
        if verdict.name != "same" or not item.checkpoint_id:
            item.checkpoint_id = dict(copied["sequel"]).get(verdict.step, copied["sequel"][0][1])
        return found.append(verdict)

    def _check_resume(self, item: Replayed, found: list[Verdict], report: examination.CodeReport) -> None:
        item.encrypted_with = encryption.key_id() if report.get("encrypted") else item.encrypted_with
        with self._store.read() as reader, secrets.hiding(reader, self._store.identity, item.thread_id):
            case = Case(reader, item.thread_id, mask, code=report)
            for finding in (f for f in against_code(case) if f.severity == "problem" and f.check != "invariant"):
                item.checkpoint_id = case.head.id
                return found.append(Verdict.because("cannot_resume", finding.message))
        if "refusal" in report:
            found.append(Verdict.because("cannot_resume", report["refusal"]))
        return None

    def _decide(self, item: Replayed, verdict: Verdict) -> None:
        with places.hiding(Place(self._store.name, item.thread_id)):
            said = {"detail": mask_text(verdict.detail)[:2000], "cause": mask_text(verdict.cause)[:300]}
        with self._claim.transaction():
            # Not `save`, which would bring back the row of a thread that has been erased since.
            Replayed.objects.filter(pk=item.pk).update(
                verdict=verdict.name,
                **encryption.as_stored(item, {**said, "diff": verdict.content}),
                base=item.base,
                graph=item.graph,
                checkpoint_id=item.checkpoint_id,
            )
