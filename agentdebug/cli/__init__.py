"""The command line. Django is started only once a command's arguments have been understood."""

import os
import sys

import click

from agentdebug.cli import maintenance, sandbox, servers, threads, users
from agentdebug.core.errors import Problem


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="agentdebug")
def cli() -> None:
    """Browse, fork and repair the threads of LangGraph agents. Try `agentdebug demo` first."""


for module in (servers, threads, sandbox, maintenance, users):
    for command in module.COMMANDS:
        cli.add_command(command)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    try:
        cli(prog_name="agentdebug")
    except Problem as problem:
        from agentdebug.cli.output import plain

        click.echo(f"agentdebug: {plain(problem)}", err=True)
        sys.exit(2)
    except BrokenPipeError:
        os._exit(0)
