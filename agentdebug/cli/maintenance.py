"""The commands that look after a source: prune, shapes and fence."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any

import click

from agentdebug.cli import fleet, options, output
from agentdebug.cli.threads import open_source
from agentdebug.core.errors import BadInput, Conflict
from checkpoints.history.reader import batched

_allow_writes = click.option(
    "--allow-writes",
    is_flag=True,
    help="Let this command change the source, even if agentdebug.toml does not allow writes to it.",
)
_LISTED = 20


@click.command(
    epilog=options.examples(
        "prune threads.sqlite --older-than 30d",
        'prune threads.sqlite --older-than 30d --propose "Our 30-day rule" --allow-writes',
    )
)
@options.source
@options.ledger
@click.option(
    "--older-than", metavar="AGE", help="Choose the finished threads whose last step is older than this, such as 30d."
)
@click.option("--thread", metavar="ID", help="Erase this one finished thread, whatever its age.")
@click.option(
    "--keep-last",
    type=click.IntRange(min=1),
    help="Keep this many of each thread's newest checkpoints, instead of deleting the whole thread.",
)
@click.option(
    "--propose", "reason", metavar="REASON", help="Put the plan up for approval in the dashboard, with this reason."
)
@click.option(
    "--every",
    default="",
    metavar="AGE",
    help="Propose a standing policy that runs this often, such as 1d. This needs --propose.",
)
@click.option(
    "--self-approve",
    is_flag=True,
    help="Approve your own plan and delete now. This needs --propose and the embedded database, and is audited.",
)
@_allow_writes
@options.as_json
def prune(
    source: str,
    older_than: str | None,
    thread: str | None,
    keep_last: int | None,
    reason: str | None,
    every: str,
    self_approve: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Show which old threads can be deleted, or propose deleting them.

    Give either --older-than or --thread. Without --propose, the command only shows the plan. Nothing is deleted until
    the plan is approved.
    """
    if (older_than is None) == (thread is None) or (thread is not None and (keep_last or every)):
        raise BadInput(
            "Give either --older-than, such as 30d, or --thread. --thread cannot go with --keep-last or --every."
        )
    if reason is None and (every or self_approve):
        raise BadInput("--every and --self-approve need --propose REASON.")
    store = open_source(options.chosen_source(source, **given))
    from checkpoints.production.retention import lifecycle as prunes
    from checkpoints.production.retention import plans

    if why_not := store.adapter.capabilities.delete:
        raise Conflict(why_not)
    if reason is not None:
        terms = {"older_than": older_than, "keep_last": keep_last or 0, "every": every}
        report = _propose(store.name, thread, reason, terms, self_approve)
    else:
        parts: Iterable[plans.Plan]
        if thread is not None:
            prunes.must_be_known(store, thread)
            parts = [plans.plan_erasure(store, thread)]
        else:
            before = time.time() - prunes.check_terms(older_than or "", keep_last or 0).total_seconds()
            work = partial(plans.plan, before=before, keep_last=keep_last or 0)
            parts = fleet.over(store, store.thread_ids()[::-1], work, "Planning", 2 * fleet.FEW_THREADS)
        totals = plans.Totals()
        report = {"threads": map(prunes.describe_thread, totals.add(parts)), "plan": totals.as_json}
    return output.document(report) if as_json else _print_prune(report, plans.REASONS, bool(keep_last))


def _propose(source: str, thread: str | None, reason: str, terms: dict[str, Any], self_approve: bool) -> dict[str, Any]:
    """Proposes a prune or an erasure and returns its report. With `self_approve`, it is also carried out."""
    from django.conf import settings

    from agentdebug.access.accounts import shell_user
    from agentdebug.runs.models import Run
    from checkpoints.production.retention import lifecycle as prunes

    if self_approve and not settings.EMBEDDED_DATABASE:
        raise BadInput(
            "--self-approve works only on the embedded database. Leave it out, and have another person approve."
        )
    settings.SELF_APPROVE, user = self_approve, shell_user()
    if thread is None:
        made, run = prunes.propose(source, reason=reason, **terms, by=user, wake_worker=False)
    else:
        made, run = prunes.propose_erasure(source, thread, reason, by=user, wake_worker=False)
    _execute_and_wait(run, made)
    if self_approve and made.state == "proposed":
        prunes.approve(made, made.digest, by=user, wake_worker=False)
        for run in Run.objects.filter(kind="prune", subject=str(made.pk)):
            _execute_and_wait(run, made)
    described = prunes.describe(made)
    report = {key: described[key] for key in ("id", "state", "message", "digest", "plan", "deleted", "spared")}
    return {**report, "threads": map(prunes.describe_thread, made.threads.order_by("pk").iterator())}


