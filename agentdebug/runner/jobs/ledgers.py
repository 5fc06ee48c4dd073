"""Finds, for a resume, what the ledger guards in a graph."""

from typing import Any

from ..graphs.code import reach_of, routes
from ..graphs.structure import all_graphs, handlers_of, tools_of
from ..protocol.results import GuardedNodes


def guarded_nodes(graph: Any) -> GuardedNodes:
    """Finds the nodes that are one operation, and the tools of each tool node that are operations."""
    found: GuardedNodes = {}
    nodes = [pair for inner in all_graphs(graph) for pair in getattr(inner, "nodes", {}).items()]
    for name, node in nodes:
        # A subgraph may have another node of that name, and a router is code that runs with its node.
        if sum(name == other for other, _ in nodes) > 1 or reach_of(*routes(node.writers)).has_own_code:
            continue
        body = node.bound
        if _is_operation(body):
            found[name] = None
        elif (tools := tools_of(body)) and not reach_of(*handlers_of(body)).has_own_code:
            middleware: Any = getattr(handlers_of(body)[0], "__self__", None)  # if there is only one
            wrapped = middleware._guards if type(middleware).__name__ == "LedgerMiddleware" else ()
            found[name] = sorted(tool for tool in tools if tool in wrapped or _is_operation(tools[tool]))
    return found


def _is_operation(runnable: Any) -> bool:
    """Tells whether the ledger's wrapper is the outermost one around a node's or a tool's function."""
    function = next(filter(None, (getattr(runnable, name, None) for name in ("func", "coroutine", "afunc"))), None)
    return getattr(function, "__globals__", {}).get("__name__") == "agentdebug.sdk.ledger"
