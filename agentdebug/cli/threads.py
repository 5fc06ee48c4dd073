"""The commands that read what a thread did. They read the source itself, so they need no server and no index."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
import msgspec

from agentdebug import config
from agentdebug.cli import options, output
from agentdebug.cli.startup import start
from agentdebug.config import SourceConfig
from agentdebug.core.errors import NotFound
from agentdebug.masking import mask, repeats
from checkpoints.doctor.case import WRITE_BYTES, Case
from checkpoints.history.queries.summaries import line, shortened
from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import Header
from checkpoints.history.subgraphs import Subgraphs
from checkpoints.sources.stores import Store

_PORTION_BYTES = 2**24
_CAVEATS = {
    "reconstructed": "is reconstructed",
    "updates": "is shown as its updates, since its value takes --project",
    "incomplete": "is incomplete",
    "withheld": "is too large to compare",
}


def open_source(source: SourceConfig) -> Store:
    """Checks that the source can be read, starts Django, and registers the source under its name."""
    Store(source).check()
    start()
    from checkpoints.threads.registry import store_named

    config.use_sources({**config.config().sources, source.name: source})
    return store_named(source.name)


@contextmanager
def reading(source: SourceConfig, thread_id: str, reveal: bool) -> Iterator[tuple[Store, Reader]]:
    """Opens a thread for reading, with its secrets known to the masking. A reveal is written to the audit log."""
    with (store := open_source(source)).read() as reader:
        from agentdebug.access.accounts import shell_user
        from agentdebug.access.reads import note_read
        from checkpoints.threads import secrets

        reader.head(thread_id)
        if reveal:
            note_read(shell_user(), source.name, thread_id, reveal=True)
        with secrets.hiding(reader, store.identity, thread_id):
            yield store, reader


def report_skipped(store: Store) -> bool:
    """Prints what could not be read of the source, and returns whether that includes threads."""
    lines = store.skipped()
    for skipped in lines:
        click.echo(output.plain(skipped.text), err=True)
    return any(skipped.has_threads for skipped in lines)


@click.command(epilog=options.examples("history threads.sqlite support-7 --values"))
@options.source
@click.argument("thread")
@click.option(
    "--ns",
    default="",
    metavar="NAMESPACE",
    help="Show the subgraph that has this namespace, instead of the root graph.",
)
@click.option("--values", is_flag=True, help="Also show the state at each checkpoint.")
@options.project
@options.reveal
@options.as_json
def history(source: str, thread: str, ns: str, values: bool, reveal: bool, as_json: bool, **given: Any) -> None:
    """Show the checkpoints of a thread, newest first.

    THREAD is the thread's id. Each line says what made the checkpoint, which nodes were due next, and what they raised
    or asked. To read the conversation, use `agentdebug show`.
    """
    with reading(options.chosen_source(source, **given), thread, reveal) as (store, reader):
        from checkpoints.threads import documents
        from checkpoints.threads.usage import totals

        extent = reader.extent(thread, ns)
        headers = reader.ordered(thread, ns, None, extent.checkpoints, skewed=extent.skewed)
        entries = [] if values and as_json else list(documents.history(reader, headers, values=False, reveal=reveal))
        used = totals.by_checkpoint(Case(reader, thread, mask), ns)
        done = {} if as_json else _what_was_done(reader, headers)
    steps = (
        entry | ({"usage": used[header.ref.id].as_json()} if header.ref.id in used else {})
        for header, entry in zip(headers, _with_values(store, headers, reveal) if values else entries, strict=True)
    )
    if as_json:
        return output.document(steps)
    rows = [
        (e["step"], e["checkpoint_id"], e["source"], ", ".join(e["next"]), done[header.ref.id])
        for header, e in zip(headers, entries, strict=True)
    ]
    return output.table(("STEP", "CHECKPOINT", "SOURCE", "NEXT", "WHAT HAPPENED"), rows, map(_remarks, steps))


def _with_values(store: Store, headers: list[Header], reveal: bool) -> Iterator[dict[str, Any]]:
    """Yields each step with its state.

    The source is opened for a portion at a time, and is closed while that is printed. A pager can wait for hours, and
    an open transaction would be in the agent's way.
    """
    from checkpoints.threads import documents, secrets
    from checkpoints.threads.masked_states import MaskedStates

    thread_id, ns, _ = headers[0].ref
    states, hidden = MaskedStates(), frozenset[str]()
    while headers:
        portion, size = [], 0
        with store.read() as reader:
            if not reader.rows.links(thread_id, ns).keys() >= {header.ref.id for header in headers}:
                raise NotFound("Checkpoints of this thread were deleted while it was printed. Run the command again.")
            if not reveal and (found := secrets.of_thread(reader, store.identity, thread_id)) != hidden:
                states, hidden = MaskedStates(), found
            with repeats.hiding(hidden.copy):
                for entry in documents.history(reader, headers, values=True, reveal=reveal, states=states):
                    portion.append(entry)
                    if (size := size + len(msgspec.json.encode(entry))) > _PORTION_BYTES:
                        break
        yield from portion
        headers = headers[len(portion) :]


def _what_was_done(reader: Reader, headers: list[Header]) -> dict[str, str]:
    """Returns the timeline's line for each checkpoint, by its id."""
    from checkpoints.threads.debugger.timeline import Timeline

    steps = {step.id: step for step in reader.steps(headers, WRITE_BYTES)}
    timeline = Timeline(reader, Subgraphs(reader, headers[0].ref.thread_id), ())
    rows = {id_: timeline.made(step, steps.get(step.header.parent_id or "")) for id_, step in steps.items()}
    return {
        id_: shortened(f"{row.title}: {row.summary}", 100) if row.summary else row.title for id_, row in rows.items()
    }


def _remarks(entry: dict[str, Any]) -> str:
    remarks = [f"{task['name']} raised {line(task['error'])}" for task in entry["tasks"] if task["error"]]
    remarks += [f"{task['name']} asked {line(question)}" for task in entry["tasks"] for question in task["interrupts"]]
    remarks += [f"{key} {_CAVEATS[caveat]}" for key, caveat in entry.get("caveats", {}).items()]
    remarks += [f"{used['input_tokens'] + used['output_tokens']:,} tokens"] if (used := entry.get("usage")) else []
    return "; ".join(
        [*(shortened(remark, 200) for remark in remarks), *([line(entry["values"])] if "values" in entry else [])]
    )


@click.command(epilog=options.examples("diff threads.sqlite support-7 2 3"))
@options.source
@click.argument("thread")
@click.argument("old", metavar="CHECKPOINT")
@click.argument("new", metavar="CHECKPOINT")
@options.project
@options.reveal
@options.as_json
def diff(source: str, thread: str, old: str, new: str, reveal: bool, as_json: bool, **given: Any) -> None:
    """Show how the state differs between two checkpoints of a thread.

    Each CHECKPOINT is a checkpoint's id or a step's number. Give the older checkpoint first.
    """
    with reading(options.chosen_source(source, **given), thread, reveal) as (_, reader):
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


COMMANDS = [history, diff]
