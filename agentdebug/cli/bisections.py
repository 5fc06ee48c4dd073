"""The command that finds a cause by running forks."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agentdebug.cli import options, output
from agentdebug.cli.sandbox import parse_fake
from agentdebug.cli.threads import open_source
from agentdebug.core.errors import BadInput

if TYPE_CHECKING:
    from checkpoints.forks.models import Bisection

_AT_ONCE = 8


@click.command(
    epilog=options.examples(
        "bisect threads.sqlite support-7 --project . --check ./checks.py:is_right --commits v1.4..main",
        "bisect threads.sqlite support-7 --project . --check ./checks.py:is_right --like support-3",
    )
)
@options.source
@click.argument("thread")
@click.argument("folder", required=False, metavar="[PROJECT]")
@options.project
@click.option(
    "--check",
    required=True,
    metavar="FILE:FUNCTION",
    help="Judge each fork by this function of the final state. It objects as an invariant does.",
)
@click.option("--commits", default="", metavar="OLD..NEW", help="Find the commit that changed the thread's outcome.")
@click.option(
    "--like", default="", metavar="THREAD", help="Find the fewest values of this good thread that are a cure."
)
@click.option("--steps", is_flag=True, help="Find the last step from which the live model still ends well.")
@click.option("--at", default="", metavar="CHECKPOINT", help="Start no fork before this checkpoint id or step number.")
@options.base
@click.option(
    "--fake",
    "fakes",
    multiple=True,
    metavar="TOOL=JSON",
    help="Answer calls of this tool with this result. You can repeat this option.",
)
@click.option("--fake-set", default="", metavar="NAME", help="Use the fakes that were saved under this name.")
@click.option("--live", is_flag=True, help="Send every model request of every fork to the configured model.")
@click.option("--any-wording", is_flag=True, help="Give each fork the user's later turns, whatever the agent has said.")
@click.option("--samples", type=int, default=3, show_default=True, help="With a live model, run this many equal forks.")
@click.option(
    "--max-calls",
    type=int,
    help="Make at most this many live calls in all. The default is five times what one fork may make.",
)
@options.as_json
def bisect(source: str, thread: str, folder: str | None, fakes: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Run forks until the cause of a thread's outcome is found.

    Give one of --commits, --like and --steps. PROJECT is the folder of the agent's code, as with --project. The command
    exits with 1 if it finds no culprit.
    """
    here, faked = Path.cwd(), dict(map(parse_fake, fakes))
    store = open_source(options.chosen_source(source, **{**given, "project": folder or given["project"]}))
    from agentdebug.access import places
    from agentdebug.access.accounts import shell_user
    from agentdebug.access.places import Place
    from checkpoints.forks.bisections import lifecycle as bisections

    names = ("check", "commits", "like", "steps", "at", "base", "fake_set", "live", "samples", "max_calls")
    asked = bisections.Question(fakes=faked, any_wording=given["any_wording"], **{name: given[name] for name in names})
    with places.hiding(Place(store.name, thread), at_once=True):
        made, _ = bisections.create(store.name, thread, asked, by=shell_user(), command_in=here)
        _see_through(made)
        report = bisections.describe(made)
    if report["state"] != "finished":
        raise BadInput(report["message"] or "The bisection was cancelled.")
    if as_json:
        output.document(report)
    else:
        for count in report["counts"]:
            output.say("From step {step}: {good} good, {bad} bad, {undecided} undecided.".format(**count))
        output.say(report["message"])
        if report["cure"]:
            output.say(f"The fork that ended well is {report['cure']}. To read it, give that id to `agentdebug show`.")
    sys.exit(0 if report["culprit"] else 1)


def _see_through(bisection: "Bisection") -> None:
    """Performs the bisection's runs and those of its forks, and prints each trial as it lands."""
    from agentdebug.access.accounts import shell_user
    from agentdebug.runs.execution import execute
    from checkpoints.forks import lifecycle as forks
    from checkpoints.forks.bisections import lifecycle as bisections

    printed: set[int] = set()
    taken: dict[int, Any] = {}
    with ThreadPoolExecutor(min(_AT_ONCE, os.cpu_count() or 1) + 1) as pool:
        try:
            while bisection.state == "running":
                for run_id in bisections.waiting_runs(bisection):
                    if run_id not in taken or taken[run_id].done():
                        taken[run_id] = pool.submit(execute, run_id)
                time.sleep(0.1)
                bisection.refresh_from_db()
                for number, trial in enumerate(bisections.describe(bisection)["trials"]):
                    if trial["verdict"] and number not in printed:
                        printed.add(number)
                        click.echo(output.plain("{verdict}: {tried} ({fork_id}). {reason}".format(**trial)), err=True)
        except KeyboardInterrupt:
            forks.cancel(bisection, by=shell_user())
            raise


COMMANDS = [bisect]
