"""Runs an operation's own lookup or compensation, for real."""

from typing import Any

from ..common.ledgers import guards, reconciled
from ..errors import Refusal
from ..graphs.loader import Agent
from ..protocol import received
from ..protocol.results import ReconcileResult
from ..wire import Wire


def reconcile(job: received.Reconcile, wire: Wire) -> ReconcileResult:
    return reconciled(_guard(job), job, wire)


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
