"""Which of the project's code has changed since the source ran, or may have."""

import sys

from ..graphs.code import Fingerprints, Reach, differences
from ..wire import Frame
from .lessons import Lessons

_PYTHON = sys.implementation.cache_tag  # another version compiles the same code differently


class Changes:
    def __init__(self, job: Frame, lessons: Lessons) -> None:
        base = job["base"]
        self._of_base = Fingerprints(lessons.learnt["code"])
        # An exported test has the fingerprints of what it cannot run, which serve where there is no base.
        self._exported = Fingerprints(job["fingerprints"].get(_PYTHON))
        self._not_run = None if job["replay"] else Fingerprints()
        self._changed = set(base["changed"]) if lessons.from_base else set()
        newer = {file for file, changed_at in base["unversioned"].items() if changed_at > job["began"]}
        self.unknown = newer | (set(base["changed"]) - self._changed)
        """The files that are newer than the thread, and of which no base has the older form."""

    def certain(self, key: str, reach: Reach) -> list[str]:
        """The places in which this tool or node differs from the base's."""
        old = self._of_base.get(key) or (self._exported.get(key) if self.possible(reach) else None)
        if old is None:
            return []
        data = [f"{file}: its content" for file in self._changed if not file.endswith(".py") and reach.mentions(file)]
        return differences(old, reach.digests) + sorted(data)

    def possible(self, reach: Reach) -> list[str]:
        """The unknown files that it uses."""
        return sorted(filter(reach.mentions, self.unknown))

    def remember(self, key: str, reach: Reach) -> None:
        """Notes a tool or node whose result was taken from the record, in case the fork is exported."""
        if self._not_run:
            self._not_run.add(key, reach)

    @property
    def fingerprints(self) -> Frame:
        return {_PYTHON: self._not_run.table} if self._not_run else {}
