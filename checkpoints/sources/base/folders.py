"""Finds and reads the JSON files that a framework wrote, given one file or a folder."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from agentdebug.core.errors import Unavailable
from checkpoints.sources.base.skipped import Skipped, skipped

_DEPTH = 3  # of folders below the one that was named
_MAX_BYTES = 256 * 2**20
_OPENING_BYTES = 4096
_CREWAI_DEFAULT = ".checkpoints"
_BESIDE_THE_POINT = re.compile(r"^\.|-(?:wal|shm|journal)$")
_SIGNS = {
    b"SQLite format 3": "a SQLite database",
    b'"crewai_version"': "a CrewAI checkpoint",
    b'"workflowExecutionStartedEventAttributes"': "a Temporal history",
}


class File(NamedTuple):
    """One version of a file. It has the size and the time, so it can be the key under which its content is cached."""

    path: str
    size: int
    modified: int

    @property
    def name(self) -> str:
        return os.fsencode(os.path.basename(self.path)).decode(errors="replace")

    @property
    def stem(self) -> str:
        return re.sub(r"(?i)\.json$", "", self.name)

    @property
    def time(self) -> datetime:
        return datetime.fromtimestamp(self.modified / 1e9, UTC)

    def opening(self) -> bytes:
        """Returns the file's first bytes. NULs are dropped, so that UTF-16 from PowerShell reads like ASCII."""
        with suppress(OSError), open(self.path, "rb") as file:
            return file.read(_OPENING_BYTES).replace(b"\0", b"")
        return b""

    def read(self) -> bytes:
        """Returns the file's bytes. Raises OSError if it cannot be read or is too large."""
        if self.size > _MAX_BYTES:
            raise OSError(0, f"It is larger than {_MAX_BYTES // 2**20} MB")
        return Path(self.path).read_bytes()


def json_files(path: Path) -> Iterator[File]:
    """Yields the JSON files in a folder. Given a file, it yields that file, whatever its name."""
    return (file for file in _files(path, []) if file.path == str(path) or file.path.lower().endswith(".json"))


def _files(path: Path, closed: list[str]) -> Iterator[File]:
    """Yields every file at or below the path, and adds the folders that it does not enter to `closed`."""
    try:
        if path.is_file():
            yield File(str(path), path.stat().st_size, path.stat().st_mtime_ns)
        else:
            yield from _inside(str(path), _DEPTH, closed)
    except OSError as error:
        raise Unavailable(f"{path} cannot be read: {error.strerror}.") from None


def _inside(folder: str, depth: int, closed: list[str]) -> Iterator[File]:
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # pruned just now
                if entry.is_file():
                    yield File(entry.path, entry.stat().st_size, entry.stat().st_mtime_ns)
                elif entry.is_dir() and (not entry.name.startswith(".") or entry.name == _CREWAI_DEFAULT):
                    if depth and os.access(entry, os.R_OK):
                        yield from _inside(entry.path, depth - 1, closed)
                    else:
                        closed.append(entry.path)


def skipped_in(path: Path, read: Collection[str]) -> list[Skipped]:
    """Describes what lies in the folder besides the files that were `read`."""

    def name(file: str) -> str:
        return os.fsencode(os.path.relpath(file, path)).decode(errors="replace")

    closed: list[str] = []
    found: dict[str | None, list[str]] = {}
    for file in _files(path, closed):
        if file.path not in read and file.size and not _BESIDE_THE_POINT.search(file.name):
            opening = file.opening()
            found.setdefault(next((kind for sign, kind in _SIGNS.items() if sign in opening), None), []).append(
                name(file.path)
            )
    return [
        *(
            line
            for kind, names in found.items()
            if kind
            for line in skipped(names, f"That is {kind}. Give it as a source of its own.")
        ),
        *skipped(
            list(map(name, closed)), f"A folder is skipped if it is unreadable, or more than {_DEPTH} levels down."
        ),
        *skipped(found.get(None, []), "That is not a history of this source's kind.", has_threads=False),
    ]


def why_unreadable(name: str, error: Exception) -> str:
    cause = error.strerror if isinstance(error, OSError) else "It is cut short or damaged"
    return f"{name} cannot be read. {cause}."
