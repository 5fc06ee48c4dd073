"""Runs the agent's own lookup or compensation for an operation."""

from collections.abc import Callable

from django.conf import settings
from django.utils.module_loading import import_string

from agentdebug import config
from agentdebug.access import audit
from agentdebug.config import SourceConfig
from agentdebug.core.errors import Conflict
from agentdebug.launcher.client import blank_job, run_job
from agentdebug.launcher.projects import load_project, revision_of
from agentdebug.runner.protocol.jobs import Ability, ReconcileJob
from agentdebug.runner.protocol.messages import StartingMessage
from agentdebug.runner.protocol.results import ReconcileResult
from agentdebug.runs.leases import Claim
from agentdebug.sdk.tables import Operation


def writable(name: str) -> SourceConfig:
    source = config.source(name)
    if reason := why_read_only(source):
        raise Conflict(reason)
    return source


def why_read_only(source: SourceConfig) -> str | None:
    if source.ledger_query:
        return "This ledger is the team's own, and is only read here."
    return None if source.allow_writes else "This source is read-only. Enable writes with --allow-writes."


def must_be_able(source: SourceConfig, operation: Operation, ability: str) -> None:
    if ability not in operation.abilities.split(","):
        raise Conflict(f"{operation.tool} was declared without {ability}=. Add that to its @ledger.operation.")
    load_project(source)


def run(
    source: SourceConfig,
    operation: Operation,
    ability: Ability,
    claim: Claim,
    starting: Callable[[StartingMessage], None] | None = None,
) -> ReconcileResult:
    project = load_project(source)
    place = {"source": source.name, "thread_id": operation.thread_id, "operation": operation.id}
    audit.record(audit.WORKER, f"operation.{ability}_asked", **place, revision=revision_of(project))
    job: ReconcileJob = {
        **blank_job(operation.thread_id or "", project.graphs_for(source.graph)),
        "layout": import_string(settings.SOURCE_LAYOUT)(source),
        "mode": "reconcile",
        "ability": ability,
        "tool": operation.tool,
        "operation_id": operation.id,
    }
    return run_job(job, source, project, claim, starting)
