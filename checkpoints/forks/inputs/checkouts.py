"""Lays the project out as it was at a commit, so that a fork can run under that code. The checkout is not touched."""

import os
import pkgutil
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from agentdebug.config import SourceConfig
from agentdebug.launcher.installed import import_folders
from agentdebug.launcher.projects import Project, own_files, project_in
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
        installed = _installed_from(repository, project)
        built = (project.name_of(file) for folder in installed for file in own_files(str(project.root / folder)))
        names = Bases(source, project).own_files | {name for name in built if name.endswith((".py", ".so"))}
        for name in names - repository.tracked_here:
            file, copy = project.root / name, root / name
            # The sandbox would not follow a link out of the copy.
            if file.is_file() and file.stat().st_size <= _LARGEST_COPY and not os.path.lexists(copy):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, copy)
        folder = root / project.name_of(str(project.folder))
        folder.mkdir(parents=True, exist_ok=True)
        old = project_in(folder, project.python, folder / project.manifest_name)
        outside = [path for path in project.paths if not Path(path).resolve().is_relative_to(project.root)]
        for place in installed:
            _hide_later_modules(project.root / place, root / place)
        paths = dict.fromkeys([*old.paths, *(str(root / name) for name in installed), *outside])
        yield replace(old, paths=list(paths), env=project.env or project.folder / ".env")


def _installed_from(repository: Repository, project: Project) -> list[Path]:
    """Returns the repository's folders that the interpreter imports from, as it does after `pip install -e`."""
    folders = (folder for folder in import_folders(project.python) if folder.is_relative_to(project.root))
    with_code = {parent for name in repository.tracked if name.endswith(".py") for parent in Path(name).parents}
    return [name for folder in folders if (name := folder.relative_to(project.root)) in with_code]


def _hide_later_modules(today: Path, copy: Path) -> None:
    """Keeps the interpreter from falling back on today's copy of a package that the commit has elsewhere, or lacks."""
    copy.mkdir(parents=True, exist_ok=True)
    for module in pkgutil.iter_modules([str(today)]):
        if not any(os.path.lexists(copy / f"{module.name}{suffix}") for suffix in ("", ".py")):
            why = f"{module.name} is installed from a place where this commit does not have it"
            (copy / f"{module.name}.py").write_text(f"raise ImportError({why!r})\n")
