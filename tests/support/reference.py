"""Writes docs/commands.md and the routes of docs/api.md from the code: `python -m tests.support.reference`."""

import os
import re
from collections import Counter

import click

from agentdebug.cli import cli
from tests.support.installs import ROOT

INTRODUCTION = """# Commands

`SOURCE` is a path, a URL or a name from [agentdebug.toml](configuration.md). Commands that report need no server. The
exit status is 1 when a check finds a problem, and 2 for bad input. `agentdebug --version` prints the version.
"""


def commands(group=cli, above="agentdebug"):
    for name, command in sorted(group.commands.items()):
        yield from (
            commands(command, f"{above} {name}") if isinstance(command, click.Group) else [(f"{above} {name}", command)]
        )


def options_of(command):
    return [parameter for parameter in command.params if isinstance(parameter, click.Option)]


def routes():
    from agentdebug.api import api

    for path, methods in api.get_openapi_schema()["paths"].items():
        for method, operation in methods.items():
            yield f"{method.upper()} {path.removeprefix('/api/v1/')}", operation


def _row(*cells):
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def _option(option):
    usage, meaning = option.get_help_record(click.Context(cli))
    return _row(f"`{usage}`", meaning.replace("*", "`*`"))


def _table(rows):
    return "\n".join(["\n| Option | Meaning |", "|---|---|", *rows, ""]) if rows else ""


def command_page():
    """An option that three commands share is explained once."""
    uses = Counter(_option(option) for _, command in commands() for option in options_of(command))
    shared = [row for row, count in uses.items() if count > 2]
    parts = [INTRODUCTION, "\n## Shared options\n", _table(shared)]
    for name, command in commands():
        arguments = command.collect_usage_pieces(click.Context(command))[1:]
        common = [f"`{option.opts[0]}`" for option in options_of(command) if _option(option) in shared]
        parts += [f"\n## `{' '.join([name, *arguments])}`\n\n", " ".join(command.help.split()), "\n"]
        parts += [f"Takes {', '.join(common)}.\n" if common else ""]
        parts += [_table([row for row in map(_option, options_of(command)) if row not in shared])]
    return "".join(parts)


def route_rows():
    for route, operation in routes():
        yield _row(
            f"`{route}`",
            operation["x-right"],
            f"{operation['summary'].capitalize()}. {operation.get('description', '')}",
        )


if __name__ == "__main__":
    import django

    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    (ROOT / "docs/commands.md").write_text(command_page())
    page, rows = ROOT / "docs/api.md", "".join(f"{row}\n" for row in route_rows())
    page.write_text(re.sub(r"(\|---\|---\|---\|\n)(\|.*\n)*", lambda found: found[1] + rows, page.read_text(), count=1))
