"""Catches the HTTP requests that OpenAI's and Anthropic's clients make to a model, whoever made them."""

import importlib
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..wire import Frame
from .fakes import reply_parts

_ROUTES = ("/chat/completions", "/messages", "/responses")
_HEADERS = ("anthropic-version", "anthropic-beta")


def install(answer: Callable[[Frame], Frame]) -> None:
    """`answer` gets a request's route, headers and body, and gives a response's status, type and text."""
    for name in ("httpx", "httpx2"):
        with suppress(ImportError):
            _patch(importlib.import_module(name), answer)


def _patch(httpx: Any, answer: Callable[[Frame], Frame]) -> None:
    send, asend = httpx.HTTPTransport.handle_request, httpx.AsyncHTTPTransport.handle_async_request

    def answered(request: Any, content: bytes) -> Any:
        route = next((route for route in _ROUTES if request.url.path.endswith(route)), None)
        try:
            body = json.loads(content) if route else None
        except ValueError:
            return None
        if not (isinstance(body, dict) and "model" in body and body.keys() & {"messages", "input"}):
            return None
        headers = {name: request.headers[name] for name in _HEADERS if name in request.headers}
        response = answer({"route": route, "headers": headers, "body": body})
        return httpx.Response(response["status"], headers={"content-type": response["type"]}, text=response["text"])

    def handle(transport: Any, request: Any) -> Any:
        return answered(request, request.read()) or send(transport, request)

    async def ahandle(transport: Any, request: Any) -> Any:
        return answered(request, await request.aread()) or await asend(transport, request)

    httpx.HTTPTransport.handle_request, httpx.AsyncHTTPTransport.handle_async_request = handle, ahandle


def written_response(request: Frame, answer: Any) -> Frame:
    """The operator's reply as the provider would send it."""
    content, calls = reply_parts(answer)
    common = {"id": "written", "model": request["body"]["model"]}
    body = {**common, **_BODIES[request["route"]](content, calls)}
    if request["body"].get("stream"):
        message = "A written answer cannot be streamed to a provider's own client. Use a live model."
        return {"status": 400, "type": "application/json", "text": json.dumps({"error": {"message": message}})}
    return {"status": 200, "type": "application/json", "text": json.dumps(body)}


def _function(call: Frame) -> Frame:
    return {"name": call["name"], "arguments": json.dumps(call["args"])}


def _completion(content: Any, calls: list[Frame]) -> Frame:
    made = [{"id": call["id"], "type": "function", "function": _function(call)} for call in calls]
    message = {"role": "assistant", "content": content, "tool_calls": made or None}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
    return {"object": "chat.completion", "created": 0, "choices": [choice], "usage": usage}


def _message(content: Any, calls: list[Frame]) -> Frame:
    blocks = [{"type": "text", "text": content}] if content else []
    blocks += [{"type": "tool_use", "id": call["id"], "name": call["name"], "input": call["args"]} for call in calls]
    ending = {"stop_reason": "tool_use" if calls else "end_turn", "usage": {"input_tokens": 0, "output_tokens": 0}}
    return {"type": "message", "role": "assistant", "content": blocks, **ending}


def _response(content: Any, calls: list[Frame]) -> Frame:
    text = [{"type": "output_text", "text": content, "annotations": []}]
    output: list[Frame] = (
        [{"type": "message", "id": "written", "role": "assistant", "content": text}] if content else []
    )
    output += [{"type": "function_call", "call_id": call["id"], **_function(call)} for call in calls]
    return {"object": "response", "created_at": 0, "status": "completed", "output": output}


_BODIES = {"/chat/completions": _completion, "/messages": _message, "/responses": _response}
