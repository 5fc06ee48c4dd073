"""Reads an agent's project: its folder, interpreter and environment, and the graphs in its langgraph.json."""

import ast
import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from agentdebug.config import SourceConfig
from agentdebug.core.errors import BadInput
from agentdebug.core.files import read_text
from agentdebug.runner.protocol.jobs import Graphs

_NOT_SEARCHED = {"node_modules", "site-packages", "__pycache__", ".git", ".venv", "venv"}
_NODE_SUFFIXES = (".ts", ".mts", ".cts", ".js", ".mjs", ".cjs")


@dataclass(frozen=True)
class Project:
    folder: Path
    python: Path
    graphs: dict[str, str]
    paths: list[str]  # for sys.path
    env: Path | dict[str, str] | None
    manifest_name: str = "langgraph.json"

    def graphs_for(self, *named: str | None, hint: str = "") -> Graphs:
        """Returns what the runner chooses a graph from. The first of `named` that is a graph wins, or else the `hint`.

        The hint is text from a thread, so it may name a declared graph, and is never taken for an expression.
        """
        chosen = (name for name in named if name and (name in self.graphs or ":" in name))
        return {"declared": self.graphs, "chosen": next(chosen, hint if hint in self.graphs else "")}

    @cached_property
    def root(self) -> Path:
        """Returns the top of the project's git repository, or else the project's own folder."""
        folder = self.folder.resolve()
        return next((above for above in (folder, *folder.parents) if (above / ".git").exists()), folder)

    def name_of(self, file: str) -> str:
        """Returns a file's path as the runner names it: from the root, or from the outside dependency that holds it."""
        path = os.path.realpath(file)
        roots = (str(self.root), *map(os.path.realpath, self.paths))
        return os.path.relpath(
            path, next((root for root in roots if f"{path}/".startswith(os.path.join(root, ""))), roots[0])
        )

    def files(self) -> Iterator[str]:
        """Yields the project's own files, without those of its installed dependencies."""
        for root in self.paths:
            yield from own_files(root)

    def changed_at(self) -> float:
        """Returns the time at which one of the project's Python files last changed."""
        code = (file for file in self.files() if file.endswith(".py") and os.path.isfile(file))
        return max(map(os.path.getmtime, code), default=0)


def own_files(root: str) -> Iterator[str]:
    for folder, folders, files in os.walk(root):
        is_environment = "pyvenv.cfg" in files or "conda-meta" in folders
        folders[:] = [] if is_environment else [name for name in folders if name not in _NOT_SEARCHED]
        yield from (os.path.join(folder, name) for name in files)


def load_project(source: SourceConfig) -> Project:
    if source.project is None:
        raise BadInput(f"Source {source.name!r} has no project. Give the folder of the agent's code with --project.")
    place = source.path(source.project)
    if not place.exists():
        raise BadInput(f"There is no folder {place}. Give the folder of the agent's code with --project.")
    folder, manifest = (place.parent, place) if place.is_file() else (place, place / "langgraph.json")
    project = project_in(folder, _interpreter(source, folder), manifest)
    if source.graph and source.graph not in project.graphs:
        _check_reference(source.graph, project)
    return project


def project_in(folder: Path, python: Path, manifest: Path | None) -> Project:
    """Reads the project in a folder. The manifest is its langgraph.json, which it need not have."""
    document: Any = {}
    graphs: dict[str, str] = {}
    if manifest and manifest.is_file():
        try:
            document = json.loads(read_text(manifest))
        except ValueError as error:
            raise BadInput(f"{manifest} is not valid JSON: {error}.") from None
        graphs = _graphs(document, manifest)
    dependencies = document.get("dependencies")
    local = [folder / entry for entry in dependencies if isinstance(entry, str)] if type(dependencies) is list else []
    paths = [os.path.abspath(path) for root in (folder, *local) for path in (root, root / "src") if os.path.isdir(path)]
    env = document.get("env")
    env = folder / env if isinstance(env, str) else env if isinstance(env, dict) else None
    return Project(folder, python, graphs, list(dict.fromkeys(paths)), env, manifest.name if manifest else "")


def _check_reference(reference: str, project: Project) -> None:
    target, colon, expression = reference.partition(":")
    if not (colon and target):
        known = f" Its graphs are: {', '.join(project.graphs)}." if project.graphs else ""
        raise BadInput(f"The project has no graph {reference!r}.{known} Write any other graph like ./agent.py:graph.")
    try:
        compile(expression.strip(), "", "eval", ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    except (SyntaxError, ValueError):
        raise BadInput(f"In the graph {reference!r}, what follows the colon is not a Python expression.") from None


def revision_of(project: Project) -> str:
    """Returns the git commit, if there is one, and a digest of the code, which may differ from that commit."""
    files = sorted({file for file in project.files() if file.endswith(".py") and os.path.isfile(file)})
    digests = [(os.path.relpath(file, project.folder), digest_of(file)) for file in files]
    code = f"code {hashlib.sha256(repr(digests).encode()).hexdigest()[:12]}"
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "-C", str(project.folder), "rev-parse", "--short=12", "HEAD"]
        commit = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout
        return f"git {commit.strip()}, {code}"
    return code


def same_code(revision: str, other: str) -> bool:
    """Tells whether two revisions have the same code. The commit is ignored, since a worker may lack the repository."""
    return revision.rpartition("code ")[2] == other.rpartition("code ")[2]


def digest_of(file: str) -> str:
    """Returns a digest of a file's content, or an empty string if the file cannot be read."""
    return _digest(file, os.stat(file).st_mtime_ns) if os.path.isfile(file) else ""


@lru_cache(maxsize=20_000)
def _digest(file: str, changed_at: int) -> str:
    try:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    except OSError:  # then the agent cannot import it either
        return ""


def read_env(env: Path | dict[str, str] | None) -> dict[str, str]:
    found: Any = dotenv_values(stream=io.StringIO(read_text(env))) if isinstance(env, Path) else env or {}
    return {name: str(value) for name, value in found.items() if value is not None}


def _graphs(document: Any, file: Path) -> dict[str, str]:
    entries = document.get("graphs") if isinstance(document, dict) else None
    if not isinstance(entries, dict) or not entries:
        raise BadInput(f'{file} names no graph. It needs "graphs": {{"agent": "./agent.py:graph"}}.')
    graphs = {}
    for name, entry in entries.items():
        reference = entry.get("path") if isinstance(entry, dict) else entry
        target, _, attribute = reference.strip().partition(":") if isinstance(reference, str) else ("", "", "")
        if not target or not attribute:
            raise BadInput(f'{file}: graph {name!r} must be written like "./agent.py:graph".')
        if not target.endswith(_NODE_SUFFIXES):
            graphs[name] = f"{target.replace(chr(92), '/')}:{attribute}"
    if not graphs:
        raise BadInput(f"{file} has only JavaScript graphs. Their threads can be browsed without a project.")
    return graphs


def _interpreter(source: SourceConfig, folder: Path) -> Path:
    if source.python is None:
        own = folder / ".venv" / "bin" / "python"
        return own if own.exists() else Path(sys.executable)
    named = source.path(source.python)
    found = named if named.is_file() else shutil.which(source.python)
    if not found or not os.access(found, os.X_OK):
        raise BadInput(f"There is no Python interpreter at {named}. Name the agent's interpreter with --python.")
    return Path(found)
