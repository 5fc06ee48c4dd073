"""Turns recorded JSON into the objects that today's code expects. Only that code names a class, never the record."""

import difflib
import inspect
import json
import typing
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from crewai.crews.crew_output import CrewOutput
from crewai.tasks.task_output import TaskOutput
from crewai.tools.tool_usage import ToolUsage
from crewai.utilities.string_utils import sanitize_tool_name
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from ..common.tracebacks import reason_of
from ..errors import Refusal
from ..protocol.crewai_progress import Output
from ..protocol.crewai_rows import Event, bulk_of, reply_in, tool_call
from ..protocol.rows import JsonObject

_NEARLY = 0.85


def plain(value: Any) -> Any:
    return to_jsonable_python(value, fallback=str, inf_nan_mode="null")


def plain_event(event: Any) -> Event:
    """Returns an event as CrewAI stores it, without the agents and tasks that it points to."""
    stored: Event = event.model_dump(mode="json", exclude=bulk_of(event.type), fallback=str, warnings=False)
    return stored


def tool_meant(source: Any, written: str) -> str:
    """Returns the name of the tool that is called. For a call in words, CrewAI takes one that is spelt nearly so."""
    names = [sanitize_tool_name(tool.name) for tool in source.tools] if isinstance(source, ToolUsage) else []
    return next(iter(difflib.get_close_matches(sanitize_tool_name(written), names, 1, _NEARLY)), written)


def is_crew_output(value: Any) -> bool:
    return isinstance(value, dict) and {"raw", "tasks_output", "token_usage"} <= value.keys()


def returned_by(method: Callable[..., Any], value: Any) -> Any:
    """Returns a method's recorded result as the type that the method says it returns."""
    if is_crew_output(value):  # CrewAI stores `{}` for a structured output
        tasks = [{**task, "pydantic": None} for task in value["tasks_output"]]
        with suppress(ValueError):
            return CrewOutput.model_validate({**value, "pydantic": None, "tasks_output": tasks})
    return _typed(value, _hints(method).get("return"))


def taken_by(method: Callable[..., Any], value: Any) -> Any:
    """Returns a recorded result as the type that a listener says it takes."""
    name = next((name for name in inspect.signature(method).parameters if name != "self"), "")
    return _typed(value, _hints(method).get(name))


def _hints(method: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(inspect.unwrap(method))
    except Exception:  # a type may be imported only for the type checker
        return {}


def _typed(value: Any, hint: Any) -> Any:
    if hint is not None:
        with suppress(Exception):  # Python does not enforce the hint either
            return TypeAdapter(hint).validate_json(json.dumps(value), strict=True)
    return value


def task_output(task: Any, output: Output) -> Any:
    """Returns a task's recorded or edited output. Refuses an edited one that is not of the task's own type."""
    schema, structured = task.output_pydantic or task.output_json, None
    if schema:
        text = output.raw if isinstance(output.value, str) else json.dumps(output.value)
        try:
            structured = schema.model_validate_json(text[max(text.find("{"), 0) : text.rfind("}") + 1])
        except ValueError as error:
            if output.stored is None:
                raise Refusal(
                    f"The output of `{output.name}` must be a {schema.__name__}. {reason_of(error)}"
                ) from None
    return TaskOutput(
        name=task.name or task.description,
        description=task.description,
        expected_output=task.expected_output,
        raw=output.raw,
        pydantic=structured if task.output_pydantic else None,
        json_dict=structured.model_dump(mode="json") if structured and task.output_json else None,
        agent=(output.stored or {}).get("agent") or getattr(task.agent, "role", ""),
        output_format=task._get_output_format(),
    )


def recorded_reply(end: Event) -> JsonObject:
    """Returns a model's recorded reply. Its arguments keep their text, which the next request quotes."""
    reply = reply_in(end)
    return {**reply, "tool_calls": list(map(tool_call, end["response"]))} if reply["tool_calls"] else reply


def written_reply(answer: Any, key: str) -> JsonObject:
    """Returns the reply that an operator wrote. The ids of its calls follow from `key`."""
    if not (isinstance(answer, dict) and answer.keys() & {"content", "tool_calls"}):
        return {"content": answer if isinstance(answer, str) else json.dumps(answer), "tool_calls": []}
    calls = [
        {"id": call.get("id") or f"call_{key[:14]}{number:02}", "name": call["name"], "args": call.get("args", {})}
        for number, call in enumerate(answer.get("tool_calls", ()))
    ]
    return {"content": answer.get("content") or "", "tool_calls": calls}


def response_of(reply: JsonObject) -> Any:
    """Returns a reply as a model's `call` gives it. CrewAI takes OpenAI's form of a tool call from any model."""
    calls = [
        {
            "id": call.get("id") or f"call_{number}",
            "type": "function",
            "function": {"name": call["name"], "arguments": args if isinstance(args, str) else json.dumps(args)},
        }
        for number, call in enumerate(reply.get("tool_calls", ()))
        for args in [call.get("args", {})]
    ]
    return calls or reply["content"]
