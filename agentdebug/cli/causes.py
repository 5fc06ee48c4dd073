"""The commands that look for a cause by reading: show, blame, trace and why. They need no server and no index."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from agentdebug.cli import options, output
from agentdebug.cli.threads import open_source, reading
from agentdebug.config import SourceConfig
from agentdebug.core.errors import NotFound
from agentdebug.masking import mask
from checkpoints.doctor.case import Case
from checkpoints.history.paths import parse_path
from checkpoints.history.queries.summaries import line, shortened
from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import Ref
from checkpoints.history.values import Path, Value
from checkpoints.sources.base.protocols import Source

_FLAGS = {"step": "--step {}", "start": "--from {}", "budget": "--budget 0"}


def _unmasked(value: Value, _: Path) -> Value:
    return value


@contextmanager
def _reading(source: SourceConfig, thread: str, reveal: bool) -> Iterator[tuple[Source, Reader]]:
    """Opens a thread of the source, or a fork of one."""
    store = open_source(source) if thread.startswith("fork-") else None
    if store:
        from agentdebug.access import places
        from agentdebug.access.accounts import shell_user
        from agentdebug.access.reads import note_read
        from checkpoints.forks.models import Fork
        from checkpoints.forks.sandbox import Sandbox

        if fork := Fork.objects.filter(pk=thread, source=store.name).first():
            with store.read() as reader:  # every file has the same name as a source, and only its own has the secrets
                if not (fork.parent_id or reader.rows.headers([Ref(fork.thread_id, fork.ns, fork.checkpoint_id)])):
                    raise NotFound(f"This source lacks the step that {fork.pk} copies. Name the source that has it.")
                reader.head(fork.thread_id)
            sandbox = Sandbox(fork.pk)
            if reveal:
                note_read(shell_user(), sandbox.name, fork.pk, reveal=True)
            with places.hiding(places.Place(sandbox.name, fork.pk)), sandbox.read() as reader:
                yield sandbox, reader
            return
    with reading(source, thread, reveal) as opened:
        yield opened


@click.command(epilog=options.examples("show threads.sqlite support-7", "show threads.sqlite support-7 --step 3"))
@options.source
@click.argument("thread")
@click.option("--step", default="", metavar="N", help="Show only this step, with its texts at length.")
@click.option("--from", "start", default="", metavar="N", help="Show as much as fits from this step on.")
@click.option(
    "--budget",
    type=click.IntRange(min=0),
    metavar="CHARACTERS",
    help="Print at most this much: 8000 by default, and 50000 for one step. With 0, nothing is left out.",
)
@options.ledger
@options.reveal
@options.as_json
def show(
    source: str, thread: str, step: str, start: str, budget: int | None, reveal: bool, as_json: bool, **given: Any
) -> None:
    """Show a thread as a person would read it.

    It prints the findings and the operations, and then each turn with its calls and results. Each line begins with its
    step's number. What does not fit is left out, and a line says how to get it. THREAD may be a fork's id.
    """
    with _reading(options.chosen_source(source, **given), thread, reveal) as (store, reader):
        from checkpoints.threads import examination
        from checkpoints.threads.why import stories

        recorded, entries = examination.ledger_of(store, thread)
        case = Case(reader, thread, _unmasked if reveal else mask, entries)
        one, first = (reader.locate(thread, text) if text else None for text in (step, start))
        told = stories.story(case, store.name, recorded, step=one, start=first, budget=budget)
    if as_json:
        return output.document(told)
    for text in stories.as_lines(told, lambda what, number: _FLAGS[what].format(number), of_one_step=bool(step)):
        output.say(text)
    return None


@click.command(epilog=options.examples("blame threads.sqlite support-7 refund.cents"))
@options.source
@click.argument("thread")
@click.argument("path")
@click.option("--at", default="", metavar="CHECKPOINT", help="Look back from this checkpoint id or step number.")
@click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True, help="Show this many changes.")
@options.project
@options.reveal
@options.as_json
def blame(source: str, thread: str, path: str, at: str, limit: int, reveal: bool, as_json: bool, **given: Any) -> None:
    """Show each step that changed a value, and the node that wrote it, newest first.

    PATH names the value in the state, as in refund.cents or 'messages[2].content'.
    """
    keys = parse_path(path)
    with _reading(options.chosen_source(source, **given), thread, reveal) as (_, reader):
        from checkpoints.threads import documents

        ref = reader.locate(thread, at) if at else reader.head(thread).header.ref
        if not (found := documents.revisions(reader, ref, keys, limit + 1, reveal=reveal)):
            known = ", ".join(documents.label_of((key,)) for key in reader.states.at(ref, max_bytes=0).channels)
            raise NotFound(f"No step up to this one has {documents.label_of(keys)}. The state's keys are: {known}.")
    if len(found) > limit:
        click.echo("Earlier changes are left out. Raise --limit to see them.", err=True)
    if as_json:
        return output.document(found[:limit])
    rows = [
        (
            revision["step"],
            ", ".join(revision["nodes"]).replace("__start__", "input") or "an edit, or not on record",
            *(shortened(line(revision[side]), 200) if side in revision else "" for side in ("old", "new")),
        )
        for revision in found[:limit]
    ]
    return output.table(("STEP", "WRITTEN BY", "OLD", "NEW"), rows)


@click.command(
    epilog=options.examples(
        "trace threads.sqlite support-7 --step 3", "trace threads.sqlite support-7 --path refund.cents"
    )
)
@options.source
@click.argument("thread")
@click.option("--step", default="", metavar="N", help="Trace only the calls of this step.")
@click.option(
    "--path", default="", help="Trace this value of the state instead, at --step or at the end. Also show what used it."
)
@options.reveal
@options.as_json
def trace(source: str, thread: str, step: str, path: str, reveal: bool, as_json: bool, **given: Any) -> None:
    """Show where each argument of each tool call came from.

    That is the user's words, a tool's result, the system prompt, a node's write, or nowhere. A number or a date counts
    also where it was written another way.
    """
    keys = parse_path(path) if path else ()
    with _reading(options.chosen_source(source, **given), thread, reveal) as (_, reader):
        from checkpoints.threads.why.traces import Traces

        case = Case(reader, thread, _unmasked if reveal else mask)
        found = Traces.asked(case, reader.locate(thread, step) if step else None, keys)
    if as_json:
        return output.document(found)
    heading = None
    for entry in found:
        inside = " of a subgraph" if entry["namespace"] else ""
        if heading != (heading := f"Step {entry['step']}{inside}: {entry['tool'] or entry['stands_in']}"):
            output.say(heading)
        origin = "" if entry.get("is_source") else f" comes from {entry['comes_from']}"
        output.say(f"  {entry['path']} = {shortened(line(entry['value']), 100)}{origin}")
        for label, mentions in (("back", entry["origins"]), ("used", entry["uses"])) if path else ():
            for it in mentions:
                where = f"step {it['step']}, {it['source']}{', ' * bool(it['path'])}{it['path']}"
                output.say(f"    {label}: {where}: {shortened(''.join(it['excerpt']), 200)}")
    if not found:
        output.say(
            "It is empty."
            if path
            else f"No model's tool call has arguments {'at this step' if step else 'in this thread'}."
            " To trace another value, such as an activity's result, give --path."
        )
    return None


@click.command(
    epilog=options.examples(
        "why threads.sqlite support-7", "why threads.sqlite support-7 --same task_id --good reward=1 --effect 'book_*'"
    )
)
@options.source
@click.argument("thread")
@click.option(
    "--same",
    default="",
    metavar="METADATA_NAME",
    help="Compare with threads that have the same value of this metadata. By default, similar threads are taken.",
)
@click.option(
    "--good",
    default="",
    metavar="NAME=VALUE",
    help="Take the threads with this metadata as good, beside those that a person marked as good.",
)
@click.option(
    "--effect",
    "effects",
    multiple=True,
    metavar="TOOL_GLOB",
    help="Count the calls of these tools as effects, beside the ledger's operations. You can repeat this option.",
)
@options.project
@options.ledger
@options.as_json
def why(source: str, thread: str, same: str, good: str, effects: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Compare a thread with good threads of the same kind, and rank the suspects.

    A suspect is an effect that differs, an effect that is missing, a finding of the doctor, or a value from nowhere.
    """
    with reading(options.chosen_source(source, **given), thread, False) as (store, reader):
        from agentdebug.access.accounts import shell_user
        from checkpoints.threads import examination
        from checkpoints.threads.why import explanations

        recorded, entries = examination.ledger_of(store, thread)
        case = Case(reader, thread, mask, entries)
        if not store.capabilities.fork:
            examination.against_code(store, iter([thread]), lambda _, report: setattr(case, "code", report))
        criteria = explanations.criteria_for(store, same, good, effects)
        found = explanations.explain(store, case, recorded, criteria, by=shell_user(), use_index=False).as_json()
    if as_json:
        return output.document(found)
    output.say(found["summary"])
    for number, suspect in enumerate(found["suspects"], 1):
        output.say(
            f"{number}. Step {suspect['step']}{' of a subgraph' * bool(suspect['namespace'])}: {suspect['message']}"
        )
        for text in (*suspect["evidence"], *([f"at {suspect['path']}"] if suspect["path"] else [])):
            output.say(f"    {text}")
    for text in (
        *found["notes"],
        *([f"Compared with: {', '.join(found['compared_with'])}."] * bool(found["compared_with"])),
    ):
        output.say(text)
    return None


COMMANDS = [show, blame, trace, why]
