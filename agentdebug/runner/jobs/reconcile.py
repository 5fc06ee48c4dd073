"""Runs an operation's own lookup or compensation, for real."""

import sys
from typing import Any

from ..errors import Refusal
from ..graphs.loader import Agent
from ..protocol import received
from ..protocol.results import ReconcileResult
from ..wire import Wire


def guards() -> dict[str, Any]:
    """Returns the guards that the agent's own copy of the SDK has made so far, by their operation's name."""
    return getattr(sys.modules.get("agentdebug.sdk.guards"), "GUARDS", {})


def reconcile(job: received.Reconcile, wire: Wire) -> ReconcileResult:
    guard = _guard(job)
    if not getattr(guard, job["ability"]):
        raise Refusal(
            f"In today's code, {job['tool']} has no {job['ability']}=. Add it to the operation's declaration."
        )
    if (operation := guard.operation(job["operation_id"])) is None:
        raise Refusal("The agent's own ledger has no such operation. Check the source's production settings.")
    if job["ability"] == "lookup":
        return {"found": guard.look_up(operation)}
    wire.send({"type": "starting"})
    guard.undo(operation)
    return {}


def _guard(job: received.Reconcile) -> Any:
    """Loads one graph after another until the project has declared the job's operation."""
    failure = "" if job["graphs"]["declared"] else " Name the graph with `graph` in the source's config."
    graphs = job["graphs"]
    for name in [graphs["chosen"]] if graphs["chosen"] else graphs["declared"]:
        try:
            one_graph: received.Reconcile = {**job, "graphs": {**graphs, "chosen": name}}
            Agent(one_graph)
        except Refusal as refusal:
            failure = f" {refusal}"
        if job["tool"] in guards():
            return guards()[job["tool"]]
    raise Refusal(f"No graph of the project has an operation named {job['tool']!r}.{failure}")
