"""The commands that use the sandbox."""

import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import click

from agentdebug.cli import options, output
from agentdebug.cli.startup import start
from agentdebug.cli.threads import listed, opened
from agentdebug.config import LiveConfig, SourceConfig
from agentdebug.core.errors import BadInput
from agentdebug.core.files import read_text
from agentdebug.core.parsing import parse_json
from checkpoints.history.paths import format_path, read_path
from checkpoints.history.queries.summaries import line, shortened
from checkpoints.history.steps import STATUSES


@click.command()
@options.source
@click.argument("thread")
@options.project
@click.option("--at", default="", metavar="CHECKPOINT", help="Its id, or its step's number. Default: the head.")
@options.base
@click.option("--set", "settings", multiple=True, metavar="PATH=JSON", help="Change a value first.")
@click.option("--as-node", default="", metavar="NODE", help="Route again, as if this node had just run.")
@click.option("--fake", "fakes", multiple=True, metavar="TOOL=JSON", help="The result that a tool gives.")
@click.option("--fake-set", default="", metavar="NAME", help="A set of fakes that was saved for the project.")
@click.option("--live", is_flag=True, help="Ask the configured model where the recording has no answer.")
@click.option("--follow", is_flag=True, help="Also feed the source's later turns and answers.")
@click.option("--memory", multiple=True, metavar="NAMESPACE", help="Give it a copy of this long-term memory; * is all.")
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
    """Replay a thread from one of its steps in the sandbox, where nothing real is touched. Exits with 1 if it fails."""
    values, faked = dict(map(_setting, settings)), dict(map(_fake, fakes))
    store = opened(options.chosen_source(source, **given))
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
        raise BadInput(sandbox.fork.message or "The fork was cut short, as the source or our database did not answer.")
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
        _tell(report)
    sys.exit(1 if report["outcome"] == "failed" else 0)


def _setting(text: str) -> tuple[str, Any]:
    path, rest = read_path(text)
    if not path or not rest.lstrip().startswith("="):
        raise BadInput("Write --set as PATH=JSON, such as refund.cents=4200 or 'phase=\"done\"'.")
    return format_path(path), parse_json(rest.lstrip()[1:], f"The value for {format_path(path)}")


def _fake(text: str) -> tuple[str, Any]:
    tool, equals, result = text.partition("=")
    if not tool or not equals:
        raise BadInput("Write --fake as TOOL=JSON, such as 'issue_refund=\"ok\"'.")
    return tool, parse_json(result, f"The result of {tool}")


_ANSWERS = {"inferred": "inferred", "code": "ran its own code"}


def _tell(report: dict[str, Any]) -> None:
    for step in report["steps"]:
        calls = [f"{call['name']} {_ANSWERS.get(call['answer'], 'from ' + call['answer'])}" for call in step["calls"]]
        remarks = ", ".join([*calls, *(f"blocked: {attempt}" for attempt in step["blocked"])])
        output.say(f"{' > '.join(step['path'])}: {step['how']}" + (f" ({remarks})" if remarks else ""))
    for write in report["memory_writes"]:
        what = "deleted" if write["deleted"] else f"= {shortened(line(write['value']), 200)}"
        output.say(f"In its own Store: {write['namespace']} / {write['key']} {what}")
    for finding in report["findings"]:
        output.say(finding["text"])
        _say_diff(finding["diff"])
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


def _say_diff(diff: str) -> None:
    for text in filter(None, diff.split("\n")):
        output.say(f"    {text}")


@click.command()
@options.source
@options.project
@options.base
@click.option("--thread", "named", multiple=True, metavar="ID", help="Only this thread.")
@click.option("--status", type=click.Choice(STATUSES))
@click.option("--limit", type=click.IntRange(min=0), help="Only the newest threads. Default: all.")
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
    """Run threads again under today's code. Exits with 0 only if every thread is the same."""
    if named and (status or limit is not None):
        raise BadInput("Give either --thread, or --status and --limit.")
    store = opened(options.chosen_source(source, **given))
    from agentdebug.access.accounts import shell_user
    from agentdebug.runs.execution import execute
    from checkpoints.forks.replays import lifecycle as replays
    from checkpoints.forks.replays.verdicts import VERDICTS

    thread_ids = replays.existing(store.name, named) or [row["thread_id"] for row in listed(store, status, limit)]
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
        raise BadInput(made.message or "The replay was cut short, as the source or our database did not answer.")
    results, counts = replays.results(made), replays.counts(made)
    if as_json:
        output.document(results)
    else:
        _tell_replay(results, replays.causes(made), replays.bases(made))
        output.say(", ".join(f"{verdict}: {counts.get(verdict, 0)}" for verdict in VERDICTS))
    sys.exit(1 if counts.keys() - {"same"} else 0)


def _tell_replay(results: list[dict[str, Any]], causes: list[dict[str, Any]], bases: list[dict[str, Any]]) -> None:
    """Each thread, and then each cause with the diff of its first thread."""

    def threads(count: int) -> str:
        return f"{count:,} thread{'s' * (count != 1)}"

    output.table(("THREAD", "VERDICT", ""), [(r["thread_id"], r["verdict"], r["detail"]) for r in results])
    output.say()
    for group in causes:
        output.say(f"{threads(group['threads'])}: {group['cause']} ({group['verdict']})")
        _say_diff(next((r["diff"] for r in results if r["diff"] and r["cause"] == group["cause"]), ""))
    for used in bases:
        graph = f" of the graph {used['graph']}" if used["graph"] else ""
        output.say(f"Base of {threads(used['threads'])}{graph}: {used['base']}.")


@click.command("test")
@click.argument("file", type=click.Path(path_type=Path))
@options.project
@options.base
def exported(file: Path, base: str, **given: Any) -> None:
    """Replay a fork that was exported as a test. Exits with 1 if it does not do what the file expects."""
    text = read_text(file)
    source = _project_alone(given["project"] or ".", given)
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


def _project_alone(folder: str, given: dict[str, Any]) -> SourceConfig:
    return options.with_options(
        SourceConfig(url=os.devnull, folder=os.getcwd(), literal=True), **{**given, "project": folder}
    )


@click.command()
@click.argument("folder", required=False, metavar="[DIR]")
@options.project
@click.option("--input", "given_input", required=True, metavar="JSON", help="What the graph is invoked with.")
@click.option(
    "--effect", "effects", multiple=True, metavar="TOOL", help="A tool that has an effect, outside the ledger."
)
@click.option("--fake", "fakes", multiple=True, metavar="TOOL=JSON", help="The result of an effect's stand-in.")
@click.option("--answer", default="true", show_default=True, metavar="JSON", help="The answer to every interrupt.")
@click.option("--durability", type=click.Choice(["sync", "async", "exit"]), default="async", show_default=True)
@click.option(
    "--model-url", default="", metavar="URL", help="For an agent that calls a model. Its key is AGENTDEBUG_MODEL_KEY."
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
    """Kill the agent around each of its effects, in the sandbox. Exits with 1 if one is lost or done twice."""
    source = _project_alone(folder or given["project"] or ".", given)
    source.sandbox.live = LiveConfig(model_url, os.environ.get("AGENTDEBUG_MODEL_KEY", ""), max_calls=100)
    typed = parse_json(given_input, "--input"), effects, dict(map(_fake, fakes)), parse_json(answer, "--answer")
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
