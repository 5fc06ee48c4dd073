"""Writes docs/commands.md and the routes of docs/api.md from the code: `python -m tests.support.reference`."""

import inspect
import os
import re
from collections import Counter

import click

from agentdebug.cli import cli
from tests.support.installs import ROOT

INTRODUCTION = """# Commands

This page lists every command, with its options and examples. `--help` prints the same text, as in
`agentdebug fork --help`. `agentdebug --version` prints the version.

`SOURCE` is the place where your agent keeps its history. Give a path, a URL, or the name of a source in
[agentdebug.toml](configuration.md). A command that reports on a source reads that source itself, so the dashboard does
not have to be running.

| Exit status | Meaning |
|---|---|
| 0 | The command succeeded. |
| 1 | A check found a problem. For example, `doctor` found a broken thread. |
| 2 | The command could not do its job, and says why. For example, the file does not exist. |

## Shared options

Several commands take these options. Each command's section names the ones that it takes.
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


def _help(command):
    """Returns the paragraphs of a command's help, and then its examples as a code block."""
    paragraphs = inspect.cleandoc(command.help).split("\n\n")
    examples = "\n".join(f"    {line.strip()}" for line in command.epilog.splitlines()[2:])
    return "\n\n".join([*paragraphs, examples]) + "\n"


def command_page():
    """Returns the text of docs/commands.md. An option that three commands share is explained once."""
    uses = Counter(_option(option) for _, command in commands() for option in options_of(command))
    shared = [row for row, count in uses.items() if count > 2]
    parts = [INTRODUCTION, _table(shared)]
    for name, command in commands():
        arguments = command.collect_usage_pieces(click.Context(command))[1:]
        common = [f"`{option.opts[0]}`" for option in options_of(command) if _option(option) in shared]
        parts += [f"\n## `{' '.join([name, *arguments])}`\n\n", _help(command)]
        parts += [_table([row for row in map(_option, options_of(command)) if row not in shared])]
        parts += [f"\n[Shared options](#shared-options): {', '.join(common)}\n" if common else ""]
    return "".join(parts)


def route_rows():
    for route, operation in routes():
        meaning = operation.get("description") or f"{operation['summary'].capitalize()}."
        yield _row(f"`{route}`", operation["x-right"], meaning)


if __name__ == "__main__":
    import django

    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    (ROOT / "docs/commands.md").write_text(command_page())
    page, rows = ROOT / "docs/api.md", "".join(f"{row}\n" for row in route_rows())
    page.write_text(re.sub(r"(\|---\|---\|---\|\n)(\|.*\n)*", lambda found: found[1] + rows, page.read_text(), count=1))
