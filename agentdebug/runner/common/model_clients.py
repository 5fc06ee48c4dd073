"""Catches the HTTP requests that the clients of OpenAI, Anthropic, Gemini and Ollama make to a model."""

import json
import re
from collections.abc import Callable
from typing import Any

from ..protocol.messages import ModelRequest, ModelResponse
from ..sandbox.imports import after_import

EMBEDDINGS = "/embeddings"
_PATH = re.compile(r".*?(?:/deployments/([^/]+))?(/chat/completions|/messages|/responses|/embeddings|/api/chat)")
_GEMINI = re.compile(r".*/models/([^/:]+):(generateContent|streamGenerateContent)")
_HEADERS = ("anthropic-version", "anthropic-beta")

Responder = Callable[[ModelRequest], ModelResponse | None]
"""Returns the response to a request, or None to let the request pass."""


def install(answer: Responder) -> None:
    after_import("httpx2?", lambda httpx: _patch(httpx, answer))


def _described(request: Any, content: bytes) -> "ModelRequest | None":
    path, gemini = _PATH.fullmatch(request.url.path), _GEMINI.fullmatch(request.url.path)
    try:
        body = json.loads(content) if path or gemini else None
    except ValueError:
        return None
    if gemini and isinstance(body, dict):
        own = {"model": gemini[1], "messages": body.pop("contents", []), "stream": gemini[2] != "generateContent"}
        prompt = {"system": body.pop("systemInstruction")} if "systemInstruction" in body else {}
        return {"route": ":generateContent", "headers": {}, "body": {**own, **prompt, **body}}
    if not (path and isinstance(body, dict) and ("model" in body or path[1]) and body.keys() & {"messages", "input"}):
        return None
    return {
        "route": path[2],
        "headers": {name: request.headers[name] for name in _HEADERS if name in request.headers},
        "body": body,
        # Azure's own parts of the address.
        "deployment": path[1] or "",
        "api_version": request.url.params.get("api-version", ""),
    }


def _patch(httpx: Any, answer: Responder) -> None:
    send, asend = httpx.HTTPTransport.handle_request, httpx.AsyncHTTPTransport.handle_async_request

    def answered(request: Any, content: bytes) -> Any:
        described = _described(request, content)
        if not (described and (response := answer(described))):
            return None
        return httpx.Response(response["status"], headers={"content-type": response["type"]}, text=response["text"])

    def handle(transport: Any, request: Any) -> Any:
        return answered(request, request.read()) or send(transport, request)

    async def ahandle(transport: Any, request: Any) -> Any:
        return answered(request, await request.aread()) or await asend(transport, request)

    httpx.HTTPTransport.handle_request, httpx.AsyncHTTPTransport.handle_async_request = handle, ahandle
