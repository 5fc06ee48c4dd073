"""Reads what a compiled graph is made of."""

import dataclasses
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langgraph.pregel import _algo, _loop

from ..protocol.results import ContextSchema


def all_graphs(graph: Any) -> list[Any]:
    """Returns the graph and its subgraphs, at any depth."""
    return [graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))]


def node_bodies(graph: Any) -> Iterator[tuple[str, Any]]:
    """Yields each node's name and runnable, through all subgraphs."""
    for inner in all_graphs(graph):
        for name, node in getattr(inner, "nodes", {}).items():
            yield name, node.bound


def tools_of(body: Any) -> dict[str, Any]:
    return dict(getattr(body, "tools_by_name", {}))


def handlers_of(body: Any) -> list[Any]:
    """Returns what a tool node puts between its tools and the state: middleware, and the handling of errors."""
    return [getattr(body, name, None) for name in ("_wrap_tool_call", "_awrap_tool_call", "_handle_tool_errors")]


def breakpoints(graph: Any) -> Iterator[tuple[str, str]]:
    """Yields where a run waits for a person, as pairs such as ("before", "tools"), through all subgraphs."""
    for inner in all_graphs(graph):
        for side in ("before", "after"):
            nodes = getattr(inner, f"interrupt_{side}_nodes", ())
            yield from ((side, node) for node in (inner.nodes if nodes == "*" else nodes) if node != "__start__")


def context_schema(graph: Any) -> ContextSchema | None:
    """Returns the fields of the graph's context, or else of a subgraph's. Returns None if it takes no context."""
    schema = next(filter(None, (getattr(inner, "context_schema", None) for inner in all_graphs(graph))), None)
    if schema is None:
        return None
    if dataclasses.is_dataclass(schema):
        unset = dataclasses.MISSING
        fields = {f.name: f.default is f.default_factory is unset for f in dataclasses.fields(schema) if f.init}
    elif hasattr(schema, "model_fields"):
        fields = {name: field.is_required() for name, field in schema.model_fields.items()}
    else:
        required = getattr(schema, "__required_keys__", ())
        fields = {name: name in required for name in getattr(schema, "__annotations__", ())}
    return {"fields": list(fields), "required": [name for name, is_required in fields.items() if is_required]}


def own_step_limit(graph: Any) -> "int | None":
    """Returns the recursion limit that the graph carries. A limit that is given with each run is not on record."""
    return (graph.config or {}).get("recursion_limit")


class _NothingToSave:
    """Stands for a save that is done. With `durability="sync"`, LangGraph waits for one even where nothing is saved."""

    def result(self) -> None:
        return None

    def __await__(self) -> Iterator[None]:
        return iter(())


def allow_unsaved_subgraphs() -> None:
    """Lets a graph whose every step is saved at once run subgraphs that have `checkpointer=False`."""
    _loop.PregelLoop._put_checkpoint_fut = _NothingToSave()  # type: ignore[assignment]


@contextmanager
def unvalidated() -> Iterator[None]:
    """Lets a state be read and edited although it fails its schema. LangGraph would build each due node's input."""
    build: Any = _algo._proc_input

    def raw_input(*arguments: Any, **options: Any) -> Any:
        return build(*arguments, **{**options, "for_execution": False, "input_cache": None})

    _algo._proc_input = raw_input
    try:
        yield
    finally:
        _algo._proc_input = build


def is_async_only(graph: Any) -> bool:
    """Tells whether some part cannot run synchronously. Trying it would turn that into a tool's error message."""
    for _, body in node_bodies(graph):
        for part in (body, *tools_of(body).values()):
            if getattr(part, "func", True) is None or (hasattr(part, "afunc") and not hasattr(part, "func")):
                return True
    middleware = getattr(sys.modules.get("langchain.agents.middleware.types"), "AgentMiddleware", None)
    return middleware is not None and any(
        f"a{hook}" in vars(kind) and hook not in vars(kind)
        for kind in middleware.__subclasses__()
        for hook in ("wrap_model_call", "wrap_tool_call")
    )
