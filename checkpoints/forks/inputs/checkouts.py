"""Lays the project out as it was at a commit, so that a fork can run under that code. The checkout is not touched."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from agentdebug.config import SourceConfig
from agentdebug.launcher.projects import Project, project_in
from agentdebug.launcher.repositories import Repository
from checkpoints.forks.inputs.bases import Bases

_LARGEST_COPY = 256 * 2**20


@contextmanager
def project_at(source: SourceConfig, project: Project, commit: str) -> Iterator[Project]:
    """Yields a copy of the project at a commit. Its interpreter, its settings and what git ignores are today's."""
    repository = Repository(project.root)
    with tempfile.TemporaryDirectory(prefix="agentdebug-commit-", ignore_cleanup_errors=True) as scratch:
        root = Path(scratch).resolve() / (project.root.name or "project")
        repository.clone(commit, root)
        for name in Bases(source, project).own_files - repository.tracked_here:
            file, copy = project.root / name, root / name
            # The sandbox would not follow a link out of the copy.
            if file.is_file() and file.stat().st_size <= _LARGEST_COPY and not os.path.lexists(copy):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, copy)
        folder = root / project.name_of(str(project.folder))
        folder.mkdir(parents=True, exist_ok=True)
        old = project_in(folder, project.python, folder / project.manifest_name)
        outside = [path for path in project.paths if not Path(path).resolve().is_relative_to(project.root)]
        yield replace(old, paths=[*old.paths, *outside], env=project.env or project.folder / ".env")
