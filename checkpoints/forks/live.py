"""Calls a real model for a fork. The address and the key are the administrator's, and never enter the sandbox."""

import json
import urllib.request
from collections.abc import Callable, Mapping
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError

from django.db.models import F

from agentdebug.access.masking import MASKED_TEXT
from agentdebug.config import SourceConfig
from agentdebug.errors import BadInput, Conflict
from agentdebug.runs.process import Frame
from checkpoints.forks.models import Fork

OVERRIDES = ("prompt", "model", "temperature")
_ROUTES = ("/chat/completions", "/messages", "/responses")
_HEADERS = ("anthropic-version", "anthropic-beta")
_ANSWER_SECONDS = 120
_MAX_RESPONSE_BYTES = 32 * 2**20


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """The key goes to the configured address alone."""


def checked(source: SourceConfig, choices: Mapping[str, Any]) -> Frame:
    allowed = source.sandbox.live
    if not allowed.url:
        raise Conflict(
            f"No live model is allowed. An administrator can name one in [sources.{source.name}.sandbox.live]."
        )
    calls = choices.get("max_calls")
    if calls is not None and not 0 < calls <= allowed.max_calls:
        raise BadInput(f"A fork may make 1 to {allowed.max_calls} live calls.")
    given = {name: choices[name] for name in OVERRIDES if choices.get(name) not in (None, "")}
    return {**given, "max_calls": calls or allowed.max_calls}


def mode_of(fork: Fork) -> str:
    """A recorded reply is no answer to another prompt or model."""
    return "" if not fork.live else "always" if fork.live.keys() & set(OVERRIDES) else "fallback"


def relay(fork: Fork, source: SourceConfig, request: Frame) -> Frame:
    def spend(limit: int) -> bool:
        unspent = Fork.objects.filter(pk=fork.pk, live_calls__lt=limit)
        return bool(unspent.update(live_calls=F("live_calls") + 1))

    return send(source, request, fork.live, spend)


def send(source: SourceConfig, request: Frame, choices: Frame | None, spend: Callable[[int], bool]) -> Frame:
    """The response and what was sent, or a refusal. `spend` takes one call out of the budget that it is given."""
    allowed, route = source.sandbox.live, request["route"]
    if choices is None or not allowed.url or route not in _ROUTES:
        return {"refusal": "No live model is allowed."}
    body = _overridden(route, request["body"], choices)
    kinds = {tool.get("type", "custom") for tool in body.get("tools") or ()}
    if kinds - {"function", "custom"} or "mcp_servers" in body:
        return {"refusal": "The request offers tools that the provider itself would run, so it was not sent."}
    budget = min(choices.get("max_calls", allowed.max_calls), allowed.max_calls)
    if not spend(budget):
        return {"refusal": f"Its budget of live calls ({budget}) is spent."}
    key = source.expand(allowed.api_key)
    headers = {name: str(value) for name, value in request["headers"].items() if name in _HEADERS}
    headers |= {"x-api-key": key} if route == "/messages" else {"Authorization": f"Bearer {key}"}
    try:
        response = _post(source.expand(allowed.url).rstrip("/") + route, headers, body)
    except (OSError, HTTPException, ValueError) as error:
        return {"refusal": f"The model endpoint did not answer ({type(getattr(error, 'reason', error)).__name__})."}
    if response["status"] >= 300:  # the client would only try again, and spend the budget
        text = response["text"].replace(key, MASKED_TEXT) if key else response["text"]
        return {"refusal": f"The model endpoint answered {response['status']}: {text[:300]}"}
    return {"sent": body, "response": response}


def _post(url: str, headers: dict[str, str], body: Frame) -> Frame:
    request = urllib.request.Request(url, json.dumps(body).encode(), {**headers, "Content-Type": "application/json"})
    try:
        response = urllib.request.build_opener(_NoRedirects).open(request, timeout=_ANSWER_SECONDS)
    except HTTPError as error:
        response = error
    with response:
        text = response.read(_MAX_RESPONSE_BYTES).decode(errors="replace")
        return {
            "status": response.status,
            "type": response.headers.get("Content-Type", "application/json"),
            "text": text,
        }


def _overridden(route: str, body: Frame, choices: Frame) -> Frame:
    body = {**body, **{name: choices[name] for name in ("model", "temperature") if name in choices}}
    if "prompt" not in choices:
        return body
    field = "input" if route == "/responses" else "messages"
    if type(body[field]) is list:
        body[field] = [item for item in body[field] if item.get("role") not in ("system", "developer")]
    if route == "/chat/completions":
        return {**body, field: [{"role": "system", "content": choices["prompt"]}, *body[field]]}
    return {**body, "instructions" if route == "/responses" else "system": choices["prompt"]}
