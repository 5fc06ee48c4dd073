"""Commands that read a store. They go to the store itself, so they need no server and no index."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from agentdebug import config
from agentdebug.cli import options, output
from agentdebug.cli.startup import start
from agentdebug.config import SourceConfig
from checkpoints.history.queries.summaries import line, shortened
from checkpoints.history.reader import Reader, batched
from checkpoints.history.steps import STATUSES
from checkpoints.sources.stores import Store

_BATCH = 500
_CAVEATS = {
    "reconstructed": "is reconstructed",
    "updates": "is shown as its updates, since its value takes --project",
    "incomplete": "is incomplete",
    "withheld": "is too large to compare",
}


def opened(source: SourceConfig) -> Store:
    Store(source).check()
    start()
    from checkpoints.threads.registry import store_named

    config.use_sources({**config.config().sources, source.name: source})
    return store_named(source.name)


@contextmanager
def _reading(source: SourceConfig, thread_id: str, reveal: bool) -> Iterator[Reader]:
    with (store := opened(source)).read() as reader:
        from agentdebug.access.accounts import shell_user
        from agentdebug.access.reads import note_read
        from checkpoints.threads import secrets

        reader.head(thread_id)
        if reveal:
            note_read(shell_user(), source.name, thread_id, reveal=True)
        with secrets.hiding(reader, store.identity, thread_id):
            yield reader


@click.command()
@options.source
@click.option("--status", type=click.Choice(STATUSES))
@click.option("--limit", type=click.IntRange(min=0))
@options.as_json
def threads(source: str, status: str | None, limit: int | None, as_json: bool, **given: Any) -> None:
    """List a source's threads, newest first."""
    found = listed(store := opened(options.chosen_source(source, **given)), status, limit)
    say_skipped(store)
    if as_json:
        return output.document(found)
    rows = [(t["thread_id"], t["status"], t["node"], t["checkpoint_count"], t["updated_at"][:19]) for t in found]
    return output.table(("THREAD", "STATUS", "AT", "CHECKPOINTS", "UPDATED (UTC)"), rows)


def say_skipped(store: Store) -> bool:
    """Whether threads are among what is skipped."""
    lines = store.skipped()
    for skipped in lines:
        click.echo(output.plain(skipped.text), err=True)
    return any(skipped.has_threads for skipped in lines)


def listed(store: Store, status: str | None, limit: int | None) -> list[dict[str, Any]]:
    from checkpoints.threads.documents import thread_json
    from checkpoints.threads.index.heads import summarise

    with store.catalogue() as (catalogue, _):
        thread_ids = catalogue.thread_ids()[: None if status else limit]
    found: list[dict[str, Any]] = []
    for batch in output.progress(list(batched(thread_ids, _BATCH)), "Reading threads", few=10):
        with store.catalogue() as (catalogue, reader):
            found += [
                thread_json(item) for item in summarise(catalogue, reader, batch) if status in (None, item.status)
            ]
        if limit is not None and len(found) >= limit:
            break
    return found[:limit]


@click.command()
@options.source
@click.argument("thread")
@click.option("--ns", default="", metavar="NAMESPACE", help="A subgraph's namespace.")
@click.option("--values", is_flag=True, help="Include each step's state.")
@options.project
@options.reveal
@options.as_json
def history(source: str, thread: str, ns: str, values: bool, reveal: bool, as_json: bool, **given: Any) -> None:
    """Show a thread's checkpoints, newest first."""
    with _reading(options.chosen_source(source, **given), thread, reveal) as reader:
        from checkpoints.threads import documents

        extent = reader.extent(thread, ns)
        headers = reader.ordered(thread, ns, None, extent.checkpoints, skewed=extent.skewed)
        entries = list(documents.history(reader, headers, values=values, reveal=reveal))
    if as_json:
        return output.document(entries)
    rows = [(e["step"], e["checkpoint_id"], e["source"], ", ".join(e["next"]), _remarks(e)) for e in entries]
    return output.table(("STEP", "CHECKPOINT", "SOURCE", "NEXT", ""), rows)


def _remarks(entry: dict[str, Any]) -> str:
    remarks = [f"{task['name']} raised {line(task['error'])}" for task in entry["tasks"] if task["error"]]
    remarks += [f"{task['name']} asked {line(question)}" for task in entry["tasks"] for question in task["interrupts"]]
    remarks += [f"{key} {_CAVEATS[caveat]}" for key, caveat in entry.get("caveats", {}).items()]
    return "; ".join(
        [*(shortened(remark, 200) for remark in remarks), *([line(entry["values"])] if "values" in entry else [])]
    )


@click.command()
@options.source
@click.argument("thread")
@click.argument("old", metavar="CHECKPOINT")
@click.argument("new", metavar="CHECKPOINT")
@options.project
@options.reveal
@options.as_json
def diff(source: str, thread: str, old: str, new: str, reveal: bool, as_json: bool, **given: Any) -> None:
    """Show what differs between two checkpoints of a thread."""
    with _reading(options.chosen_source(source, **given), thread, reveal) as reader:
        from checkpoints.threads.documents import changes_json

        difference = reader.states.between(reader.locate(thread, old), reader.locate(thread, new))
        changes = changes_json(difference, reveal=reveal)
    for key, caveat in [*difference.caveats.items(), *((key, "withheld") for key in difference.withheld)]:
        click.echo(output.plain(f"{key} {_CAVEATS[caveat]}."), err=True)
    if as_json:
        return output.document(changes)
    for change in changes:
        output.say(change["path"] or "(the whole state)")
        for sign, side in (("-", "old"), ("+", "new")):
            if side in change:
                output.say(f"  {sign} {line(change[side])}")
    return None if changes else output.say("The two states are equal.")


@click.command()
@options.source
@click.argument("thread", required=False)
@options.project
@options.ledger
@options.as_json
def doctor(source: str, thread: str | None, as_json: bool, **given: Any) -> None:
    """Say what is wrong with one thread, or with all. Exits with 1 if there is a problem, or threads were skipped."""
    store = opened(options.chosen_source(source, **given))
    from checkpoints.threads import examination

    with store.catalogue() as (catalogue, reader):
        thread_ids = catalogue.thread_ids() if thread is None else [reader.head(thread).header.ref.thread_id]
    findings = examination.diagnose_all(store, output.progress(thread_ids, "Examining threads", few=200))
    problems = sum(finding.severity == "problem" for finding in findings)
    if as_json:
        output.document([finding.as_json() for finding in findings])
    else:
        for finding in findings:
            output.say(f"{finding.at.thread_id}: {finding.severity}: {finding.message}")
            for text in (f"at {finding.at.id}", *finding.evidence, finding.advice):
                output.say(f"    {text}")
        output.say(f"Threads: {len(thread_ids):,}. Problems: {problems:,}. Notes: {len(findings) - problems:,}.")
    incomplete = thread is None and say_skipped(store)
    sys.exit(1 if problems or incomplete else 0)


COMMANDS = [threads, history, diff, doctor]
