"""Formats a written or inferred reply as its provider would send it, whole or as a stream."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...protocol.messages import ModelRequest, ModelResponse
from ...protocol.rows import JsonObject
from .fakes import ReplyCall, ReplyParts, text_of


def written_response(request: ModelRequest, parts: ReplyParts) -> ModelResponse:
    """Returns the HTTP response with which the request's provider would give this reply."""
    if request["route"] == "/api/chat":  # a stream of JSON lines, of which one will do
        calls = [{"function": {"name": c["name"], "arguments": c["args"]}} for c in parts.get("tool_calls", ())]
        message = {"role": "assistant", "content": text_of(parts["content"]), "tool_calls": calls}
        return _json({"model": request["body"]["model"], "message": message, "done": True, "done_reason": "stop"})
    whole, events = _PROTOCOLS[request["route"]]
    body = {"id": "written", "model": request["body"].get("model") or "", **whole(parts)}
    if not request["body"].get("stream"):
        return _json(body)
    text = "".join(f"{_named(event)}data: {json.dumps(event)}\n\n" for event in events(body))
    return {"status": 200, "type": "text/event-stream", "text": text + "data: [DONE]\n\n" * (events is _chunks)}


def embedding_response(request: ModelRequest, vector: Any) -> ModelResponse:
    given = request["body"]["input"]
    data = [
        {"object": "embedding", "index": n, "embedding": vector} for n in range(1 if type(given) is str else len(given))
    ]
    usage = {"prompt_tokens": 0, "total_tokens": 0}
    return _json({"object": "list", "model": request["body"].get("model"), "data": data, "usage": usage})


def _json(body: JsonObject) -> ModelResponse:
    return {"status": 200, "type": "application/json", "text": json.dumps(body)}


def _named(event: JsonObject) -> str:
    return f"event: {event['type']}\n" if "type" in event else ""


def _function(call: ReplyCall) -> JsonObject:
    return {"name": call["name"], "arguments": json.dumps(call["args"])}


def _completion(parts: ReplyParts) -> JsonObject:
    calls = [
        {"id": call["id"], "type": "function", "function": _function(call)} for call in parts.get("tool_calls", ())
    ]
    message = parts.get("raw") or {
        "role": "assistant",
        "content": text_of(parts["content"]),
        "tool_calls": calls or None,
    }
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
    return {"object": "chat.completion", "created": 0, "choices": [choice], "usage": usage}


def _chunks(body: JsonObject) -> Iterator[JsonObject]:
    (choice,) = body["choices"]
    calls = [{**call, "index": n} for n, call in enumerate(choice["message"].get("tool_calls") or ())]
    for delta, reason in (({**choice["message"], "tool_calls": calls or None}, None), ({}, choice["finish_reason"])):
        yield {
            **body,
            "object": "chat.completion.chunk",
            "choices": [{"index": 0, "delta": delta, "finish_reason": reason}],
        }


def _message(parts: ReplyParts) -> JsonObject:
    content = parts["content"]
    blocks = list(content) if isinstance(content, list) else [{"type": "text", "text": content}] * bool(content)
    if not any(block.get("type") == "tool_use" for block in blocks):
        calls = parts.get("tool_calls", ())
        blocks += [
            {"type": "tool_use", "id": call["id"], "name": call["name"], "input": call["args"]} for call in calls
        ]
    reason = "tool_use" if any(block.get("type") == "tool_use" for block in blocks) else "end_turn"
    usage = {"input_tokens": 0, "output_tokens": 0}
    return {"type": "message", "role": "assistant", "content": blocks, "stop_reason": reason, "usage": usage}


def _message_events(body: JsonObject) -> Iterator[JsonObject]:
    yield {"type": "message_start", "message": {**body, "content": [], "stop_reason": None}}
    for index, block in enumerate(body["content"]):
        empty: JsonObject = {"input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block.get("input"))}
        if block["type"] == "text":
            empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
        streamed = block["type"] in ("text", "tool_use")
        yield {"type": "content_block_start", "index": index, "content_block": block | empty if streamed else block}
        yield from [{"type": "content_block_delta", "index": index, "delta": delta}] * streamed
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": body["stop_reason"]}, "usage": body["usage"]}
    yield {"type": "message_stop"}


def _response(parts: ReplyParts) -> JsonObject:
    text = [{"type": "output_text", "text": text_of(parts["content"]), "annotations": []}]
    output: list[JsonObject] = [{"type": "message", "id": "written", "role": "assistant", "content": text}] * bool(
        parts["content"]
    )
    output += [
        {"type": "function_call", "call_id": call["id"], **_function(call)} for call in parts.get("tool_calls", ())
    ]
    return {"object": "response", "created_at": 0, "status": "completed", "output": output}


def _response_events(body: JsonObject) -> Iterator[JsonObject]:
    yield {"type": "response.created", "response": {**body, "status": "in_progress", "output": []}}
    for index, item in enumerate(body["output"]):
        place = {"output_index": index, "item_id": "written", "content_index": 0}
        yield {
            "type": "response.output_item.added",
            **place,
            "item": item | {"content": []} if "content" in item else item,
        }
        for part in item.get("content", ()):
            yield {"type": "response.content_part.added", **place, "part": {**part, "text": ""}}
            yield {"type": "response.output_text.delta", **place, "delta": part["text"], "logprobs": []}
        yield {"type": "response.output_item.done", **place, "item": item}
    yield {"type": "response.completed", "response": body}


def _candidates(parts: ReplyParts) -> JsonObject:
    said: list[JsonObject] = [{"text": text_of(parts["content"])}] * bool(parts["content"])
    said += [{"functionCall": {"name": call["name"], "args": call["args"]}} for call in parts.get("tool_calls", ())]
    return {"candidates": [{"content": {"role": "model", "parts": said}, "finishReason": "STOP"}]}


_PROTOCOLS: dict[str, tuple[Callable[[ReplyParts], JsonObject], Callable[[JsonObject], Iterable[JsonObject]]]] = {
    ":generateContent": (_candidates, lambda body: [body]),
    "/chat/completions": (_completion, _chunks),
    "/messages": (_message, _message_events),
    "/responses": (_response, _response_events),
}
