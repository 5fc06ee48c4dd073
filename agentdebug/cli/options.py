"""The options that name a source and its project."""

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


def _all(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


schema = click.option("--schema", help="The PostgreSQL schema or MongoDB database, if several have checkpoints.")
source = _all(click.argument("source"), schema)
as_json = click.option("--json", "as_json", is_flag=True, help="Write one JSON document.")
reveal = click.option("--reveal", is_flag=True, help="Do not mask secrets. This is audited.")
ledger = click.option("--ledger", metavar="URL", help="Where the ledger is, if not beside the checkpoints.")
memory_url = click.option("--memory-url", metavar="URL", help="Where the Store is, if not beside the checkpoints.")
base = click.option(
    "--base",
    default="",
    metavar="REF|DIR",
    callback=lambda _, __, text: os.path.abspath(text) if text and os.path.isdir(text) else text,
    help="The code that the thread ran under. Default: found from git and the files' times.",
)
project = _all(
    click.option("--project", metavar="DIR", help="The folder of the agent's code."),
    click.option(
        "--graph", metavar="GRAPH", help="A name in langgraph.json, or FILE:EXPRESSION. Default: the one that fits."
    ),
    click.option("--python", metavar="EXE", help="Default: the project's .venv, or else our own."),
    click.option("--context", metavar="JSON", help="The graph's runtime context."),
    click.option("--configurable", metavar="JSON", help="Further values for config['configurable']."),
    click.option("--env", multiple=True, metavar="NAME=VALUE", help="A variable for the agent's code."),
    click.option("--allow-weak-sandbox", is_flag=True, help="Run forks even where the kernel cannot contain them."),
)


def chosen_source(text: str, **options: Any) -> SourceConfig:
    """A name from agentdebug.toml, or else a path or URL, with what the command line adds to it."""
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
            run.context = _object(options["context"], "--context")
        if options.get("configurable"):
            run.configurable |= _object(options["configurable"], "--configurable")
    if found.project:
        load_project(found)
    return found


def _assignment(entry: str) -> tuple[str, str]:
    name, equals, value = entry.partition("=")
    if not equals or not name:
        raise BadInput("Write --env as NAME=VALUE.")
    return name, value


def _object(text: str, option: str) -> dict[str, Any]:
    if not isinstance(value := parse_json(text, option), dict):
        raise BadInput(f'{option} must be a JSON object, such as {{"account_id": "acct-7"}}.')
    return value
