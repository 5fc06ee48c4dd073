"""JSON files that a framework wrote, alone or in a folder."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from agentdebug.errors import Unavailable

_DEPTH = 3  # of folders below the one that was named
_MAX_BYTES = 256 * 2**20
_OPENING_BYTES = 4096


class File(NamedTuple):
    """One version of a file, so what was read from it can be remembered under this key."""

    path: str
    size: int
    modified: int

    @property
    def name(self) -> str:
        return os.fsencode(os.path.basename(self.path)).decode(errors="replace")

    @property
    def time(self) -> datetime:
        return datetime.fromtimestamp(self.modified / 1e9, UTC)

    def opening(self) -> bytes:
        """Without NULs, so that UTF-16, which PowerShell writes, reads like ASCII."""
        with suppress(OSError), open(self.path, "rb") as file:
            return file.read(_OPENING_BYTES).replace(b"\0", b"")
        return b""

    def read(self) -> bytes:
        """Raises OSError."""
        if self.size > _MAX_BYTES:
            raise OSError(0, f"It is larger than {_MAX_BYTES // 2**20} MB")
        return Path(self.path).read_bytes()


def json_files(path: Path) -> Iterator[File]:
    """The file itself, whatever its name, or those in the folder."""
    try:
        if path.is_file():
            yield File(str(path), path.stat().st_size, path.stat().st_mtime_ns)
        else:
            yield from _inside(str(path), _DEPTH)
    except OSError as error:
        raise Unavailable(f"{path} cannot be read: {error.strerror}.") from None


def _inside(folder: str, depth: int) -> Iterator[File]:
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # pruned just now
                if entry.name.endswith(".json") and entry.is_file():
                    yield File(entry.path, entry.stat().st_size, entry.stat().st_mtime_ns)
                elif depth and not entry.name.startswith(".") and entry.is_dir() and os.access(entry, os.R_OK):
                    yield from _inside(entry.path, depth - 1)


def why_unreadable(name: str, error: Exception) -> str:
    cause = error.strerror if isinstance(error, OSError) else "It is cut short or damaged"
    return f"{name} cannot be read. {cause}."
