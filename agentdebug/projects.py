"""An agent's project: its langgraph.json, interpreter and environment."""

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
from functools import lru_cache
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from agentdebug.config import SourceConfig
from agentdebug.errors import BadInput
from agentdebug.textfiles import read_text

_NOT_SEARCHED = {"node_modules", "site-packages", "__pycache__", ".git", ".venv", "venv"}
_NODE_SUFFIXES = (".ts", ".mts", ".cts", ".js", ".mjs", ".cjs")


@dataclass(frozen=True)
class Project:
    folder: Path
    python: Path
    graphs: dict[str, str]
    paths: list[str]  # for sys.path
    env: Path | dict[str, str] | None

    def graphs_for(self, *names: str | None) -> dict[str, str]:
        """The first of `names` that is a graph, or else every graph."""
        return next(({name: self.graphs[name]} for name in names if name and name in self.graphs), self.graphs)

    def files(self) -> Iterator[str]:
        """The project's own, without those of its dependencies."""
        for root in self.paths:
            for folder, folders, files in os.walk(root):
                folders[:] = [name for name in folders if name not in _NOT_SEARCHED]
                yield from (os.path.join(folder, name) for name in files)

    def changed_at(self) -> float:
        code = (file for file in self.files() if file.endswith(".py") and os.path.isfile(file))
        return max(map(os.path.getmtime, code), default=0)


def load_project(source: SourceConfig) -> Project:
    if source.project is None:
        raise BadInput(f"Source {source.name!r} has no project. Give the folder of langgraph.json with --project.")
    file = source.path(source.project)
    if not file.is_file():
        file = file / "langgraph.json"
    if not file.is_file():
        raise BadInput(f"There is no langgraph.json in {file.parent}.")
    try:
        document = json.loads(read_text(file))
    except ValueError as error:
        raise BadInput(f"{file} is not valid JSON: {error}.") from None
    graphs = _graphs(document, file)
    if source.graph and source.graph not in graphs:
        raise BadInput(f"{file} has no graph {source.graph!r}. Its graphs are: {', '.join(graphs)}.")
    folder = file.parent
    dependencies = document.get("dependencies")
    local = [folder / entry for entry in dependencies if isinstance(entry, str)] if type(dependencies) is list else []
    paths = [os.path.abspath(path) for root in (folder, *local) for path in (root, root / "src") if os.path.isdir(path)]
    env = document.get("env")
    env = folder / env if isinstance(env, str) else env if isinstance(env, dict) else None
    return Project(folder, _interpreter(source, folder), graphs, list(dict.fromkeys(paths)), env)


def revision_of(project: Project) -> str:
    """The git commit, if there is one, and a digest of the code itself, which may differ from what was committed."""
    files = sorted({file for file in project.files() if file.endswith(".py") and os.path.isfile(file)})
    digests = [(os.path.relpath(file, project.folder), _digest(file, os.stat(file).st_mtime_ns)) for file in files]
    code = f"code {hashlib.sha256(repr(digests).encode()).hexdigest()[:12]}"
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "-C", str(project.folder), "rev-parse", "--short=12", "HEAD"]
        commit = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout
        return f"git {commit.strip()}, {code}"
    return code


def same_code(revision: str, other: str) -> bool:
    """One worker may have the code without its repository."""
    return revision.rpartition("code ")[2] == other.rpartition("code ")[2]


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
        target, _, attribute = reference.strip().rpartition(":") if isinstance(reference, str) else ("", "", "")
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
        raise BadInput(f"There is no Python interpreter at {named}.")
    return Path(found)