def _execute_and_wait(run: Any, record: Any) -> None:
    """Executes a run in this process, or waits for the worker that claimed it first.

    Raises if the record was refused, stopped or stale. It also raises if the run has to wait for its source, and leaves
    that run to the workers.
    """
    from agentdebug.runs.execution import execute

    execute(run.pk)
    while (run := type(run).objects.get(pk=run.pk)).state == "running":
        time.sleep(0.2)
    record.refresh_from_db()
    if run.state == "queued":
        raise Conflict(f"{run.error} It stays queued, and a running dashboard will try it again.".strip())
    if record.state in ("refused", "stopped", "stale"):
        raise Conflict(record.message)


def _format_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M}" if seconds else "unknown"


def _print_prune(report: dict[str, Any], reasons: dict[str, str], partly: bool) -> None:
    from agentdebug.web.filters import size

    threads, more = list(islice(report["threads"], _LISTED)), sum(1 for _ in report["threads"])
    plan = report["plan"]() if callable(report["plan"]) else report["plan"]  # known once the threads have passed
    done = report.get("state") == "finished"
    if threads:
        rows = [(t["thread_id"], _format_time(t["updated_at"]), t["checkpoints"], size(t["bytes"])) for t in threads]
        output.table(("THREAD", "LAST STEP (UTC)", "CHECKPOINTS", "SIZE"), rows)
        output.say(f"…and {more:,} more." if more else "")
    figures = report["deleted"] if done else plan
    what = f"{figures['checkpoints']:,} checkpoints {'of' if partly else 'in'} {figures['threads']:,} threads"
    output.say(f"{'Deleted' if done else 'This would delete'} {what}: {size(figures['bytes'])}.")
    for reason, count in [*plan["kept"].items(), *report.get("spared", {}).items()]:
        output.say(f"Kept: {count:,}, as each {reasons[reason]}.")
    if message := report.get("message"):
        output.say(message)
    if "id" not in report:
        output.say("Nothing was deleted. Add --propose REASON to put this up for approval.")
    elif not done:
        output.say(f"Prune {report['id']} is waiting for approval, under Repairs in the dashboard.")


@click.command(epilog=options.examples("shapes threads.sqlite"))
@options.source
@options.as_json
def shapes(source: str, as_json: bool, **given: Any) -> None:
    """Group the unfinished threads by the shape of their state.

    A shape is a graph, the keys of the state with their types, and markers such as schema_version. Run this before
    you deploy code that changes the state.
    """
    store = open_source(options.chosen_source(source, **given))
    from checkpoints.production.batches.shapes import inventory

    with store.catalogue() as (catalogue, _):
        batches = list(batched(catalogue.thread_ids(), catalogue.threads_at_once))
    found = inventory(store, output.progress(batches, "Reading", 5)).as_json()
    if as_json:
        return output.document(found)
    for shape in found["shapes"]:
        markers = [f"{name} = {value}" for name, value in shape["markers"].items()]
        output.say(
            " · ".join(
                filter(
                    None, [f"{shape['threads']:,} threads", shape["graph"], *markers, f"such as {shape['examples'][0]}"]
                )
            )
        )
        for key, kind in shape["keys"].items():
            output.say(f"    {key}: {kind}")
    return output.say(f"{found['threads']:,} unfinished threads have {len(found['shapes']):,} shapes.")


@click.command(epilog=options.examples("fence threads.sqlite", "fence threads.sqlite --install --allow-writes"))
@options.source
@options.ledger
@click.option(
    "--install/--remove",
    default=None,
    help="Install the fence, or remove it. Without either option, nothing is changed.",
)
@_allow_writes
@options.as_json
def fence(source: str, install: bool | None, as_json: bool, **given: Any) -> None:
    """Show how a source is protected, or install or remove its fence.

    The fence is a trigger in the source's database. It refuses new checkpoints for a quarantined thread, and those of
    a run that began before a repair.
    """
    store = open_source(options.chosen_source(source, **given))
    from agentdebug.access.accounts import shell_user
    from checkpoints.production.quarantine import lifecycle as quarantines

    if install is not None:
        change, run = quarantines.change_fence(store.name, install, by=shell_user(), wake_worker=False)
        _execute_and_wait(run, change)
    found = quarantines.protection(store)
    levels = {"fence": "the database fence", "sdk": "the SDK, where the agent uses it", "detection": "detection only"}
    unused = " It has the fence, which only a source that allows writes can use." * (
        found["fence"] and not found["writes"]
    )
    return output.document(found) if as_json else output.say(f"Its protection is {levels[found['level']]}.{unused}")


COMMANDS = [prune, shapes, fence]
