"""The commands that list threads and add up their usage. They read the source itself, so they need no index."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from agentdebug.cli import fleet, options, output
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

_READING = "Reading threads"
_FEW_HEADS = 10 * fleet.FEW_THREADS  # a head is quickly read


class Wanted(NamedTuple):
    """The filters that a thread's head alone can answer."""

    status: str | None = None
    since: float = -inf
    until: float = inf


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
    wanted = Wanted(given["status"], since.timestamp() if since else -inf, until.timestamp() if until else inf)
    filtered = selection != Selection()
    listed: Iterator[dict[str, Any]]
    if filtered or details:
        thread_ids = store.thread_ids()[: None if filtered or wanted != Wanted() else limit]
        listed = chain.from_iterable(fleet.over(store, thread_ids, partial(_examined, wanted, selection), _READING))
    else:
        listed = map(thread_json, summaries(store, wanted, limit))
    found = islice(listed, limit)
    if as_json:
        output.document(found)
    elif filtered or details:
        output.table(("THREAD", "STATUS", "FINDINGS", "TOOLS", "TOKENS", "COST", "REQUEST"), map(_details, found))
    else:
        rows = ((t["thread_id"], t["status"], t["node"], t["checkpoint_count"], t["updated_at"][:19]) for t in found)
        output.table(("THREAD", "STATUS", "AT", "CHECKPOINTS", "UPDATED (UTC)"), rows)
    report_skipped(store)


def summaries(store: Store, wanted: Wanted, limit: int | None) -> Iterator["Summary"]:
    """Yields what the head tells of each of the newest threads that are wanted."""
    thread_ids = store.thread_ids()[: limit if wanted == Wanted() else None]
    batches = fleet.over(store, thread_ids, partial(_summarised, wanted), _READING, _FEW_HEADS)
    return islice(chain.from_iterable(batches), limit)


def _summarised(wanted: Wanted, store: Store, thread_ids: list[str]) -> list["Summary"]:
    from checkpoints.threads.index.heads import summarise

    with store.catalogue() as (catalogue, reader):
        found = summarise(catalogue, reader, thread_ids)
    return [t for t in found if wanted.since <= t.updated_at < wanted.until and wanted.status in (None, t.status)]


def _examined(wanted: Wanted, selection: "Selection", store: Store, thread_ids: list[str]) -> list[dict[str, Any]]:
    """Returns the JSON of each thread whose profile meets the filters."""
    from checkpoints.threads import examination, marks
    from checkpoints.threads.documents import thread_json
    from checkpoints.threads.index.profiles import profile_of

    found, still_open = [], examination.open_by_thread(store)
    for heads in batched(_summarised(wanted, store, thread_ids), examination.READ_TOGETHER):
        ids = [head.thread_id for head in heads]
        profiles = examination.examine(store, ids, still_open, lambda case: profile_of(case, to_store=False))
        marked = marks.latest(store, ids)
        for head in (head for head in heads if head.thread_id in profiles):
            (profile := profiles[head.thread_id]).take_mark(marked.get(head.thread_id))
            if selection.is_met_by(head.thread_id, set(profile.words()), profile.texts):
                found.append(thread_json(head) | profile.as_json())
    return found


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
    from checkpoints.threads.usage import totals

    gaps: list[str] = []

    def spent() -> Iterator["Spent"]:
        for calls, unread in fleet.over(store, fleet.chosen(store, thread), _spent, _READING):
            gaps.extend(unread)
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


def _spent(store: Store, thread_ids: list[str]) -> tuple[list["Spent"], list[str]]:
    """Returns the threads' calls to models, and a line for each thread that could not be read whole."""
    from checkpoints.threads import examination
    from checkpoints.threads.usage import totals

    spent: list[Spent] = []
    gaps: list[str] = []
    for batch in batched(thread_ids, examination.READ_TOGETHER):
        read = examination.examine(store, batch, None, lambda case: ([*totals.spent_in(case)], [*unreadable(case)]))
        for thread_id, (calls, unread) in read.items():
            spent += calls
            gaps += [f"{thread_id}: {finding.message}" for finding in unread[:1]]
    return spent, gaps


COMMANDS = [threads, usage]
