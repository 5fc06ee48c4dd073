"""Checks that a graph is the one that wrote a thread, before anything is written to that thread."""

import os

from ..errors import Refusal
from ..protocol import received
from .choice import fits
from .loader import Agent


def must_be_the_threads_own(agent: Agent, job: received.WithThread) -> None:
    """Refuses another graph. A name in the thread's metadata counts most, as two agents can have the same nodes."""
    named, declared = job["graph_hint"], job["graphs"]["declared"]
    reference = declared.get(agent.name, agent.name)
    file, _, variable = reference.rpartition(":")
    own_name = (agent.graph.config or {}).get("metadata", {}).get("lc_agent_name")
    aliases = [name for name, other in declared.items() if os.path.normpath(other) == os.path.normpath(reference)]
    if named in aliases or named == own_name:
        return
    is_like = named in (agent.graph.name, variable, os.path.basename(file).removesuffix(".py"))
    if named and (own_name or named in declared or not (is_like or job["graphs"]["chosen"])):
        raise Refusal(
            f"This thread was written by the graph {named!r}, and the one that was found is {own_name or agent.name!r}."
            f" List the thread's own graph in langgraph.json as {named!r}."
        )
    if not fits(agent.graph, job["thread"]):
        raise Refusal(
            f"The graph {agent.name!r} has neither this thread's nodes nor its keys. Name the right graph with --graph."
        )
