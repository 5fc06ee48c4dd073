"""Describes each job as the runner receives it: one JSON object with the server's keys and the launcher's."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

from . import jobs
from .results import Level, Retry
from .rows import JsonObject

if TYPE_CHECKING:
    from typing import NotRequired


class Containment(TypedDict):
    """Holds the sandbox's rules for one process."""

    scratch: str  # the only folder that the process may write
    hidden: list[str]  # files that it may not read
    env_files: dict[str, str]  # the text that it finds in each `.env` file
    caches: list[str]  # folders of tokenizers and local models, which it may read
    canary_port: int  # a listener that it must fail to reach
    canary_file: str  # a file that it must fail to write
    allow_weak: bool
    memory_mb: int


class Setup(Retry):
    """Holds what the launcher adds to every job. The launcher also fills in a `context` that the job lacks."""

    configurable: JsonObject
    folder: str
    root: str
    paths: list[str]  # for sys.path
    aes_key: str
    serializer: str | None
    store: str | None
    max_steps: int
    yields: bool  # the process runs at a lower priority
    environment: dict[str, str]
    containment: NotRequired[Containment]  # a job without it runs outside the sandbox


class _Notes(TypedDict, total=False):
    """Holds what the runner notes in a job for its own use."""

    level: Level | None
    as_it_ran: bool  # the loaded code is the code that the thread ran under
    is_base: bool  # this process has loaded the base, and not today's code


class WithGraph(jobs.GraphJob, Setup, _Notes):
    """Stands for any received job that loads a graph."""


class WithThread(jobs.ThreadJob, Setup, _Notes):
    """Stands for any received job that loads a stored thread."""


class Fork(jobs.ForkJob, Setup, _Notes):
    """Holds a received `ForkJob` with its set-up."""


class Examine(jobs.ExamineJob, Setup, _Notes):
    """Holds a received `ExamineJob` with its set-up."""


class Judge(jobs.JudgeJob, Setup, _Notes):
    """Holds a received `JudgeJob` with its set-up."""


class Rebuild(jobs.RebuildJob, Setup, _Notes):
    """Holds a received `RebuildJob` with its set-up."""


class Stage(jobs.StageJob, Setup, _Notes):
    """Holds a received `StageJob` with its set-up."""


class Check(jobs.CheckJob, Setup, _Notes):
    """Holds a received `CheckJob` with its set-up."""


class Resume(jobs.ResumeJob, Setup, _Notes):
    """Holds a received `ResumeJob` with its set-up."""


class Reconcile(jobs.ReconcileJob, Setup, _Notes):
    """Holds a received `ReconcileJob` with its set-up."""


class Drill(jobs.DrillJob, Setup, _Notes):
    """Holds a received `DrillJob` with its set-up."""


class Series(jobs.SeriesJob, Setup, _Notes):
    """Holds a received `SeriesJob` with its set-up. Each job in the series gets the keys that it lacks from here."""


JobInSeries = Fork | Examine
SingleJob = Fork | Examine | Judge | Rebuild | Stage | Check | Resume | Reconcile | Drill
Job = SingleJob | Series
