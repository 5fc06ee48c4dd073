"""Runs an operation's own lookup or compensation, for real."""

import sys
from typing import Any

from ..graphs.loader import Agent
from ..protocol import Frame, Refusal, Wire


def guards() -> dict[str, Any]:
    """Those that the agent's own copy of the SDK has made so far."""
    return getattr(sys.modules.get("agentdebug.sdk.guards"), "GUARDS", {})


def reconcile(job: Frame, wire: Wire) -> Frame:
    guard = _guard(job)
    if not getattr(guard, job["ability"]):
        raise Refusal(f"In today's code, {job['tool']} has no {job['ability']}=.")
    if (operation := guard.operation(job["operation_id"])) is None:
        raise Refusal("The agent's own ledger has no such operation. Check the source's production settings.")
    if job["ability"] == "lookup":
        return {"found": guard.look_up(operation)}
    wire.send("starting")
    guard.undo(operation)
    return {}


def _guard(job: Frame) -> Any:
    failure = "" if job["graphs"]["declared"] else " Name the graph with `graph` in the source's config."
    graphs = job["graphs"]
    for name in [graphs["chosen"]] if graphs["chosen"] else graphs["declared"]:
        try:
            Agent({**job, "graphs": {**graphs, "chosen": name}})
        except Refusal as refusal:
            failure = f" {refusal}"
        if job["tool"] in guards():
            return guards()[job["tool"]]
    raise Refusal(f"No graph of the project has an operation named {job['tool']!r}.{failure}")
