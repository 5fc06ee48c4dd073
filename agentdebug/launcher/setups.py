"""Builds the set-up that the launcher adds to every job."""

import socket
from contextlib import ExitStack
from pathlib import Path

from django.conf import settings

from agentdebug.config import SourceConfig
from agentdebug.core.environment import aes_key
from agentdebug.launcher import environments
from agentdebug.launcher.projects import Project
from agentdebug.runner.protocol.jobs import UNCONTAINED_MODES, Job
from agentdebug.runner.protocol.received import Containment, Setup
from agentdebug.runner.protocol.results import Retry
from agentdebug.sdk.admission import LEASE

_YIELDING_MODES = ("fork", "series")  # not the checks that a repair or a resume waits for


def setup_for(
    job: Job,
    retry: Retry,
    source: SourceConfig,
    project: Project,
    environment: dict[str, str],
    folder: Path,
    stack: ExitStack,
) -> Setup:
    """Returns the job's set-up. `environment` is its fork server's, and `stack` holds what its sandbox needs open."""
    production = job["mode"] in UNCONTAINED_MODES
    needs_key = job["mode"] == "series" or job["encrypted"]  # any job of a series may turn out to need it
    setup = Setup(
        configurable=source.expand((source.production if production else source.sandbox).configurable),
        folder=str(project.folder),
        root=str(project.root),
        paths=project.paths,
        aes_key=(aes_key() or b"").decode() if needs_key else "",
        serializer=source.production.serializer,
        store=source.production.store,
        max_steps=source.sandbox.max_steps,
        # With the embedded worker there is one person, who is waiting for this very job.
        yields=job["mode"] in _YIELDING_MODES and not settings.EMBEDDED_WORKER,
        environment={**environment, LEASE: job["lease"]} if job["mode"] == "resume" else environment,
    )
    if not production:
        setup["environment"] = environments.sandbox_environment(source, project, folder / "scratch")
        setup["containment"] = _containment(source, project, folder, stack)
    return {**setup, **retry}


def _containment(source: SourceConfig, project: Project, folder: Path, stack: ExitStack) -> Containment:
    (folder / "scratch").mkdir(exist_ok=True)
    canary = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    env_files = environments.env_file_texts(source, project, folder / "scratch")
    for place, cache in (caches := environments.caches()).items():
        if not (link := folder / "scratch" / place).is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(cache)
    return {
        "scratch": str(folder / "scratch"),
        "hidden": [*env_files, *environments.private_files(source)],
        "env_files": env_files,
        "caches": list(caches.values()),
        "canary_port": canary.getsockname()[1],
        "canary_file": str(folder / "canary"),
        "allow_weak": source.sandbox.allow_weak,
        "memory_mb": source.sandbox.memory_mb,
    }
