"""Chooses the graph that wrote a thread: by what the thread is called, and by its nodes, keys and tools."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..errors import CannotLoad
from ..protocol.jobs import ThreadOutline
from . import discovery
from .code import reach_of
from .structure import node_bodies, tools_of

_GENERIC = {"graph", "agent", "app", "main", "builder", "workflow", "langgraph", "init"}
_MAX_SEARCHED = 40

Load = Callable[[str], list[Any]]
"""Returns the graphs that a reference makes."""


class Fit(NamedTuple):
    """Says how well a graph fits the thread. The better fit compares as greater."""

    exact: bool  # it has all that the thread used
    mentioned: int  # the length of its name, if the thread's id or metadata holds that
    precedence: int
    likeness: int  # how much of what the thread used it has. What else it has says nothing.


_NO_FIT = Fit(False, 0, 0, 0)


class Candidate(NamedTuple):
    name: str
    graph: Any
    fit: Fit


def best_of(graphs: list[Any], thread: ThreadOutline) -> Any:
    """Picks among the graphs that one reference made, as a lifespan function may. Without a thread, it is the last."""
    return max(reversed(graphs), key=lambda graph: (_fit("", graph, thread, 0) if thread else None) or _NO_FIT)


def fits(graph: Any, thread: ThreadOutline) -> bool:
    """Tells whether the graph has enough in common with the thread to have written it."""
    return _fit("", graph, thread, 0) is not None


class Choice:
    def __init__(self, thread: ThreadOutline, load: Load) -> None:
        self._thread, self._load = thread, load
        self._tried: list[str] = []
        self._failures: list[CannotLoad] = []
        self._failed_guesses: list[CannotLoad] = []

    def among(self, declared: dict[str, str], folder: str, *, as_it_ran: bool) -> tuple[str, Any]:
        """Picks a declared graph, or else one from the folder's code. With `as_it_ran`, no node has been renamed."""
        own = self._fitting((name, reference, 0) for name, reference in declared.items())
        if own and own[0].fit.exact and own[0].fit.mentioned:
            return self._clear_winner(own)
        broken, searched = bool(self._failures), self._searched(folder, declared)
        if own and own[0].fit.exact:  # it gives way only to one that the thread names
            searched = [entry for entry in searched if _mentioned(entry[0], self._thread)]
        found = self._fitting(searched)
        # A graph that merely looks right does not displace a declared one that is broken, or was changed.
        if found and (found[0].fit.mentioned or as_it_ran or not (own or broken)):
            own = found if found[0].fit.exact or not own else own
        if own and (own[0].fit.exact or own[0].fit.mentioned or not self._failures):
            return self._clear_winner(own)
        raise self._none_fits()

    def _searched(self, folder: str, declared: dict[str, str]) -> list[tuple[str, str, int]]:
        def likelihood(found: discovery.Found) -> tuple[int, int, int]:
            return -_mentioned(found.reference, self._thread), -len(found.words & nodes), found.rank

        nodes, known = set(self._thread["nodes"]), set(map(os.path.normpath, declared.values()))
        new = [found for found in discovery.graphs_in(folder) if os.path.normpath(found.reference) not in known]
        return [
            (found.reference, found.reference, -found.rank) for found in sorted(new, key=likelihood)[:_MAX_SEARCHED]
        ]

    def _fitting(self, references: Iterable[tuple[str, str, int]]) -> list[Candidate]:
        """Returns the graphs that fit, the best first. If one that the thread mentions fits, the rest stay unloaded."""
        candidates: list[Candidate] = []
        for name, reference, precedence in sorted(references, key=lambda entry: -_mentioned(entry[0], self._thread)):
            if any(other.fit.exact and other.fit.mentioned > _mentioned(name, self._thread) for other in candidates):
                break
            try:
                graph = best_of(self._load(reference), self._thread)
            except CannotLoad as failure:
                if _mentioned(name, self._thread) and precedence == 0 and not candidates:
                    raise
                if precedence == 0:
                    self._failures.append(failure)
                else:  # a function that only looked like a factory
                    self._failed_guesses.append(failure)
                continue
            if fit := _fit(name, graph, self._thread, precedence):
                candidates.append(Candidate(name, graph, fit))
            else:
                self._tried.append(f"{reference} has {_listed(_nodes(graph))}")
        return sorted(candidates, key=lambda candidate: candidate.fit, reverse=True)

    def _clear_winner(self, ranked: list[Candidate]) -> tuple[str, Any]:
        equals = [candidate for candidate in ranked if candidate.fit == ranked[0].fit]
        if len(equals) > 1:  # a subagent may look just like the agent that calls it
            called = {
                id(inner) for other in equals for inner in reach_of(other.graph).graphs if inner is not other.graph
            }
            equals = [candidate for candidate in equals if id(candidate.graph) not in called] or equals
        best, rivals = equals[0], [other for other in equals[1:] if _code(other.graph) != _code(equals[0].graph)]
        if rivals:
            names = " or ".join(f"--graph '{candidate.name}'" for candidate in (best, *rivals[:7]))
            raise CannotLoad(f"It is not clear which graph wrote this thread. Choose with {names}.")
        return best.name, best.graph

    def _none_fits(self) -> CannotLoad:
        how = "as in --graph './agent.py:graph', or graph = \"./agent.py:graph\" in the source's config."
        if failures := self._failures or ([] if self._tried else self._failed_guesses):
            problem = CannotLoad(f"{failures[0]} If that is not this thread's graph, name the right one, {how}")
            problem.__cause__ = failures[0].__cause__
            return problem
        tried = f"Tried: {'; '.join(self._tried[:6])}." if self._tried else "No graph was found in the project's code."
        failed = "".join(f" {failure}" for failure in self._failed_guesses[:1])
        nodes = _listed(self._thread["nodes"])
        return CannotLoad(
            f"No graph of the project has this thread's nodes ({nodes}). {tried}{failed} Name the graph, {how}"
        )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names)[:8]) or "none"


