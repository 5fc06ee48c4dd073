"""Finds the `@task` calls that have rows in a step, and the ids that they get in another checkpoint.

A call's rows do not name its function. Its id is a hash of that name and of its place, so each name in the project is
tried until the hash matches.
"""

import gc
import re
import uuid
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from langgraph import func
from langgraph.pregel import _algo

from .code import reach_of

_PUSH = "__pregel_push"
_CALLS_WITHOUT_ROWS = 64  # how many are allowed for, where the saver stores no paths


class Place(NamedTuple):
    """The id and the namespace that a task or a call has in one checkpoint."""

    id: str
    ns: str


class Call(NamedTuple):
    """A call of a `@task`. Its `chain` has the name and the index of each call from the node's `task` down to it."""

    task: Any
    chain: tuple[tuple[str, int], ...]

    @property
    def path(self) -> str:
        path = self.task.path
        for _, index in self.chain:
            path = (_PUSH, path, index, True)
        return _algo.task_path_str(path)

    def place_in(self, saved: Any, task_id: str) -> Place:
        """Returns the call's place in a saved checkpoint, where its node's task has this id."""
        outer = saved.config["configurable"]["checkpoint_ns"]
        place = Place(task_id, "|".join(filter(None, [outer, f"{self.task.name}:{task_id}"])))
        hashed = _algo._xxhash_str if saved.checkpoint["v"] > 1 else _algo._uuid5_str
        seed, step = uuid.UUID(saved.checkpoint["id"]).bytes, str(saved.metadata.get("step", -1) + 1)
        for depth, (name, index) in enumerate(self.chain):
            caller = self._replace(chain=self.chain[:depth]).path
            call_id = hashed(seed, f"{place.ns}|{name}", step, name, _PUSH, caller, str(index))
            place = Place(call_id, f"{place.ns}|{name}:{call_id}")
        return place


def calls_in(root: Any, saved: Any, tasks: Iterable[Any], paths: Mapping[str, str]) -> dict[str, Call]:
    """Returns the calls among the ids in `paths`, which has the stored path of each, or nothing for an older saver."""
    found: dict[str, Call] = {}
    names, callers = _names(root) if paths else [], deque(Call(task, ()) for task in tasks)
    while callers and len(found) < len(paths):
        caller = callers.popleft()
        for index in _indexes(caller, paths):
            tried = [caller._replace(chain=(*caller.chain, (name, index))) for name in names]
            for call in tried:
                if (call_id := call.place_in(saved, call.task.id).id) in paths:
                    found[call_id] = call
                    callers.append(call)
                    break
            else:  # a call that was cut off has no rows, but those that it made may have
                callers += tried if all(paths.values()) else []
    return found


def _indexes(caller: Call, paths: Mapping[str, str]) -> Iterable[int]:
    if not all(paths.values()):
        return range(len(paths) + _CALLS_WITHOUT_ROWS)
    called = re.compile(re.escape(f"~{_PUSH}, {caller.path}, ") + r"(\d{10})")
    return sorted({int(match[1]) for path in paths.values() if (match := called.search(path))})


def _names(root: Any) -> list[str]:
    """Returns the names of the declared tasks, and then all that a task which is made at run time could be called."""
    kind = getattr(func, "_TaskFunction", None)
    declared = [getattr(found, "__name__", "") for found in gc.get_objects() if type(found) is kind]
    reach = reach_of(root)
    return list(dict.fromkeys([*declared, *sorted(reach.names), *reach.texts]))
