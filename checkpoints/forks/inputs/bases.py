"""Finds the base of a thread, which is the project's code as it was when the thread ran."""

import filecmp
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from agentdebug.config import SourceConfig
from agentdebug.core.errors import BadInput, Problem
from agentdebug.launcher import environments
from agentdebug.launcher.projects import Project, digest_of, own_files, project_in
from agentdebug.launcher.repositories import Repository
from agentdebug.runner.protocol.jobs import BaseCode
from checkpoints.history.values import Value

_COMMIT_KEY = re.compile(r"(?i)commit|sha\b|sha$|revision|git|(?:code|app|build|release).?(?:version|id)")
_COMMIT = re.compile(r"(?:.*-g)?([0-9a-f]{7,64})(?:-dirty)?")
_NO_CODE = (".pyc", ".log", ".sqlite", ".sqlite3", ".db", "-wal", "-shm", "-journal")


class Base(NamedTuple):
    """A base is today's files, except for the `changed` ones, whose older form is in a commit or a folder."""

    words: str  # which it is, and why
    changed: tuple[str, ...] = ()
    commit: str = ""
    folder: str = ""
    exact: bool = False  # the user named it, so a file's age tells nothing

    @property
    def is_today(self) -> bool:
        return self.words.startswith("today")


def commit_in(metadata: Mapping[str, Value]) -> str:
    """Returns the commit that a checkpoint's metadata names, or an empty string."""
    named = (value for key, value in metadata.items() if _COMMIT_KEY.search(key) and type(value) is str)
    return next((found[1] for value in named if (found := _COMMIT.fullmatch(value))), "")


def ref(typed: str) -> str:
    """Checks a base from a page or the API. A folder is refused, as it could hold code that is not the project's."""
    if os.path.isabs(text := typed.strip()):
        raise BadInput("Give the base as a git ref, such as a tag or a commit. Only a command can name a folder.")
    return text


