"""Converts what the operator wrote into the shape that the caller expects."""

import copy
import json
from typing import Any, TypedDict

from langchain_core.messages import AIMessage, ToolMessage

from ...common.fakes import error_in
from ...graphs.objects import revive
from ...protocol.rows import JsonObject
from ..recording import digest


class ReplyCall(TypedDict):
    """Holds one tool call in a model's reply."""

    name: str
    args: JsonObject
    id: str | None


class ReplyParts(TypedDict, total=False):
    """Holds a model's reply in the same shape for every provider. It always has `content`."""

    content: Any
    tool_calls: list[ReplyCall]
    fields: JsonObject  # all else that a live model's message had
    raw: JsonObject  # the provider's own message, if the thread kept it


def is_argument(given: Any, named: Any) -> bool:
    """Tells whether a call's argument is the plain value that a fake's case names."""
    return digest(given) == digest(revive(named))


def tool_result(name: str, fake: Any, call_id: str | None) -> Any:
    if error := error_in(fake):
        raise error
    if call_id is None:
        return revive(fake)
    return ToolMessage(fake if isinstance(fake, str) else json.dumps(fake), tool_call_id=call_id, name=name)


def reply_parts(answer: Any, key: str, forced_tool: str = "") -> ReplyParts:
    """Returns the content and tool calls of a reply that the operator wrote. The calls' ids follow from `key`."""
    if not isinstance(answer, dict) or not answer.keys() & {"content", "tool_calls"}:
        if isinstance(answer, dict) and forced_tool:  # the model is made to give this object as a call
            return reply_parts({"tool_calls": [{"name": forced_tool, "args": answer}]}, key)
        return {"content": answer if isinstance(answer, str) else json.dumps(answer)}
    calls: list[ReplyCall] = [
        {"name": call["name"], "args": call.get("args", {}), "id": call.get("id") or f"call_{key[:14]}{number:02}"}
        for number, call in enumerate(answer.get("tool_calls", ()))
    ]
    return {"content": answer.get("content", ""), "tool_calls": calls}


def model_reply(parts: ReplyParts, options: dict[str, Any]) -> AIMessage:
    """Builds a LangChain message from the parts of a reply."""
    reply = AIMessage(
        parts["content"], tool_calls=parts.get("tool_calls", []), **copy.deepcopy(parts.get("fields", {}))
    )
    # OpenAI's structured output reads this instead of the content.
    schema: Any = options.get("response_format")
    if hasattr(schema, "model_validate_json") and not reply.tool_calls and not reply.additional_kwargs.get("refusal"):
        reply.additional_kwargs["parsed"] = schema.model_validate_json(text_of(reply.content))
    return reply


def text_of(content: Any) -> str:
    """Returns the text of a message's content, which may be a list of blocks."""
    blocks = content if isinstance(content, list) else [content or ""]
    return "".join(block if isinstance(block, str) else block.get("text", "") for block in blocks)
