"""Describes the calls that a task makes to models and tools, so that two runs can be compared."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.store.base import BaseStore

from ...graphs.code import reach_of
from ...protocol.messages import ModelRequest
from ...protocol.rows import JsonObject
from ...sandbox import origins
from ..attempts import Attempt
from ..comparison.nondeterminism import UUID
from ..learnt import Aspect, RequestAspects
from ..recording import digest, messages_of
from ..values import branches, plain

ASPECTS: dict[Aspect, str] = {
    "model": "the model",
    "system": "the system prompt",
    "tools": "the tool list",
    "parameters": "the model's parameters",
    "messages": "the prompt",
}
# How a request is sent, which is no part of what it asks.
_TRANSPORT = re.compile(
    r".*(key|secret|_token|client|timeout|retries|headers|proxy|callbacks?|url|_base|endpoint|organization).*"
    r"|stream.*|disable_streaming|cache|verbose|tags|metadata|name|profile|rate_limiter|model|model_name|model_id"
)
_SCHEMAS: tuple[str, ...] = ("response_format", "text", "text_format", "output_config", "output_format", "format")
_SCHEMAS += ("response_json_schema", "response_schema", "generationConfig")
_FRACTION = re.compile(r"(?<=\d\d:\d\d:\d\d)\.\d+")


@dataclasses.dataclass(eq=False)
class ModelCall:
    """Describes a call through LangChain, or by a provider's own client, in which case it has `http`."""

    name: str
    request: RequestAspects
    digest: str
    messages: Any
    options: dict[str, Any]
    model: Any = None
    http: ModelRequest | None = None
    sent: Any = None  # the body that went to a live model
    kind = "model"

    @classmethod
    def of_chat(cls, attempt: Attempt, model: Any, messages: list[Any], options: dict[str, Any]) -> "ModelCall":
        named = (getattr(model, field, None) for field in ("model_name", "model", "model_id", "deployment_name"))
        name = str(next(filter(None, named), type(model).__name__))
        settings = {key: value for key, value in vars(model).items() if _is_plain(value)}
        request = _request(f"{name} ({type(model).__name__})", plain(messages), {**settings, **options})
        return cls(name, request, _digest(attempt, request), messages, options, model=model)

    @classmethod
    def of_http(cls, attempt: Attempt, http: ModelRequest) -> "ModelCall":
        body = dict(http["body"])
        name = str(body.get("model") or http["deployment"])
        messages = body.pop("messages", None) or body.pop("input", [])
        prompts = [{"role": "system", "content": body.pop(key)} for key in ("system", "instructions") if key in body]
        listed = messages if isinstance(messages, list) else [{"role": "user", "content": messages}]
        request = _request(name, [*prompts, *listed], body)
        return cls(name, request, _digest(attempt, request), messages, body, http=http)

    @functools.cached_property
    def tools(self) -> dict[str, JsonObject]:
        """Returns the schema of each offered tool's arguments."""
        offered = [tool.get("function", tool) for tool in self.request["tools"] if isinstance(tool, dict)]
        return {
            tool["name"]: tool.get("parameters") or tool.get("input_schema") or {} for tool in offered if "name" in tool
        }

    @property
    def forced_tool(self) -> str:
        """Returns the tool that the reply must call, which is how many providers give structured output."""
        choice = json.dumps(self.request["parameters"].get("tool_choice"))
        named = [name for name in self.tools if json.dumps(name) in choice]
        must = re.search(r'"(any|required)"|^true$', choice, re.IGNORECASE)
        return next(iter(named or (self.tools if must else ())), "")

    @property
    def schema(self) -> "JsonObject | None":
        """Returns the schema of the JSON object that the reply must be, if there is one."""
        parts = (part for key in _SCHEMAS for _, part in branches(self.request["parameters"].get(key)))
        return next((part for part in parts if isinstance(part, dict) and "properties" in part), None)

    @property
    def exact(self) -> Any:
        """Returns the body that the provider would get, where the model's class can say."""
        if self.sent:
            return self.sent
        if self.http:
            return self.http["body"]
        with suppress(Exception):
            return json.loads(json.dumps(self.model._get_request_payload(self.messages, **self.options), default=plain))
        given = plain({name: value for name, value in self.options.items() if value})
        return {"model": self.name, "messages": self.messages, **given}


