"""Before anything is written to a thread: is this graph the one that wrote it?"""

import os

from ..protocol import Frame, Refusal
from .choice import fits
from .loader import Agent


def must_be_the_threads_own(agent: Agent, job: Frame) -> None:
    """Two agents of one kind have the same nodes and keys, so a name in the thread's metadata goes before those."""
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
            f" List its own graph in langgraph.json as {named!r}."
        )
    if not fits(agent.graph, job["thread"]):
        raise Refusal(f"The graph {agent.name!r} has neither this thread's nodes nor its keys. Name the right one.")
