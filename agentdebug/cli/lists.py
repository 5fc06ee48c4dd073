"""The commands that list threads and add up their usage. They read the source itself, so they need no index."""

import sys
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from math import inf
from typing import TYPE_CHECKING, Any

import click

from agentdebug.cli import options, output
from agentdebug.cli.threads import open_source, report_skipped
from agentdebug.core.errors import BadInput
from agentdebug.core.parsing import parse_end, parse_time
from checkpoints.doctor.contents import unreadable
from checkpoints.history.queries.summaries import shortened
from checkpoints.history.reader import batched
from checkpoints.history.steps import STATUSES
from checkpoints.sources.stores import Store

if TYPE_CHECKING:
    from checkpoints.threads.index.heads import Summary
    from checkpoints.threads.index.selection import Selection
    from checkpoints.threads.usage.totals import Spent

_BATCH = 500


@click.command(
    epilog=options.examples(
        "threads threads.sqlite --status failed --limit 20",
        "threads threads.sqlite --tool issue_refund --argument order_id=A-17",
        """threads threads.sqlite --text '"card was declined"' --since 7d""",
    )
)
@options.source
@click.option("--status", type=click.Choice(STATUSES), help="List only the threads that have this status.")
@click.option("--text", metavar="WORDS", help="List only the threads that hold these words. Quote a phrase.")
@click.option("--tool", metavar="NAME", help="List only the threads in which this tool was called.")
@click.option(
    "--argument",
    multiple=True,
    metavar="NAME=VALUE",
    help="List only the threads that have a tool call with this argument. You can repeat this option.",
)
@click.option("--node", metavar="NAME", help="List only the threads in which this node ran or is due, at any depth.")
@click.option("--at-node", metavar="NAME", help="List only the threads that stand at this node now, at any depth.")
@click.option(
    "--check", metavar="NAME", help="List only the threads in which this check of the doctor finds something."
)
@click.option(
    "--metadata",
    multiple=True,
    metavar="NAME=VALUE",
    help="List only the threads that have this metadata. You can repeat this option.",
)
@click.option(
    "--since", metavar="WHEN", help="List only the threads that were active since then, as in 6h or 2026-03-01."
)
@click.option(
    "--until",
    metavar="WHEN",
    help="List only the threads that were last active before then. A date alone includes that whole day, in UTC.",
)
@click.option(
    "--details",
    is_flag=True,
    help="Also show each thread's request, tools, findings, tokens and cost. Any filter on its contents does so too.",
)
@click.option("--limit", type=click.IntRange(min=0), help="List at most this many threads. By default, all are listed.")
@options.as_json
def threads(source: str, limit: int | None, details: bool, as_json: bool, **given: Any) -> None:
    """List the threads of a source, newest first.

    SOURCE is a path, a URL, or the name of a source in agentdebug.toml.
    """
    store = open_source(options.chosen_source(source, schema=given["schema"]))
    from checkpoints.threads.documents import thread_json
    from checkpoints.threads.index.selection import Selection

    text, ran, at, tool, check = ((given[name] or "").strip() for name in ("text", "node", "at_node", "tool", "check"))
    metadata, argument = list(given["metadata"]), list(given["argument"])
    selection = Selection(q=text, ran=ran, node=at, tool=tool, check=check, metadata=metadata, argument=argument)
    selection.labels()  # refuses a wrong filter before anything is read
    since, until = parse_time(given["since"] or "", "--since"), parse_end(given["until"] or "", "--until")
    filtered = selection != Selection()
    heads = summaries(store, given["status"], since, None if filtered else limit, until)
    listed = _examined(store, heads, selection) if filtered or details else map(thread_json, heads)
    found = list(islice(listed, limit))
    report_skipped(store)
    if as_json:
        return output.document(found)
    if filtered or details:
        return output.table(
            ("THREAD", "STATUS", "FINDINGS", "TOOLS", "TOKENS", "COST", "REQUEST"), map(_details, found)
        )
    rows = [(t["thread_id"], t["status"], t["node"], t["checkpoint_count"], t["updated_at"][:19]) for t in found]
    return output.table(("THREAD", "STATUS", "AT", "CHECKPOINTS", "UPDATED (UTC)"), rows)