def _is_plain(value: Any) -> bool:
    return all(type(part) in (str, int, float, bool, list, dict, type(None)) for _, part in branches(value))


def _request(model: str, messages: list[Any], settings: dict[str, Any]) -> RequestAspects:
    def is_system(message: Any) -> bool:
        return isinstance(message, dict) and message.get("role") in ("system", "developer")

    settings = {key: value for key, value in settings.items() if key == "max_tokens" or not _is_transport(key)}
    tools = [
        tool if isinstance(tool, dict) else convert_to_openai_tool(tool) for tool in settings.pop("tools", None) or ()
    ]
    prompts = list(takewhile(is_system, messages))
    return {
        "model": model,
        "system": [message.get("content") for message in prompts],
        "tools": plain(tools),
        "parameters": plain({key: value for key, value in sorted(settings.items()) if value not in (None, {}, [])}),
        "messages": messages[len(prompts) :],
    }


def _is_transport(key: str) -> bool:
    return bool(_TRANSPORT.fullmatch(key)) and "_tokens" not in key


def store_use(attempt: Attempt) -> list[str]:
    """Returns a digest of each of the attempt's calls to the Store."""
    return sorted(_digest(attempt, [type(call).__name__, plain(call)]) for call in attempt.store_calls)


def _digest(attempt: Attempt, request: Any) -> str:
    """Returns a digest without what differs in each run: message ids, fractions of a second and the code's folder."""
    text = origins.without_roots(_FRACTION.sub("", json.dumps(request, sort_keys=True)))
    if attempt.task and "id" in text:
        ids = {message.id for message in messages_of(attempt.task.input)}
        text = re.sub(UUID, lambda found: "" if found[0] in ids else found[0], text)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class ToolCall:
    """Describes a call of a tool. It has an `id` if a model asked for it, and none if the node's own code made it."""

    kind = "tool"

    def __init__(self, attempt: Attempt, tool: Any, given: Any, call_id: "str | None") -> None:
        self.name, self.id = tool.name, call_id
        self.reach = reach_of(tool, attempt.answerer.agent.context)
        hidden = _injected_names(tool) if isinstance(given, dict) else set()
        self.arguments = {key: part for key, part in given.items() if key not in hidden} if hidden else given
        self.digest = digest(["tool", self.name, self.arguments])
        injected = {key: self._read(part) for key, part in given.items() if key in hidden} if hidden else {}
        if attempt.resumed_with and call_id:  # the tool may be what asked
            injected["$answers"] = attempt.resumed_with
        read = {key: part for key, part in injected.items() if part is not None}
        self.context = digest(read) if read else ""
        """A digest of what else the tool is given, such as the state."""

    @property
    def is_subagent(self) -> bool:
        makers = {"create_agent", "create_react_agent", "create_deep_agent", "StateGraph"}
        return bool(self.reach.graphs or self.reach.names & makers)

    def _read(self, value: Any) -> Any:
        """Returns what counts of an injected value. Of a runtime that is the state, if the tool may look at it."""
        if isinstance(value, BaseStore) or value is self.id or (isinstance(value, str) and value == self.id):
            return None
        if type(value).__name__.endswith("Runtime"):
            may_look = not self.reach.has_own_code or "state" in self.reach.names
            return getattr(value, "state", None) if may_look else None
        return None if isinstance(value, Mapping) and "configurable" in value else value


def _injected_names(tool: Any) -> set[str]:
    """Returns the arguments that the model does not choose: the state, store and runtime that LangGraph adds."""
    offered = getattr(tool.tool_call_schema, "model_fields", None)
    declared = getattr(tool.args_schema, "model_fields", None)
    injected = set(declared) - set(offered) if offered is not None and declared is not None else set()
    return injected | set(getattr(tool, "_injected_args_keys", ()))
