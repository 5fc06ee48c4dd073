"""Gives a crew's tool caches what its skipped tasks had put there, so that a later task does not call again."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from crewai.utilities.string_utils import sanitize_tool_name

from ..protocol.crewai_rows import parsed, was_blocked
from .entries import Entry


def refill(crew: Any, finished: Iterable[Entry]) -> None:
    """Caches each call that succeeded, if today's agent has a cache and today's tool lets its result be cached."""
    tools = {sanitize_tool_name(tool.name): tool for owner in (*crew.agents, *crew.tasks) for tool in owner.tools or ()}
    caches = {agent.role: agent.tools_handler.cache for agent in crew.agents if agent.tools_handler}
    for entry in finished:
        if entry.kind != "tool" or not (entry.end and entry.succeeded) or entry.end.get("failure"):
            continue
        cache, tool = caches.get(entry.start.get("agent_role")), tools.get(entry.name)
        arguments, result = parsed(entry.end.get("tool_args")), entry.end.get("output")
        if cache is not None and tool is not None and not was_blocked(entry.end):
            with suppress(Exception):  # the record has only the text of a result, which that function may not take
                if tool.cache_function(arguments, result):
                    cache.add(tool=entry.name, input=json.dumps(arguments) if arguments else "", output=result)
