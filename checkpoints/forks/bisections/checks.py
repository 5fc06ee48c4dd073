"""Runs the user's check on a stored state. It is always today's check, also for a fork of an old commit."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from agentdebug.config import SourceConfig
from agentdebug.core.errors import BadInput
from agentdebug.core.files import read_text
from agentdebug.launcher.client import CannotLoad, RunnerRefused, run_job
from agentdebug.launcher.projects import Project, load_project
from agentdebug.masking import mask_text
from agentdebug.runner.protocol.jobs import JudgeJob
from agentdebug.runs.leases import Claim
from checkpoints.forks.inputs.checkouts import project_at
from checkpoints.history.queries.summaries import shortened
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.threads import runner_input

_FORM = "Name the check as a function in a file of the project, such as ./checks.py:refund_is_right."


def named(project: Project, reference: str, *, beside: Path | None = None) -> tuple[str, str]:
    """Returns the check's reference within the project, and its file's text if that lies outside.

    Only a command may name a file outside, from the folder `beside`. A page or the API could otherwise run any code.
    """
    target, _, name = reference.strip().rpartition(":")
    if not (name.isidentifier() and target and len(target) < 1000 and "\0" not in target):
        raise BadInput(_FORM)
    spellings = [target] if target.endswith(".py") else [f"{target.replace('.', '/')}.py"]
    folders = [project.folder, *map(Path, project.paths), *filter(None, [beside])]
    files = [(folder / os.path.expanduser(each)).resolve() for folder in folders for each in spellings]
    if not (file := next((file for file in files if os.path.isfile(file)), None)):
        raise BadInput(f"There is no file {spellings[0][:200]}. {_FORM}")
    if file.is_relative_to(project.folder.resolve()):
        return f"./{file.relative_to(project.folder.resolve())}:{name}", ""
    if not beside:
        raise BadInput(_FORM)
    return f"{file.name}:{name}", read_text(file)


def objection(
    reader: Reader,
    step: Step,
    source: SourceConfig,
    graph: str,
    check: tuple[str, str],
    claim: Claim,
    commits: Sequence[str] = (),
) -> str | None:
    """Returns what the check has against the state at a step, masked. None means that it passes.

    It takes a graph to load a state. If today's does not load, that of one of the `commits` is used.
    """
    rows, today = reader.rows.stored(runner_input.with_ancestors(reader, step.header)), load_project(source)

    def under(project: Project, check_text: str) -> str | None:
        job: JudgeJob = {
            **runner_input.job_for(reader, step, rows, project, source.graph, graph),
            "mode": "judge",
            "check": check[0],
            "check_text": check_text,
            "checkpoints": [step.id],
        }
        (text,) = run_job(job, source, project, claim)["objections"]
        return text and shortened(mask_text(text), 500)

    try:
        return under(today, check[1])
    except CannotLoad:
        for commit in commits:
            with suppress(RunnerRefused), project_at(source, today, commit) as old:
                return under(old, check[1] or read_text(today.folder / check[0].rpartition(":")[0]))
        raise
