"""Compares a thread with today's code."""

import importlib
import typing
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from ..common.checks import invariants_on, violations
from ..graphs.loader import Agent
from ..graphs.saver import RowSaver
from ..graphs.structure import unvalidated
from ..protocol import received
from ..protocol.jobs import Needs
from ..protocol.results import ExamineResult, GraphFit, Pauses, SchemaError, Validation
from ..stand_ins.listed_tools import catalogue


class States:
    """Loads a stored thread's states as today's graph sees them."""

    def __init__(self, job: received.WithThread) -> None:
        self.agent, self._thread_id = Agent(job), job["thread_id"]
        self.graph = self.agent.on(RowSaver(job, job["rows"], self.agent.serde))

    def at(self, checkpoint_id: str) -> Any:
        place = {"thread_id": self._thread_id, "checkpoint_ns": "", "checkpoint_id": checkpoint_id}
        with unvalidated():
            return self.graph.get_state({"configurable": place}).values


def examine(job: received.Examine) -> ExamineResult:
    states = States(job)
    graph = states.graph
    return {
        "graph": states.agent.name,
        **graph_fit(graph, job),
        "tools": sorted(catalogue.built),
        "edges": _edges(graph),
        "schema_errors": list(_schema_errors(graph, states.at(job["head_id"]))),
        "violations": list(violations(job["invariants"], job["lineage"], states.at)),
    }


def graph_fit(graph: Any, needs: Needs) -> GraphFit:
    """Lists what the graph has, and what it lacks of the thread's needs."""
    return {
        "nodes": list(graph.nodes),
        "keys": list(graph.channels),
        "pauses": pauses_of(graph),
        "missing_inside": [path for path in needs["due_inside"] if _lacks(graph, path)],
        "missing_classes": [name for name in needs["classes"] if not _exists(*name)],
    }


def pauses_of(graph: Any) -> Pauses:
    return {"before": _named(graph, graph.interrupt_before_nodes), "after": _named(graph, graph.interrupt_after_nodes)}


def validation(graph: Any, before: Any, after: Any, invariants: Sequence[str]) -> Validation:
    """Checks a new state against the schema and each invariant, and compares the result with the state before."""
    schema = getattr(getattr(graph, "builder", None), "state_schema", None)
    known = list(_schema_errors(graph, before, edited=True))
    return {
        "schema_enforced": isinstance(schema, type) and issubclass(schema, BaseModel),
        "schema_errors": [{**error, "new": error not in known} for error in _schema_errors(graph, after, edited=True)],
        "invariants": invariants_on(invariants, before, after),
    }


def _lacks(graph: Any, path: list[str]) -> bool:
    """Tells whether a subgraph lacks a node. A subgraph that a tool calls cannot be found, and is taken to have it."""
    found = next(iter(graph.get_subgraphs(namespace="|".join(path[:-1]), recurse=True)), None)
    return found is not None and path[-1] not in found[1].nodes


def _named(graph: Any, nodes: Any) -> list[str]:
    return list(graph.nodes if nodes == "*" else nodes)


def _edges(graph: Any) -> list[list[str]]:
    try:
        return [[edge.source, edge.target] for edge in graph.get_graph().edges]
    except Exception:  # drawing runs the routers on an empty state
        return []


def _exists(module: str, name: str) -> bool:
    try:
        return hasattr(importlib.import_module(module), name)
    except Exception:
        return False


def _schema_errors(graph: Any, values: Any, *, edited: bool = False) -> Iterator[SchemaError]:
    """Yields the values that do not fit the schema. It checks key by key, as a thread need not have set them all."""
    schema = getattr(getattr(graph, "builder", None), "state_schema", None)
    if not isinstance(values, dict) or not isinstance(schema, type):
        return
    validators = [schema.model_validate] if issubclass(schema, BaseModel) else _validators(schema, values)
    # A pydantic state cannot be built without its required keys. That matters once the thread has any state.
    takers = [getattr(node, "input_schema", schema) is schema for node in graph.builder.nodes.values()]
    whole = issubclass(schema, BaseModel) and bool(values) and (any if edited else all)(takers)
    for validate in validators:
        try:
            validate(values)
        except ValidationError as error:
            for item in error.errors()[:3]:
                if item["type"] != "missing" or len(item["loc"]) > 1 or whole:
                    yield {"path": ".".join(map(str, item["loc"])), "message": item["msg"]}


def _validators(schema: type, values: dict[str, Any]) -> list[Any]:
    try:
        hints = typing.get_type_hints(schema)
    except Exception:
        return []
    validators = []
    for key, hint in hints.items():
        # A message reducer converts what it is given.
        if values.get(key) is not None and "Message" not in str(hint):
            fields: Any = {"value": (hint, Field(alias=key))}
            with suppress(Exception):  # a type that pydantic cannot check
                model = create_model("State", __config__=ConfigDict(arbitrary_types_allowed=True), **fields)
                model.model_rebuild()
                validators.append(model.model_validate)
    return validators
