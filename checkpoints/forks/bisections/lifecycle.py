"""Starts and describes bisections."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.db.models.functions import Now

from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.reads import note_read
from agentdebug.access.roles import require
from agentdebug.core import encryption
from agentdebug.core.errors import BadInput, Conflict
from agentdebug.core.fields import key_of
from agentdebug.launcher.projects import load_project
from agentdebug.masking import mask, mask_text
from agentdebug.runs.models import Run
from agentdebug.runs.queue import enqueue
from checkpoints.doctor.case import Case
from checkpoints.forks.bisections import checks, plans
from checkpoints.forks.bisections.execution import probe_of
from checkpoints.forks.inputs import fakes, live
from checkpoints.forks.inputs.bases import Bases
from checkpoints.forks.lifecycle import expiry
from checkpoints.forks.models import Bisection, Method, Trial
from checkpoints.history.values import Value
from checkpoints.sources.stores import Store
from checkpoints.threads.registry import store_named

SAMPLES, MAX_SAMPLES = 3, 15
_FORKS_WORTH = 5  # the default budget of live calls, as a multiple of one fork's
_PATHS_NAMED = 3


@dataclass(frozen=True)
class Question:
    """What an operator asks of a bisection. Exactly one of `commits`, `like` and `steps` is set."""

    check: str
    commits: str = ""
    like: str = ""
    steps: bool = False
    at: str = ""  # the earliest step that a fork starts from
    fakes: Mapping[str, Value] = field(default_factory=dict)
    fake_set: str = ""
    live: bool = False
    any_wording: bool = False  # forks get the user's later turns, whatever the agent has said
    samples: int = SAMPLES
    max_calls: int | None = None
    base: str = ""  # a git ref, or the absolute path of a folder

    @property
    def method(self) -> Method:
        chosen = [method for method in Method if getattr(self, method.value)]
        if len(chosen) != 1:
            raise BadInput("Choose exactly one thing to search: commits, like or steps.")
        return chosen[0]


def create(
    source: str, thread_id: str, asked: Question, *, by: User, command_in: Path | None = None
) -> tuple[Bisection, Run]:
    """Stores a bisection, and queues its run. A command passes its folder, and then performs the runs itself."""
    require(by, "operator", "bisect a thread", Place(source, thread_id))
    store, method = store_named(source), asked.method
    if store.capabilities.fork:
        raise Conflict(store.capabilities.fork)
    if not 1 <= asked.samples <= MAX_SAMPLES:
        raise BadInput(f"Take 1 to {MAX_SAMPLES} samples of each step.")
    project = load_project(store.config)
    check_name, check_text = checks.named(project, asked.check, beside=command_in)
    if asked.base:
        Bases(store.config, project, asked.base).named  # noqa: B018  (raises if there is none)
    saved = fakes.named_set(source, asked.fake_set, by=by) if asked.fake_set else {}
    faked, budget = {**saved, **fakes.checked(asked.fakes)}, _budget(store, asked)
    with store.read() as reader:
        case, good = Case(reader, thread_id, mask), None
        reader.states.at(case.head.header.ref)  # shows whether the thread is encrypted
        starts = plans.starts_of(case, asked.at)
        if method == Method.LIKE:
            note_read(by, source, asked.like)
            plan = plans.of_values(case, good := Case(reader, asked.like, mask), starts)
        else:
            plan = plans.of_commits(project, asked.commits, starts) if asked.commits else plans.of_steps(starts)
        key = encryption.key_id() if reader.decoder.met_encryption else ""
    with transaction.atomic():
        bisection = Bisection.objects.create(
            source=source,
            thread_id=thread_id,
            state="running",
            created_by=by,
            expires_at=expiry(source),
            encrypted_with=key,
            method=method,
            check_name=check_name,
            check_text=check_text,
            commits=asked.commits.strip(),
            like=asked.like,
            head_id=case.head.id,
            like_head_id=good.head.id if good else "",
            fakes=faked,
            base=asked.base,
            samples=asked.samples,
            max_calls=budget,
            by_command=bool(command_in),
            plan={**plan, "any_wording": asked.any_wording},
        )
        bisection.audit(
            by, "created", method=method.value, check=check_name, like=asked.like or None, live=budget or None
        )
        lock, busy = key_of("bisection", str(bisection.pk)), "This bisection is running already."
        return bisection, enqueue("bisection", bisection.pk, lock, busy, source, wake_worker=not command_in)


def _budget(store: Store, asked: Question) -> int:
    """Returns how many live calls all of the forks may make together."""
    if not (asked.live or asked.steps):
        return 0
    each = live.checked(store.config, {})["max_calls"]
    if asked.max_calls is not None and asked.max_calls < 1:
        raise BadInput("The budget must be at least 1 live call.")
    return asked.max_calls or _FORKS_WORTH * int(each)


def describe(bisection: Bisection) -> dict[str, Any]:
    """Returns a bisection as the API and the command line show it. `BisectionReply` lists the keys."""
    trials, plan = bisection.trials(), bisection.plan or {}
    return {
        "id": bisection.pk,
        **{name: getattr(bisection, name) for name in ("source", "thread_id", "state", "method", "live_calls")},
        "message": mask_text(bisection.message),
        "check": bisection.check_name,
        "commits": bisection.commits or None,
        "like": bisection.like or None,
        "objection": plan.get("recorded", {}).get("objection"),
        "culprit": bisection.culprit,
        "cure": bisection.cure_id or None,
        "max_calls": bisection.max_calls,
        "forks": [trial.fork_id for trial in trials if trial.fork_id],
        "trials": [_trial(plan, trial) for trial in trials] if plan else [],
        "counts": _counts(plan, trials) if plan and bisection.method == Method.STEPS else [],
    }


def _trial(plan: plans.Plan, trial: Trial) -> dict[str, Any]:
    probe = probe_of(trial)
    start = plan["starts"][probe.start]
    if probe.commit:
        subject = next((commit["subject"] for commit in plan["commits"] if commit["id"] == probe.commit), "(OLD)")
        tried = f"commit {probe.commit[:12]} {mask_text(subject)}"
    elif "paths" in start:
        paths = [start["paths"][index] for index in probe.values]
        taken = ", ".join(paths) if len(paths) <= _PATHS_NAMED else f"{len(paths)} of {len(start['paths'])} values"
        tried = f"step {start['step']} with {taken or 'no change'}"
    else:
        tried = f"step {start['step']}"
    if probe.sample or not (probe.commit or "paths" in start):
        tried += f", sample {probe.sample + 1}"
    return {
        "fork_id": trial.fork_id,
        "tried": tried,
        "verdict": trial.verdict or None,
        "reason": mask_text(trial.reason),
    }


def _counts(plan: plans.Plan, trials: list[Trial]) -> list[dict[str, Any]]:
    found = Counter((probe_of(trial).start, trial.verdict) for trial in trials)
    return [
        {"step": plan["starts"][start]["step"], **{name: found[start, name] for name in ("good", "bad", "undecided")}}
        for start in sorted({start for start, _ in found})
    ]


def waiting_runs(bisection: Bisection) -> list[int]:
    """Returns the queued runs of a bisection and of its forks, for the command that performs them."""
    fork_ids = bisection.trial_set.filter(verdict="").values("fork")
    own = Q(kind="bisection", subject=str(bisection.pk)) & (Q(epoch=0) | Q(due_at__lte=Now()))
    runs = Run.objects.filter(own | Q(kind="fork", subject__in=fork_ids), state="queued")
    return list(runs.order_by("pk").values_list("pk", flat=True))