def _nodes(graph: Any) -> set[str]:
    return set(graph.nodes) - {"__start__"}


def _code(graph: Any) -> list[Any]:
    """Returns a value that is equal for two graphs that were compiled from the same functions."""
    bodies = (getattr(body, "func", None) or getattr(body, "afunc", None) or body for _, body in node_bodies(graph))
    functions = (getattr(body, "__func__", body) for body in bodies)
    return [id(function) for function in functions if not str(function.__module__).startswith("langgraph")]


def _mentioned(name: str, thread: ThreadOutline) -> int:
    """Returns the length of the graph's name if the thread's id or metadata holds that name, and otherwise 0."""
    file, _, expression = name.rpartition(":")
    names = {re.sub(r"\W|_", "", part.lower()) for part in (expression, os.path.basename(file).removesuffix(".py"))}
    labels = [re.sub(r"\W|_", "", label.lower()) for label in (thread["id"], *thread.get("labels", ()))]
    return max((len(n) for n in names - _GENERIC if len(n) > 2 and any(n in label for label in labels)), default=0)


def _fit(name: str, graph: Any, thread: ThreadOutline, precedence: int) -> "Fit | None":
    """Measures how well the graph fits. Returns None if it has too little in common with the thread."""
    nodes, keys = set(thread["nodes"]), set(thread["channels"])
    tools = {tool for _, body in node_bodies(graph) for tool in tools_of(body)}
    shared_nodes, shared_keys = nodes & set(graph.nodes), keys & set(graph.channels)
    mentioned = max(_mentioned(name, thread), _mentioned(str(graph.name), thread))
    # A deploy may have renamed nodes. Then the state's keys must tell, and nearly every graph has `messages`.
    by_keys = keys == shared_keys and bool(keys - {"messages"} or mentioned)
    if not (2 * len(shared_nodes) >= len(nodes) and (shared_nodes or keys == shared_keys)) and not by_keys:
        return None
    builder = getattr(graph, "builder", None)
    entries = {end for start, end in getattr(builder, "edges", ()) if start == "__start__"}
    enters_alike = not thread.get("first") or entries <= set(thread["first"])
    has_tools = not tools or set(thread["tools"]) <= tools
    exact = nodes == shared_nodes and keys == shared_keys and enters_alike and has_tools
    likeness = len(shared_nodes) + len(shared_keys) + len(tools.intersection(thread["tools"]))
    return Fit(exact, mentioned, precedence, likeness)
