"""The commands that run the agent's code in the sandbox: fork, replay, test and drill."""

import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import click

from agentdebug.cli import options, output
from agentdebug.cli.lists import Wanted, summaries
from agentdebug.cli.startup import start
from agentdebug.cli.threads import open_source
from agentdebug.config import LiveConfig, SourceConfig
from agentdebug.core.errors import BadInput
from agentdebug.core.files import read_text
from agentdebug.core.parsing import parse_json
from checkpoints.history.paths import format_path, read_path
from checkpoints.history.queries.summaries import line, shortened
from checkpoints.history.steps import STATUSES


@click.command(
    epilog=options.examples(
        "fork threads.sqlite support-7 --project ../agent --at 3 --set refund.cents=4200",
        "fork threads.sqlite support-7 --project ../agent --fake 'issue_refund=\"ok\"'",
    )
)
@options.source
@click.argument("thread")
@options.project
@click.option(
    "--at",
    default="",
    metavar="CHECKPOINT",
    help="Start at this checkpoint id or step number. The default is the thread's newest checkpoint.",
)
@options.base
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="PATH=JSON",
    help="Change a value of the state before the fork runs. You can repeat this option.",
)
@click.option(
    "--as-node", default="", metavar="NODE", help="Choose the next nodes again, as if this node had just run."
)
@click.option(
    "--fake",
    "fakes",
    multiple=True,
    metavar="TOOL=JSON",
    help="Answer calls of this tool with this result. You can repeat this option.",
)
@click.option(
    "--fake-set", default="", metavar="NAME", help="Use the fakes that were saved for the project under this name."
)
@click.option("--live", is_flag=True, help="Ask the configured model where the recording has no answer.")
@click.option(
    "--follow", is_flag=True, help="Also give the fork the thread's later turns and its answers to interrupts."
)
@click.option(
    "--memory",
    multiple=True,
    metavar="NAMESPACE",
    help="Copy this namespace of long-term memory into the fork, or * for all. You can repeat this option.",
)
@options.memory_url
@options.reveal
@options.as_json
def fork(
    source: str,
    thread: str,
    at: str,
    base: str,
    settings: tuple[str, ...],
    as_node: str,
    fakes: tuple[str, ...],
    fake_set: str,
    live: bool,
    follow: bool,
    memory: tuple[str, ...],
    reveal: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Run a copy of a thread in the sandbox, from one of its steps.

    Nothing real is touched. Tools and models are answered by your fakes, or by what the thread recorded. The command
    exits with 1 if the fork fails.
    """
    values, faked = dict(map(_parse_setting, settings)), dict(map(parse_fake, fakes))
    store = open_source(options.chosen_source(source, **given))
    from agentdebug.access import places
    from agentdebug.access.accounts import shell_user
    from agentdebug.access.places import Place
    from agentdebug.access.reads import note_read
    from agentdebug.masking import mask
    from agentdebug.runs.execution import execute
    from checkpoints.forks import lifecycle as forks
    from checkpoints.forks.inputs import fork_store
    from checkpoints.forks.sandbox import Sandbox

    user = shell_user()
    asked = forks.Experiment(
        at, values, as_node, faked, fake_set, follow, live={} if live else None, memory=memory, base=base
    )
    with places.hiding(Place(store.name, thread), at_once=True):
        made, run = forks.create(store.name, thread, asked, by=user, wake_worker=False)
    execute(run.pk)
    sandbox = Sandbox(made.pk)
    if sandbox.fork.state in ("refused", "queued", "running"):
        raise BadInput(
            sandbox.fork.message
            or "The fork did not finish, because the source or agentdebug's database did not answer. Try again."
        )
    with sandbox.read() as reader:
        state = reader.states.at(reader.head(made.pk).header.ref).values
    if reveal:
        note_read(user, store.name, thread, reveal=True)
    with places.hiding(Place(sandbox.name, made.pk)):
        report = forks.describe(sandbox.fork)
        report |= {"values": state if reveal else mask(state), "memory_writes": fork_store.changes(sandbox.fork)}
    report |= {"fork_id": report.pop("id"), "outcome": report.pop("state")}
    report["expires_at"] = report["expires_at"].isoformat()
    if as_json:
        output.document(report)
    else:
        _print_fork(report)
    sys.exit(1 if report["outcome"] == "failed" else 0)


def _parse_setting(text: str) -> tuple[str, Any]:
    path, rest = read_path(text)
    if not path or not rest.lstrip().startswith("="):
        raise BadInput("Write --set as PATH=JSON, such as refund.cents=4200 or 'phase=\"done\"'.")
    return format_path(path), parse_json(rest.lstrip()[1:], f"The value for {format_path(path)}")


def parse_fake(text: str) -> tuple[str, Any]:
    tool, equals, result = text.partition("=")
    if not tool or not equals:
        raise BadInput("Write --fake as TOOL=JSON, such as 'issue_refund=\"ok\"'.")
    return tool, parse_json(result, f"The result of {tool}")


_ANSWERS = {"inferred": "inferred", "code": "ran its own code"}


def _print_fork(report: dict[str, Any]) -> None:
    for path in (edit["path"] for edit in report["edits"] if edit["kind"] == "added"):
        output.say(f"The state had no {path}, so the edit added it.")
    for step in report["steps"]:
        calls = [f"{call['name']} {_ANSWERS.get(call['answer'], 'from ' + call['answer'])}" for call in step["calls"]]
        remarks = ", ".join([*calls, *(f"blocked: {attempt}" for attempt in step["blocked"])])
        output.say(f"{' > '.join(step['path'])}: {step['how']}" + (f" ({remarks})" if remarks else ""))
    for write in report["memory_writes"]:
        what = "deleted" if write["deleted"] else f"= {shortened(line(write['value']), 200)}"
        output.say(f"In its own Store: {write['namespace']} / {write['key']} {what}")
    for finding in report["findings"]:
        output.say(finding["text"])
        _print_diff(finding["diff"])
    for ask in report["asks"]:
        what = "its own result" if ask["kind"] == "node" else f"the {ask['kind']} {ask['name']}"
        output.say(
            f"{ask['node']} needs an answer for {what}: {shortened(line(ask['request']), 300)} {ask['why']}".strip()
        )
    for tool in report["unused_fakes"]:
        output.say(f"The fake for {tool} was never used.")
    if found := report["divergence"]:
        output.say(f"It first differs from the source at step {found['step']}. {found['text']}")
    if report["message"]:
        output.say(report["message"])
    if report["base"]:
        output.say(f"Graph: {report['graph']}. Base: {report['base']}.")
    likeness = {True: "the same as", False: "different from", None: "not known to be the same as"}[
        report["same_as_source"]
    ]
    output.say(
        f"{report['fork_id']}: {report['outcome']}, {likeness} the source. Containment: {report['containment']}."
    )


def _print_diff(diff: str) -> None:
    for text in filter(None, diff.split("\n")):
        output.say(f"    {text}")


@click.command(epilog=options.examples("replay threads.sqlite --project ../agent --status interrupted --limit 500"))
@options.source
@options.project
@options.base
@click.option(
    "--thread", "named", multiple=True, metavar="ID", help="Replay only this thread. You can repeat this option."
)
@click.option("--status", type=click.Choice(STATUSES), help="Replay only the threads that have this status.")
@click.option(
    "--limit",
    type=click.IntRange(min=0),
    help="Replay only this many of the newest threads. By default, all are replayed.",
)
@click.option("--live", is_flag=True, help="Ask the configured model where a request has changed.")
@options.as_json
def replay(
    source: str,
    base: str,
    named: tuple[str, ...],
    status: str | None,
    limit: int | None,
    live: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Run threads again under today's code, to see what has changed.

    Each thread runs in the sandbox, and is compared with what really happened. The command exits with 0 only if every
    thread is the same.
    """
    if named and (status or limit is not None):
        raise BadInput("--thread cannot go with --status or --limit. Either name the threads or filter them.")
    store = open_source(options.chosen_source(source, **given))
    from agentdebug.access.accounts import shell_user
    from agentdebug.runs.execution import execute
    from checkpoints.forks.replays import lifecycle as replays
    from checkpoints.forks.replays.verdicts import VERDICTS

    thread_ids = replays.existing(store.name, named) or [t.thread_id for t in summaries(store, Wanted(status), limit)]
    made, runs = replays.create(
        store.name, thread_ids, by=shell_user(), base=base, live=live, lanes=os.cpu_count() or 1, wake_worker=False
    )
    lanes = [threading.Thread(target=execute, args=[run.pk], daemon=True) for run in runs]
    for lane in lanes:
        lane.start()
    for done in output.progress(range(len(thread_ids)), "Replaying threads", few=10):
        while any(lane.is_alive() for lane in lanes) and len(thread_ids) - replays.counts(made).get("", 0) <= done:
            time.sleep(0.2)
    for lane in lanes:
        lane.join()
    made.refresh_from_db()
    if made.state != "finished":
        raise BadInput(
            made.message
            or "The replay did not finish, because the source or agentdebug's database did not answer. Try again."
        )
    results, counts = replays.results(made), replays.counts(made)
    if as_json:
        output.document(results)
    else:
        _print_replay(results, replays.causes(made), replays.bases(made))
        output.say(", ".join(f"{verdict}: {counts.get(verdict, 0)}" for verdict in VERDICTS))
    sys.exit(1 if counts.keys() - {"same"} else 0)


def _print_replay(results: list[dict[str, Any]], causes: list[dict[str, Any]], bases: list[dict[str, Any]]) -> None:
    """Prints each thread's verdict, then each cause with the diff of its first thread, then the bases used."""

    def threads(count: int) -> str:
        return f"{count:,} thread{'s' * (count != 1)}"

    output.table(("THREAD", "VERDICT", ""), [(r["thread_id"], r["verdict"], r["detail"]) for r in results])
    output.say()
    for group in causes:
        output.say(f"{threads(group['threads'])}: {group['cause']} ({group['verdict']})")
        _print_diff(next((r["diff"] for r in results if r["diff"] and r["cause"] == group["cause"]), ""))
    for used in bases:
        graph = f" of the graph {used['graph']}" if used["graph"] else ""
        output.say(f"Base of {threads(used['threads'])}{graph}: {used['base']}.")


@click.command("test", epilog=options.examples("test refund.json --project ../agent"))
@click.argument("file", type=click.Path(path_type=Path))
@options.project
@options.base
def exported(file: Path, base: str, **given: Any) -> None:
    """Run a fork that was exported as a test.

    FILE is the exported test. The project is the current folder, unless you give --project. The command exits with 1
    if the agent does not do what the file expects.
    """
    text = read_text(file)
    source = _source_for_project(given["project"] or ".", given)
    start()
    from checkpoints.forks.exports import exported_tests

    case = exported_tests.read_case(text, str(file))
    saved, sandbox = case["sandbox"], source.sandbox
    sandbox.env, sandbox.configurable = (
        {**saved["env"], **sandbox.env},
        {**saved["configurable"], **sandbox.configurable},
    )
    sandbox.context = sandbox.context or saved["context"]
    found = exported_tests.failures(case, source, base)
    for failure in found or ["It does what the file expects."]:
        output.say(failure)
    sys.exit(1 if found else 0)


def _source_for_project(folder: str, given: dict[str, Any]) -> SourceConfig:
    """Returns the config of a source that has a project and no database, for commands that read no thread."""
    return options.with_options(
        SourceConfig(url=os.devnull, folder=os.getcwd(), literal=True), **{**given, "project": folder}
    )


@click.command(
    epilog=options.examples('drill ../agent --input \'{"messages": [["user", "Refund A-1"]]}\' --effect send_email')
)
@click.argument("folder", required=False, metavar="[DIR]")
@options.project
@click.option("--input", "given_input", required=True, metavar="JSON", help="Invoke the graph with this input.")
@click.option(
    "--effect",
    "effects",
    multiple=True,
    metavar="TOOL",
    help="Also drill this tool, which has a side effect that the ledger does not guard. You can repeat this option.",
)
@click.option(
    "--fake",
    "fakes",
    multiple=True,
    metavar="TOOL=JSON",
    help="Have the stand-in for this side effect return this result. You can repeat this option.",
)
@click.option(
    "--answer", default="true", show_default=True, metavar="JSON", help="Answer every interrupt with this value."
)
@click.option(
    "--durability",
    type=click.Choice(["sync", "async", "exit"]),
    default="async",
    show_default=True,
    help="Run the graph in this durability mode, which says when LangGraph saves checkpoints.",
)
@click.option(
    "--model-url",
    default="",
    metavar="URL",
    help="Let the agent call the model at this address. Put the model's key in AGENTDEBUG_MODEL_KEY.",
)
@options.as_json
def drill(
    folder: str | None,
    given_input: str,
    effects: tuple[str, ...],
    fakes: tuple[str, ...],
    answer: str,
    durability: str,
    model_url: str,
    as_json: bool,
    **given: Any,
) -> None:
    """Check that a crash neither loses nor repeats a side effect.

    The agent runs in the sandbox, where it is killed before and after each side effect, and then resumed. DIR is the
    folder of the agent's code, and is the current folder by default. The command exits with 1 if a side effect is lost
    or done twice.
    """
    source = _source_for_project(folder or given["project"] or ".", given)
    source.sandbox.live = LiveConfig(model_url, os.environ.get("AGENTDEBUG_MODEL_KEY", ""), max_calls=100)
    typed = parse_json(given_input, "--input"), effects, dict(map(parse_fake, fakes)), parse_json(answer, "--answer")
    start()
    from checkpoints.forks import drills

    exercise = drills.Drill(source, *typed, durability)
    expected = exercise.clean_run()
    results = [
        exercise.crash(expected, *crash) for crash in output.progress(list(drills.crashes(expected)), "Crashing", few=6)
    ]
    if as_json:
        output.document(results)
    else:
        rows = [
            (f"{r['number']}. {r['effect']}", r["point"], r["outcome"], ", ".join(r["duplicated"]) or r["detail"])
            for r in results
        ]
        output.table(("EFFECT", "KILLED", "OUTCOME", ""), rows)
    sys.exit(1 if any(result["outcome"] in ("duplicate", "lost") for result in results) else 0)


COMMANDS = [fork, replay, exported, drill]
