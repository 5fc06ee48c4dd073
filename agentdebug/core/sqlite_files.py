"""Removes deleted text from a SQLite file, which keeps it in free pages, in other pages and in its write-ahead log."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

from agentdebug.core.errors import Unavailable

_TRIES = 10
_WAIT_SECONDS = 0.5  # writers are kept out while it waits for readers


def wipe(path: Path) -> None:
    """Rewrites the file and empties its write-ahead log. Nobody else can write to the file meanwhile."""
    try:
        with closing(sqlite3.connect(path, timeout=_TRIES * _WAIT_SECONDS, isolation_level=None)) as connection:
            connection.execute("VACUUM")
    except sqlite3.Error as error:
        raise Unavailable(f"{path.name} could not be rewritten, and may still hold deleted text: {error}.") from None
    empty_log(path)


def empty_log(path: Path) -> None:
    """Empties the file's write-ahead log. Raises `Unavailable` if a reader keeps that from happening."""
    with closing(sqlite3.connect(path, timeout=_WAIT_SECONDS, isolation_level=None)) as connection:
        for _ in range(_TRIES):
            if not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                return
            time.sleep(_WAIT_SECONDS)
    raise Unavailable(
        f"The write-ahead log of {path.name} still holds deleted text."
        " It cannot be emptied until another process has finished reading the file."
    )
