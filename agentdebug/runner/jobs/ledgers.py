"""Checks, for a resume, that the agent's ledger is the one that the preflight read, and finds what it guards."""

import importlib
import os
import sys
from contextlib import closing
from typing import Any

from ..errors import Refusal
from ..graphs.code import reach_of, routes
from ..graphs.structure import all_graphs, handlers_of, tools_of
from ..protocol import received
from ..protocol.results import GuardedNodes

_OPERATIONS = "agentdebug_operations"


class LedgerCheck:
    """Stops an agent that opens another ledger, where it would send everything again. Make it before the import."""

    def __init__(self, job: received.Resume) -> None:
        self._checked, self._opened = job["ledger"], list[Any]()
        sys.path[:0] = job["paths"]
        try:
            storage = importlib.import_module("agentdebug.sdk.storage").Storage
        except ImportError:  # the agent does not use the SDK
            return
        held, init, connect = importlib.import_module("agentdebug.sdk").Held, storage.__init__, storage._connect

        def noted(ledger: Any, url: str) -> None:
            init(ledger, url)
            self._opened.append(ledger)

        def checked(ledger: Any) -> Any:
            if problem := self._problem(ledger):
                raise held(problem)
            return connect(ledger)

        self._connect = connect
        storage.__init__, storage._connect = noted, checked

    def before_the_first_step(self) -> None:
        """Refuses if none of the opened ledgers is the checked one. A project may have more, for its other agents."""
        problems = [self._problem(ledger) for ledger in self._opened]
        if problems and all(problems):
            raise Refusal(problems[0])

    def _problem(self, ledger: Any) -> str:
        checked = self._checked
        if ledger._postgres:
            where, is_same = "a PostgreSQL database", self._is_same_database(ledger)
        else:
            where, exists = ledger._path, os.path.exists(ledger._path)
            is_same = exists and (
                checked["own_table"] or bool(checked["file"] and os.path.samefile(where, checked["file"]))
            )
        if is_same:
            return ""
        return (
            f"The agent's ledger is {where}, which is not the one that was checked ({checked['name']}). Nothing was"
            " sent. Give Ledger() an absolute path, or name the agent's ledger with --ledger."
        )

    def _is_same_database(self, ledger: Any) -> bool:
        """Compares the database and its latest operation, since one database can hold a ledger in each schema."""
        if not self._checked["database"]:
            return bool(self._checked["own_table"])
        try:
            with closing(self._connect(ledger)) as connection:
                if connection.execute(self._checked["query"]).fetchone()[0] != self._checked["database"]:
                    return False
                if not (latest := self._checked["latest"]):
                    return True
                if connection.execute("SELECT to_regclass(%s)", [_OPERATIONS]).fetchone()[0] is None:
                    return False
                return bool(connection.execute(f"SELECT 1 FROM {_OPERATIONS} WHERE id = %s", [latest]).fetchone())
        except Exception as error:  # its message may quote the password
            raise Refusal(
                f"The agent's ledger cannot be reached ({type(error).__name__})."
                " Check its address in the source's production settings."
            ) from None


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
