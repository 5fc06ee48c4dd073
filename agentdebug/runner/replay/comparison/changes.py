"""Finds which of the project's code has changed since the source ran, or may have."""

import os
import re
import sys
from typing import Any

from ...graphs.code import Fingerprints, Reach, differences
from ...protocol.jobs import CodeDigests, ForkJob
from ..answers.calls import ModelCall
from ..attempts import Attempt
from ..lessons import Lessons

_PYTHON = sys.implementation.cache_tag  # another version compiles the same code differently
_RELEASE = re.compile(r"^.*/|[-@:](latest|preview.*|\d{3,}[-\d]*)$")  # what providers add to a model's name
_REQUESTS = "requests"


class Changes:
    def __init__(self, job: ForkJob, lessons: Lessons) -> None:
        base = job["base"]
        self._of_base = Fingerprints(lessons.learnt["code"])
        # An exported test has the fingerprints of what it cannot run, which serve where there is no base.
        self._exported = Fingerprints(job["fingerprints"].get(_PYTHON))
        self._not_run = None if job["replay"] else Fingerprints()
        self._exported_requests, self._requests = job["fingerprints"].get(_REQUESTS, {}), dict[str, bool]()
        self._new_settings = base["settings_changed_at"] > job["began"]
        self._changed = set(base["changed"]) if lessons.from_base else set()
        newer = {file for file, changed_at in base["unversioned"].items() if changed_at > job["began"]}
        self.unknown = newer | (set(base["changed"]) - self._changed)
        """The files that are newer than the thread, and of which no base has the older form."""

    def certain(self, key: str, reach: Reach) -> list[str]:
        """Returns the places in which this tool or node differs from the base's."""
        old = self._of_base.get(key) or (self._exported.get(key) if self.possible(reach) else None)
        if old is None:
            return []
        data = [f"{file}: its content" for file in self._changed if not file.endswith(".py") and reach.mentions(file)]
        return differences(old, reach.digests) + sorted(data)

    def possible(self, reach: Reach) -> list[str]:
        """Returns the files that this tool or node uses, and whose older form is not known."""
        return sorted(filter(reach.mentions, self.unknown))

    def remember(self, key: str, reach: Reach) -> None:
        """Notes a tool or node whose result was taken from the record, in case the fork is exported."""
        if self._not_run:
            self._not_run.add(key, reach)

    def other_model(self, call: ModelCall, reply: Any) -> str:
        """Returns the model that gave a recorded reply, if a newer `.env` names another. No base has the older file."""
        name = reply.response_metadata.get("model_name") or reply.response_metadata.get("model")
        if not (self._new_settings and type(name) is str) or "Azure" in call.request["model"] or call.http:
            return ""  # on Azure, a request names a deployment
        is_set = any(value.endswith(call.name) for value in os.environ.values())
        return name if is_set and _RELEASE.sub("", name.lower()) != _RELEASE.sub("", call.name.lower()) else ""

    def is_new_request(self, attempt: Attempt, call: ModelCall) -> bool:
        """Tells whether a changed file makes an exported test ask what its fork did not. It needs no base."""
        self._requests[call.digest] = True
        if not (attempt.task and self._exported_requests) or call.digest in self._exported_requests:
            return False
        return any(map(attempt.answerer.reach(attempt).mentions, self.unknown | self._changed))

    @property
    def fingerprints(self) -> CodeDigests:
        return {_PYTHON: self._not_run.table, _REQUESTS: self._requests} if self._not_run else {}
