"""The options that several commands share, and the code that turns them into a source's config."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

from agentdebug import config
from agentdebug.config import SourceConfig
from agentdebug.core.errors import BadInput
from agentdebug.core.parsing import parse_json
from agentdebug.launcher.projects import load_project

Decorator = Callable[[Any], Any]


def _combined(*decorators: Decorator) -> Decorator:
    """Returns one decorator that applies all of these, as if they were written one below the other."""

    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def examples(*commands: str) -> str:
    """Returns the epilog of a command's help, which shows these commands, each after `agentdebug`."""
    heading = "Examples:" if len(commands) > 1 else "Example:"
    # click does not rewrap a paragraph that begins with \b.
    return "\n".join(["\b", heading, *(f"  agentdebug {command}" for command in commands)])


schema = click.option(
    "--schema", help="Read this PostgreSQL schema or MongoDB database. Give it if several have checkpoints."
)
source = _combined(click.argument("source"), schema)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON document.")
reveal = click.option("--reveal", is_flag=True, help="Show secrets unmasked. The audit log records that you did.")
ledger = click.option(
    "--ledger", metavar="URL", help="Use the ledger in this database. By default, it is looked for in the source."
)
memory_url = click.option(
    "--memory-url",
    metavar="URL",
    help="Read long-term memory from this database. By default, it is looked for in the source.",
)
base = click.option(
    "--base",
    default="",
    metavar="REF|DIR",
    callback=lambda _, __, text: os.path.abspath(text) if text and os.path.isdir(text) else text,
    help="Take this git ref or folder as the code that the thread ran under."
    " By default, that code is found from git and the times of the files.",
)
project = _combined(
    click.option("--project", metavar="DIR", help="Load the agent's code from this folder."),
    click.option(
        "--graph",
        metavar="GRAPH",
        help="Use this graph: a name in langgraph.json, or FILE:EXPRESSION such as ./agent.py:graph."
        " By default, the graph that fits the thread is used.",
    ),
    click.option(
        "--python",
        metavar="EXE",
        help="Run the agent's code on this Python. The default is the project's .venv, or else agentdebug's own.",
    ),
    click.option("--context", metavar="JSON", help="Give the graph this JSON object as its runtime context."),
    click.option(
        "--configurable",
        metavar="JSON",
        help="Add the values of this JSON object to the graph's config['configurable'].",
    ),
    click.option(
        "--env",
        multiple=True,
        metavar="NAME=VALUE",
        help="Set an environment variable for the agent's code. You can repeat this option.",
    ),
    click.option(
        "--allow-weak-sandbox",
        is_flag=True,
        help="Run the agent's code even where the kernel cannot contain it, as on macOS.",
    ),
)


def chosen_source(text: str, **options: Any) -> SourceConfig:
    """Returns the source that the SOURCE argument means, with the command's options applied.

    The text is tried as a name in agentdebug.toml first, and is otherwise a path or a URL.
    """
    configured = config.config().sources
    if text in configured:
        return with_options(configured[text], **options)
    if configured and re.fullmatch(r"[\w-]+", text) and not Path(text).exists():
        raise BadInput(
            f"{text!r} is neither a file nor one of the sources in agentdebug.toml: {', '.join(configured)}."
        )
    key = os.environ.get("AGENTDEBUG_SOURCE_KEY") or None  # not an option, which other users could see
    return with_options(SourceConfig(url=text, api_key=key, folder=os.getcwd(), literal=True), **options)


def with_options(found: SourceConfig, **options: Any) -> SourceConfig:
    """Returns a copy of a source's config with the command's options applied. Raises if its project is wrong."""
    found = msgspec.convert(msgspec.to_builtins(found), SourceConfig)
    for name in ("schema", "graph", "allow_writes"):
        setattr(found, name, options.get(name) or getattr(found, name))
    for name in ("project", "python", "ledger", "memory_url"):
        if value := options.get(name):
            on_disk = os.path.exists(os.path.expanduser(value)) or name == "project"
            setattr(found, name, os.path.abspath(os.path.expanduser(value)) if on_disk else value)
    found.sandbox.allow_weak |= bool(options.get("allow_weak_sandbox"))
    # Among configured sources a stand-in for the sandbox must not displace production's own setting.
    for run in (found.sandbox, found.production):
        if found.literal or run is found.sandbox:
            run.env |= dict(_assignment(entry) for entry in options.get("env", ()))
        if options.get("context"):
            run.context = _json_object(options["context"], "--context")
        if options.get("configurable"):
            run.configurable |= _json_object(options["configurable"], "--configurable")
    if found.project:
        load_project(found)
    return found


def _assignment(entry: str) -> tuple[str, str]:
    name, equals, value = entry.partition("=")
    if not equals or not name:
        raise BadInput("Write --env as NAME=VALUE, such as REGION=eu.")
    return name, value


def _json_object(text: str, option: str) -> dict[str, Any]:
    if not isinstance(value := parse_json(text, option), dict):
        raise BadInput(f'{option} must be a JSON object, such as {{"account_id": "acct-7"}}.')
    return value
