"""Groups unfinished threads by the shape of their state, which a change of schema has to cope with."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from agentdebug.core.errors import NotFound
from agentdebug.core.fields import key_of
from agentdebug.masking import mask, under_secret
from checkpoints.doctor.case import VALUE_BYTES
from checkpoints.history.reader import batched
from checkpoints.history.states import State
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import NOT_LOADED
from checkpoints.history.values import Value, fields_of, form_of
from checkpoints.sources.stores import Store
from checkpoints.threads import inbox
from checkpoints.threads.index.heads import graph_name
from checkpoints.threads.models import IndexedThread
from checkpoints.threads.registry import store_named

MAX_THREADS = 5000  # for a page; the command reads them all
_MARKER = re.compile(r"(?i)_*(?:(?:schema|state|graph|format)_?)?(?:version|ver|v|revision|rev)_*|_*schema_*")
_TYPES = {str: "text", bool: "true or false", int: "number", float: "number", type(None): "null"}
_NAMED_FIELDS = 12  # a dict with more is taken for a mapping, whose keys are data
_EXAMPLES = 5


@dataclass
class Shape:
    graph: str
    markers: dict[str, Value]
    keys: dict[str, str]
    threads: list[tuple[str, str]] = field(default_factory=list)  # each id, and its head

    @property
    def id(self) -> str:
        return key_of(self.graph, repr(self.markers), repr(self.keys))[:12]


@dataclass
class Inventory:
    shapes: list[Shape]
    unread: int = 0

    def as_json(self) -> dict[str, Any]:
        shapes = [
            {
                "id": shape.id,
                "graph": shape.graph or None,
                "markers": shape.markers,
                "keys": shape.keys,
                "threads": len(shape.threads),
                "examples": [thread_id for thread_id, _ in shape.threads[:_EXAMPLES]],
            }
            for shape in self.shapes
        ]
        return {"shapes": shapes, "threads": sum(len(shape.threads) for shape in self.shapes), "unread": self.unread}


def _type_of(value: Value, depth: int = 2) -> str:
    if type(value) is list:
        kinds = sorted({_type_of(item, depth - 1) for item in value[:20]})
        return f"list of {' or '.join(kinds)}" if kinds and kinds != ["message"] else "list"
    if type(value) is not dict:
        return _TYPES.get(type(value), "value")
    form, names = form_of(value), sorted(map(str, fields_of(value) or ()))
    if form == "$opaque":
        return "too large to read here" if value[form] == NOT_LOADED else "unreadable"
    if form not in (None, "$object", "$enum"):
        return str(form)[1:]
    kind = f"{value.get('module')}.{value[form]}" if form else "dict"
    named = depth > 0 and 0 < len(names) <= _NAMED_FIELDS and all(name.isidentifier() for name in names)
    return f"{kind}({', '.join(names)})" if named else kind


def _shape_of(step: Step, state: State) -> Shape:
    places = [("", state.channels), ("metadata.", step.header.metadata)]
    markers = {
        f"{prefix}{name}": mask(value, [name])
        for prefix, holder in places
        for name, value in sorted(holder.items())
        if _MARKER.fullmatch(name) and type(value) in (str, int, float) and len(str(value)) < 80
    }
    keys = {
        mask(key): mask(_type_of(value, 0 if under_secret([key]) else 2))
        for key, value in sorted(state.channels.items())
    }
    return Shape(
        mask(graph_name(step.header)), markers, keys if not state.unreadable else {"the checkpoint": "unreadable"}
    )


def inventory(store: Store, batches: Iterable[Sequence[str]]) -> Inventory:
    """Returns the shapes of those threads that are unfinished, the commonest first."""
    found: dict[str, Shape] = {}
    for batch in batches:
        with store.catalogue() as (catalogue, reader):
            steps = reader.steps([head.header for head in catalogue.heads(batch)])
            for step, state in reader.with_states([s for s in steps if s.status != "done"], None, VALUE_BYTES):
                shape = _shape_of(step, state)
                found.setdefault(shape.id, shape).threads.append((step.header.ref.thread_id, step.id))
    return Inventory(sorted(found.values(), key=lambda shape: (-len(shape.threads), shape.id)))


def of_source(source: str) -> Inventory:
    """Returns the shapes of the most recent threads that the index lists as unfinished."""
    unfinished = IndexedThread.objects.filter(index=inbox.standing(source).index.pk).exclude(status="done")
    thread_ids = list(unfinished.order_by("-updated_at").values_list("thread_id", flat=True)[:MAX_THREADS])
    made = inventory(store_named(source), batched(thread_ids, 200))
    made.unread = max(0, unfinished.count() - MAX_THREADS)
    return made


def find(source: str, shape_id: str) -> Shape:
    for shape in of_source(source).shapes:
        if shape.id == shape_id:
            return shape
    raise NotFound("No unfinished thread has that shape any more.")
