"""Forking from the command line."""

from typing import Any

import click

from agentdebug.cli import options, output
from agentdebug.cli.reporting import opened
from agentdebug.errors import BadInput
from agentdebug.typed import parse_json
from checkpoints.history.paths import format_path, read_path
from checkpoints.history.summaries import line, shortened


@click.command()
@options.source
@click.argument("thread")
@options.project
@click.option("--at", default="", metavar="CHECKPOINT", help="Default: the head.")
@click.option("--set", "settings", multiple=True, metavar="PATH=JSON", help="Change a value first.")
@click.option("--as-node", default="", metavar="NODE", help="Route again, as if this node had just run.")
@click.option("--fake", "fakes", multiple=True, metavar="TOOL=JSON", help="The result that a tool gives.")
@click.option("--follow", is_flag=True, help="Also feed the source's later turns and answers.")
@options.reveal
@options.as_json
def fork(
    source: str,
    thread: str,
    at: str,
    settings: tuple[str, ...],
    as_node: str,
    fakes: tuple[str, ...],
    follow: bool,
    reveal: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Replay a thread from one of its steps in the sandbox, where nothing real is touched."""
    values, faked = dict(map(_setting, settings)), dict(map(_fake, fakes))
    store = opened(options.chosen_source(source, **given))
    from agentdebug.access.accounts import shell_user
    from agentdebug.access.masking import mask
    from agentdebug.runs.queueing import execute
    from checkpoints.forks import forking
    from checkpoints.forks.sandbox import Sandbox
    from checkpoints.threads.reading import note_read

    user = shell_user()
    made, run = forking.create(
        store.name,
        thread,
        at=at,
        values=values,
        as_node=as_node,
        fakes=faked,
        follow=follow,
        by=user,
        wake_worker=False,
    )
    execute(run.pk)
    sandbox = Sandbox(made.pk)
    if sandbox.fork.state == "refused":
        raise BadInput(sandbox.fork.message)
    with sandbox.read() as reader:
        state = reader.states.at(reader.head(made.pk).header.ref).values
    if reveal:
        note_read(user, store.name, thread, reveal=True)
    report = forking.describe(sandbox.fork)
    report |= {"fork_id": report.pop("id"), "outcome": report.pop("state"), "values": state if reveal else mask(state)}
    return output.document(report) if as_json else _tell(report)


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


def _tell(report: dict[str, Any]) -> None:
    for step in report["steps"]:
        calls = ", ".join(f"{call['name']} from {call['answer']}" for call in step["calls"])
        output.say(f"{' > '.join(step['path'])}: {step['how']}" + (f" ({calls})" if calls else ""))
    for ask in report["asks"]:
        output.say(
            f"{ask['node']} needs an answer for the {ask['kind']} {ask['name']}: {shortened(line(ask['request']), 300)}"
        )
    if report["message"]:
        output.say(report["message"])
    likeness = "the same as" if report["same_as_source"] else "different from"
    output.say(
        f"{report['fork_id']}: {report['outcome']}, {likeness} the source. Containment: {report['containment']}."
    )


COMMANDS = [fork]
