"""Finds and writes the data directory, which holds the embedded database, keys, and files that workers read."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from agentdebug.core.errors import BadInput

DEFAULT_PORT = 8765


def directory() -> Path:
    """Returns the path of the data directory, which may not exist yet."""
    if named := os.environ.get("AGENTDEBUG_HOME"):
        return Path(named).expanduser().absolute()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "agentdebug"


def created() -> Path:
    """Returns the path of the data directory, after creating it if it is missing."""
    path = directory()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(
            f"The data directory {path} cannot be made: {error.strerror}. Set AGENTDEBUG_HOME to another folder."
        ) from None
    return path


def write_private(name: str, content: bytes, *, replace: bool = True) -> None:
    """Writes a file in the data directory that only this user can read, and that is never seen half written.

    Without `replace`, a file that already exists is kept.
    """
    try:
        with tempfile.NamedTemporaryFile(dir=created(), delete=False) as draft:
            draft.write(content)
    except OSError as error:
        raise BadInput(
            f"The data directory {directory()} cannot be written: {error.strerror}."
            " Make it writable, or set AGENTDEBUG_HOME to another folder."
        ) from None
    if replace:
        os.replace(draft.name, directory() / name)
    else:
        with suppress(FileExistsError):
            os.link(draft.name, directory() / name)
        os.unlink(draft.name)


def secret(variable: str, name: str) -> str:
    """Returns the secret in the environment variable, or else the one in this file, which is made on first use."""
    if value := os.environ.get(variable):
        return value
    if not (directory() / name).exists():
        write_private(name, secrets.token_urlsafe(48).encode(), replace=False)
    return (directory() / name).read_text().strip()