def summaries(
    store: Store, status: str | None, since: datetime | None, limit: int | None, until: datetime | None = None
) -> Iterator["Summary"]:
    """Yields what the head tells of each of the newest threads that have the status and were last active then."""
    from checkpoints.threads.index.heads import summarise

    with store.catalogue() as (catalogue, _):
        thread_ids = catalogue.thread_ids()[: None if status or since or until else limit]

    def every() -> Iterator["Summary"]:
        for batch in output.progress(list(batched(thread_ids, _BATCH)), "Reading threads", few=10):
            with store.catalogue() as (catalogue, reader):
                found = summarise(catalogue, reader, batch)
            yield from found

    start, end = since.timestamp() if since else -inf, until.timestamp() if until else inf
    in_time = (thread for thread in every() if start <= thread.updated_at < end)
    return islice((thread for thread in in_time if status in (None, thread.status)), limit)


def _examined(store: Store, heads: Iterator["Summary"], selection: "Selection") -> Iterator[dict[str, Any]]:
    """Yields the JSON of each thread whose profile meets the filters."""
    from checkpoints.threads import examination, marks
    from checkpoints.threads.documents import thread_json
    from checkpoints.threads.index.profiles import profile_of

    still_open = examination.open_by_thread(store)
    while batch := {item.thread_id: item for item in islice(heads, examination.READ_TOGETHER)}:
        profiles = examination.examine(store, list(batch), still_open, lambda case: profile_of(case, to_store=False))
        marked = marks.latest(store, list(batch))
        for thread_id in (thread_id for thread_id in batch if thread_id in profiles):
            (profile := profiles[thread_id]).take_mark(marked.get(thread_id))
            if selection.is_met_by(thread_id, set(profile.words()), profile.texts):
                yield thread_json(batch[thread_id]) | profile.as_json()


def _details(thread: dict[str, Any]) -> tuple[Any, ...]:
    from checkpoints.threads.usage.totals import Total

    used = Total.from_json(thread["usage"])
    findings, tools = ", ".join(found["check"] for found in thread["findings"]), ", ".join(thread["tools"])
    spent = (f"{used.tokens:,}", used.cost) if used.calls else ("", "")
    return (
        thread["thread_id"],
        thread["status"],
        findings,
        shortened(tools, 50),
        *spent,
        shortened(thread["request"] or "", 80),
    )


@click.command(epilog=options.examples("usage threads.sqlite --by model", "usage threads.sqlite support-7 --by step"))
@options.source
@click.argument("thread", required=False)
@click.option(
    "--by",
    type=click.Choice(("thread", "model", "node", "graph", "day", "step")),
    default="thread",
    show_default=True,
    help="Add up by this. Steps need a THREAD.",
)
@options.as_json
def usage(source: str, thread: str | None, by: str, as_json: bool, **given: Any) -> None:
    """Show the tokens and the cost of one thread, or of all of them.

    Subagents are included. A model without a known price has no cost. The command exits with 1 if it could not read
    everything, as the totals may then be too low.
    """
    if by == "step" and thread is None:
        raise BadInput("Steps belong to one thread. Name it, as in: agentdebug usage SOURCE THREAD --by step")
    store = open_source(options.chosen_source(source, **given))
    from checkpoints.threads import examination
    from checkpoints.threads.usage import totals

    with store.catalogue() as (catalogue, reader):
        thread_ids = catalogue.thread_ids() if thread is None else [reader.head(thread).header.ref.thread_id]
    gaps: list[str] = []

    def spent() -> Iterator["Spent"]:
        for batch in output.progress(list(batched(thread_ids, examination.READ_TOGETHER)), "Reading threads", few=10):
            read = examination.examine(store, batch, None, lambda case: ([*totals.spent_in(case)], [*unreadable(case)]))
            for thread_id, (calls, unread) in read.items():
                gaps.extend(f"{thread_id}: {finding.message}" for finding in unread[:1])
                yield from calls

    rows = totals.grouped(spent(), by)
    if as_json:
        output.document(totals.as_json(rows))
    else:
        rows += [("all", sum((total for _, total in rows), totals.Total()))] * (len(rows) != 1)
        cells = [
            (key, *(f"{count:,}" for count in (t.calls, t.input_tokens, t.cached_tokens, t.output_tokens)), t.cost)
            for key, t in rows
        ]
        output.table((by.upper(), "CALLS", "INPUT", "OF THOSE CACHED", "OUTPUT", "COST"), cells)
    if gaps:
        click.echo(output.plain(f"Threads that were not counted whole: {len(gaps):,}. {gaps[0]}"), err=True)
    sys.exit(1 if (thread is None and report_skipped(store)) or gaps else 0)


COMMANDS = [threads, usage]
