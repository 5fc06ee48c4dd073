"""The `agentdebug` command line. Django starts only after a command's arguments have been parsed."""

import os
import sys

import click

from agentdebug.cli import bisections, causes, doctor, lists, maintenance, options, sandbox, servers, threads, users
from agentdebug.core.errors import Problem


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=options.examples("demo", "serve threads.sqlite", "fork --help"),
)
@click.version_option(package_name="agentdebug")
def cli() -> None:
    """Browse, fork and repair the threads of AI agents. Try `agentdebug demo` first.

    Most commands take a SOURCE, which is where a LangGraph, CrewAI or Temporal agent keeps its history. It is a path,
    a URL, or the name of a source in agentdebug.toml.
    """


for module in (servers, lists, threads, doctor, causes, sandbox, bisections, maintenance, users):
    for command in module.COMMANDS:
        cli.add_command(command)


def main() -> None:
    """Runs the command line. A `Problem` is printed as one line on standard error, and exits with status 2."""
    sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    try:
        cli(prog_name="agentdebug")
    except Problem as problem:
        from agentdebug.cli.output import plain

        click.echo(f"agentdebug: {plain(problem)}", err=True)
        sys.exit(2)
    except BrokenPipeError:
        os._exit(0)