class Bases:
    """Finds the base of each thread. It looks at the project's files once."""

    def __init__(self, source: SourceConfig, project: Project, given: str = "") -> None:
        """`given` is a git ref, or the absolute path of a folder."""
        self._source, self._project, self._given = source, project, given
        self._repository = Repository(project.root)
        self._diffs: dict[str, set[str]] = {}

    @cached_property
    def _private(self) -> tuple[str, ...]:
        files = [*environments.private_files(self._source), *environments.env_files(self._source, self._project)]
        return tuple(map(os.path.realpath, files))

    def _is_code(self, name: str) -> bool:
        path = os.path.realpath(self._project.root / name)
        hidden = any(path == private or path.startswith(private + os.sep) for private in self._private)
        return not (hidden or name.endswith(_NO_CODE) or environments.is_env_file(name))

    @cached_property
    def _changed_at(self) -> dict[str, float]:
        """Returns when each of the project's own files last changed."""
        times = {}
        for file in self._project.files():
            with suppress(OSError):  # a dangling link
                times[self._project.name_of(file)] = os.path.getmtime(file)
        return {name: moment for name, moment in times.items() if self._is_code(name)}

    @property
    def own_files(self) -> set[str]:
        """Returns the project's code and data, without its settings and databases, as paths from the root."""
        return set(self._changed_at)

    @cached_property
    def _settings_changed_at(self) -> float:
        return max(map(os.path.getmtime, environments.env_files(self._source, self._project)), default=0)

    @cached_property
    def _in_git(self) -> bool:
        return (self._project.root / ".git").exists() and bool(self._repository.tracked & self._changed_at.keys())

    def of(self, began: float, commit: str = "", unchanged: Mapping[str, str] | None = None) -> Base:
        """Returns the base of a thread that began at this time and names this commit.

        `unchanged` has digests of files as they were then.
        """
        if self._given:
            return self.named
        if commit and self._in_git and (known := self._repository.commit(commit)):
            changed = self._diff(known) - self._vouched(unchanged)
            return Base(f"commit {known[:12]}, which the thread's metadata names", tuple(sorted(changed)), known)
        missing = f" (git does not have {commit[:12]}, which the metadata names)" if commit else ""
        if not (known := (self._in_git and self._repository.last_before(began)) or ""):
            if not any(name.endswith(".py") and moment > began for name, moment in self._changed_at.items()):
                return Base(f"today's code, as none of it is newer than the thread{missing}")
            why = "git has no commit from before it" if self._in_git else "the project is not in git"
            return Base(f"none, as files are newer than the thread and {why}{missing}")
        changed = self._newer(self._diff(known) - self._vouched(unchanged), began)
        if not changed and self._diff(known):
            return Base(f"today's code, as none of it is newer than the thread{missing}", commit=known)
        return Base(f"commit {known[:12]}, the last before the thread began{missing}", tuple(sorted(changed)), known)

    def as_given(self, began: float, commit: str) -> str:
        """Returns a thread's base as a commit or a folder, for use with other code than today's. It may be empty."""
        base = self.of(began, commit)
        return base.folder or (str(self._project.folder) if base.is_today else base.commit)

    @cached_property
    def named(self) -> Base:
        """Returns the base that was given. Raises `BadInput` if it is neither a commit nor a folder of code."""
        if os.path.isabs(self._given):
            return self._in_folder(Path(self._given))
        if not self._in_git:
            raise BadInput(f"The base {self._given!r} is no folder, and the project is not in a git repository.")
        if (commit := self._repository.commit(self._given)) is None:
            raise BadInput(f"The base {self._given!r} is neither a folder nor a commit of the project's repository.")
        return Base(f"commit {commit[:12]}, as given", tuple(sorted(self._diff(commit))), commit, exact=True)

    def _in_folder(self, folder: Path) -> Base:
        old = {os.path.relpath(file, folder) for file in own_files(str(folder))}
        if not any(name.endswith(".py") for name in old):
            raise BadInput(f"The base {folder} holds no Python file. Name a copy of the project's folder.")
        today = self._project.folder
        names = old | {os.path.relpath(file, today) for file in own_files(str(today)) if file.endswith(".py")}
        different = filecmp.cmpfiles(folder, today, names, shallow=False)[1:]
        changed = (self._project.name_of(str(today / name)) for names in different for name in names)
        return Base(
            f"the folder {folder}, as given", tuple(sorted(filter(self._is_code, changed))), "", str(folder), True
        )

    def _changed_since(self, commit: str) -> set[str]:
        if commit not in self._diffs:
            self._diffs[commit] = set(filter(self._is_code, self._repository.changed_since(commit)))
        return self._diffs[commit]

    def _diff(self, commit: str) -> set[str]:
        """Returns the files changed since a commit. Outside the project's folders, the sandbox reads only Python."""
        inside = tuple(os.path.join(os.path.realpath(path), "") for path in self._project.paths)
        root = os.path.join(self._project.root, "")
        return {
            name for name in self._changed_since(commit) if name.endswith(".py") or (root + name).startswith(inside)
        }

    def _stat(self, name: str) -> os.stat_result:
        """Returns a file's status, or that of its nearest folder if it is gone: deleting a file changes its folder."""
        path = self._project.root / name
        return next(place for place in (path, *path.parents) if place.exists()).stat()

    def _newer(self, names: set[str], began: float) -> set[str]:
        """Returns the files that were touched after `began`. A move keeps a file's mtime, so there ctime counts."""
        moved = not all((self._project.root / name).exists() for name in names)
        return {name for name in names if getattr(self._stat(name), "st_ctime" if moved else "st_mtime") > began}

    def _vouched(self, digests: Mapping[str, str] | None) -> set[str]:
        return {name for name, digest in (digests or {}).items() if digest_of(str(self._project.root / name)) == digest}

    def unversioned(self, base: Base, unchanged: Mapping[str, str] | None = None) -> dict[str, float]:
        """Returns the time of each file whose older form the base cannot give. What git ignores is data, not code."""
        names = set() if base.exact else self._changed_at.keys() - self._vouched(unchanged)
        if names and self._in_git:
            names &= self._repository.untracked | (set() if base.commit else self._repository.tracked)
        hidden = self._changed_since(base.commit) - self._diff(base.commit) if base.commit else ()
        edited = () if base.exact else (unchanged or {}).keys() - self._vouched(unchanged) - set(base.changed)
        return {
            **{name: self._stat(name).st_mtime for name in hidden},
            **{name: self._changed_at[name] for name in names},
            **dict.fromkeys(edited, time.time()),
        }

    @contextmanager
    def opened(self, base: Base, unchanged: Mapping[str, str] | None = None) -> Iterator[BaseCode]:
        """Yields what the runner is told of the base. The base's files last as long as the context."""
        told: BaseCode = {
            "changed": base.changed,
            "unversioned": self.unversioned(base, unchanged),
            "settings_changed_at": 0 if base.folder else self._settings_changed_at,
        }
        if not base.changed:
            yield told
            return
        with tempfile.TemporaryDirectory(prefix="agentdebug-base-", ignore_cleanup_errors=True) as scratch:
            root = Path(scratch).resolve() / (self._project.root.name or "project")
            self._lay_out(base, root)
            folder = root / self._project.name_of(str(self._project.folder))
            try:
                old = project_in(folder, self._project.python, folder / self._project.manifest_name)
            except Problem:  # its langgraph.json is broken, and so the runner searches its source
                old = project_in(folder, self._project.python, None)
            # A path that leads out of the repository is the same for both.
            outside = [
                path for path in self._project.paths if not Path(path).resolve().is_relative_to(self._project.root)
            ]
            inside = [str(root / self._project.name_of(path)) for path in self._project.paths if path not in outside]
            yield {
                **told,
                "root": str(root),
                "folder": str(folder),
                "paths": list(dict.fromkeys([*old.paths, *inside, *outside])),
                "graphs": old.graphs,
            }

    def _lay_out(self, base: Base, target: Path) -> None:
        """Builds the base in `target`. It copies Python files, so each finds its neighbours, and links the rest."""
        root, changed = self._project.root, set(base.changed)
        code = {name for name in self._changed_at if name.endswith(".py")}
        own = {*changed, *code, os.path.join(self._project.name_of(str(self._project.folder)), "_")}
        folders = {parent for name in own for parent in Path(name).parents}
        for folder in sorted(folders):
            (target / folder).mkdir(exist_ok=True)
            for name in (folder / entry for entry in (os.listdir(root / folder) if (root / folder).is_dir() else ())):
                if name in folders or str(name) in changed or name.name in (".git", "__pycache__"):
                    continue
                if (root / name).is_symlink() and (real := (root / name).resolve()).is_relative_to(root):
                    (target / name).symlink_to(target / real.relative_to(root))
                elif name.suffix == ".py" and (root / name).is_file():
                    shutil.copyfile(root / name, target / name)
                else:
                    (target / name).symlink_to(root / name)
        if base.commit:
            return self._repository.export(base.commit, changed, target)
        for file in changed:
            with suppress(FileNotFoundError):  # today's project has it, and the base does not
                shutil.copyfile(
                    Path(base.folder, os.path.relpath(root / file, self._project.folder.resolve())), target / file
                )
        return None
