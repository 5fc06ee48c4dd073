"""Starts fork servers ahead of need, so that this worker can take over a dead worker's run at once."""

import os
from contextlib import suppress
from pathlib import Path

from agentdebug import config
from agentdebug.core.errors import Problem
from agentdebug.launcher import environments, forkservers
from agentdebug.launcher.projects import load_project


def warm_sandboxes() -> None:
    for source in config.sources().values():
        with suppress(Problem):  # a run will say what is wrong
            project = load_project(source)
            environment = environments.sandbox_environment(source, project, Path(os.devnull))
            forkservers.prepare(project.python, environment, shared=True)


def warm_production() -> None:
    for source in (source for source in config.sources().values() if source.allow_writes):
        with suppress(Problem):
            project = load_project(source)
            forkservers.prepare(project.python, environments.production_environment(source, project), shared=False)
