"""Finds a thread's keys. Ids may hold colons, so a key only suggests its thread: its document decides."""

import hashlib
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from agentdebug.core.addresses import ServerAddress
from checkpoints.history.reader import batched
from checkpoints.sources.redis.names import EMPTY_TEXT, Names, plain_id, stored_id

_ROOT = f":{EMPTY_TEXT}:".encode()
_SHALLOW_ENDINGS = (_ROOT[:-1], b":")  # a shallow saver's key names no checkpoint
_BLOB = b"checkpoint_blob:"
_KEYS_A_STEP = 5_000  # the server serves nobody else during a step of a scan
_COMMANDS_AT_ONCE = 200
_SURVEY_SHARE = 0.05  # of a long pass's time


@dataclass
class ThreadKeys:
    """The keys of one thread's checkpoints and writes."""

    checkpoints: set[bytes] = field(default_factory=set)
    writes: set[bytes] = field(default_factory=set)
    blobs: set[bytes] = field(default_factory=set)  # in which early savers kept values; they are only ever deleted
    head: bytes = b""  # the greatest id in the root namespace

    @property
    def stamp(self) -> str:
        return hashlib.sha256(b"\0".join([self.head, *sorted(self.checkpoints), *sorted(self.writes)])).hexdigest()


_surveys: dict[ServerAddress, tuple[float, dict[str, ThreadKeys]]] = {}  # each with the time until which it serves


class Keyspace:
    """Scans one Redis database for the saver's keys, and sorts them by thread."""

    def __init__(self, client: Any, address: ServerAddress, deadline: float, names: Names) -> None:
        self.client, self.names, self._address, self._deadline = client, names, address, deadline
        self._checkpoint, self._write = (f"{prefix}:".encode() for prefix in names)
        self._surveyed: dict[str, ThreadKeys] | None = None

    def ask(self, commands: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Sends commands in pipelines, and returns their answers. A key of the wrong type counts as missing."""
        answers = []
        for batch in batched(commands, _COMMANDS_AT_ONCE):
            pipeline = self.client.pipeline(transaction=False)
            for command in batch:
                pipeline.execute_command(*command)
            for answer in pipeline.execute(raise_on_error=False):
                if isinstance(answer, Exception) and not re.search("wrong ?(redis )?type", str(answer), re.IGNORECASE):
                    raise answer
                answers.append(None if isinstance(answer, Exception) else answer)
        return answers

    def keys(self, thread_id: str) -> ThreadKeys:
        return self._sorted(list(self._scan(stored_id(thread_id) + b":"))).get(thread_id, ThreadKeys())

    def possible_keys(self, thread_ids: Sequence[str]) -> dict[str, ThreadKeys]:
        """Returns, from one scan, every key that may be of each thread, even if its root checkpoints are gone."""
        found = {stored_id(thread_id): ThreadKeys() for thread_id in thread_ids}
        prefixes = self._write, self._checkpoint, _BLOB
        for key in self._scan(stored_id(thread_ids[0]) + b":" if len(found) == 1 else b"", _BLOB):
            kind, rest = next(
                (n, key.removeprefix(prefix)) for n, prefix in enumerate(prefixes) if key.startswith(prefix)
            )
            for colon in re.finditer(b":", rest):
                if owner := found.get(rest[: colon.start()]):
                    (owner.writes, owner.checkpoints, owner.blobs)[kind].add(key)
        return {thread_id: found[stored_id(thread_id)] for thread_id in thread_ids}

    def naming(self, thread_id: str) -> list[bytes]:
        """Returns the keys, under any prefix, that have this id among their parts."""
        return sorted(set(self._matching(b"*:" + _literal(stored_id(thread_id)) + b":*")))

    def survey(self) -> dict[str, ThreadKeys]:
        """Scans the whole database, and returns the keys of every thread."""
        started = time.monotonic()
        self._surveyed = self._sorted(list(self._scan(b"")))
        _surveys[self._address] = time.monotonic() + (time.monotonic() - started) / _SURVEY_SHARE, self._surveyed
        return self._surveyed

    def strays(self) -> list[str]:
        """Returns the keys that have the checkpoints' prefix and belong to no thread, without that prefix."""
        keys = {key for key in self._scan(b"") if key.startswith(self._checkpoint)}
        keys -= {key for thread in self._sorted(list(keys)).values() for key in thread.checkpoints}
        return [key.removeprefix(self._checkpoint).decode(errors="replace") for key in keys]

    def recent_keys(self, thread_id: str) -> ThreadKeys:
        """Returns a thread's keys from the last survey, or scans again if it has a newer head."""
        if self._surveyed is None:
            until, threads = _surveys.get(self._address, (0.0, {}))
            self._surveyed = threads if time.monotonic() < until else self.survey()
        known = self._surveyed.get(thread_id)
        (latest,) = self.ask([("GET", self.names.pointer(thread_id, ""))])
        return known if known and (latest is None or latest in known.checkpoints) else self.keys(thread_id)

    def _scan(self, start: bytes, *also: bytes) -> Iterator[bytes]:
        """Yields the keys of checkpoints and writes that go on with `start` after their prefix.

        One scan serves both prefixes if they begin alike, as they do by default. It then finds those under `also` too.
        """
        prefixes = [_literal(self._checkpoint), _literal(self._write)]
        if self._write.startswith(self._checkpoint[:-1]):
            prefixes = [_literal(self._checkpoint[:-1]) + b"*:"]
        wanted = tuple(prefix + start for prefix in (self._checkpoint, self._write, *also))
        for prefix in prefixes:
            yield from (key for key in self._matching(prefix + _literal(start) + b"*") if key.startswith(wanted))

    def _matching(self, pattern: bytes) -> Iterator[bytes]:
        cursor, until = None, time.monotonic() + self._deadline
        while cursor != 0:
            cursor, found = self.client.scan(cursor or 0, pattern, _KEYS_A_STEP)
            yield from found
            if time.monotonic() > until:
                raise TimeoutError

    def _sorted(self, keys: list[bytes]) -> dict[str, ThreadKeys]:
        threads: dict[bytes, ThreadKeys] = {}
        shallow: dict[bytes, bytes] = {}
        inner: list[tuple[bytes, bytes, bool]] = []
        for key in keys:
            is_write = key.startswith(self._write)
            rest = key.removeprefix(self._write if is_write else self._checkpoint)
            thread, root, tail = rest.rpartition(_ROOT)
            if not is_write and (ending := next(filter(rest.endswith, _SHALLOW_ENDINGS), None)):
                thread, tail = rest.removesuffix(ending), b""
                shallow[thread] = key
            elif not root or tail.count(b":") > 2 * is_write:  # a write's key goes on with its task and index
                inner.append((key, rest, is_write))
                continue
            found = threads.setdefault(thread, ThreadKeys())
            (found.writes if is_write else found.checkpoints).add(key)
            found.head = found.head if is_write else max(found.head, tail)
        for key, rest, is_write in inner:
            for colon in re.finditer(b":", rest):
                if owner := threads.get(rest[: colon.start()]):
                    (owner.writes if is_write else owner.checkpoints).add(key)
        heads = self.ask([("JSON.GET", key, "$.checkpoint_id") for key in shallow.values()])
        for thread, head in zip(shallow, heads, strict=True):
            threads[thread].head = (head or b"").strip(b'[]"')
        return {plain_id(thread.decode(errors="replace")): found for thread, found in threads.items() if found.head}


def _literal(text: bytes) -> bytes:
    return re.sub(rb"[][*?\\]", rb"\\\g<0>", text)
