"""Calls a real model for a fork. The address and the key are the administrator's, and never enter the sandbox."""

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from django.db import transaction
from django.db.models import F
from urllib3 import Retry

from agentdebug.config import SourceConfig
from agentdebug.core.errors import BadInput, Conflict, Unavailable
from agentdebug.core.http import Client
from agentdebug.masking import MASKED_TEXT
from agentdebug.runner.protocol.jobs import LiveMode
from agentdebug.runner.protocol.messages import LiveReply, ModelRequest, ModelResponse
from agentdebug.runner.protocol.rows import JsonObject
from checkpoints.forks.inputs import live_requests
from checkpoints.forks.models import Bisection, Fork, Trial

OVERRIDES = ("prompt", "model", "temperature")
_HEADERS = ("anthropic-version", "anthropic-beta")
_ANSWER_SECONDS, _LONGEST_WAIT_SECONDS = 120, 20
_MAX_RESPONSE_BYTES = 32 * 2**20


class _SharedBudgetSpent(Exception):
    """The forks of a bisection have made all the calls that they may make together."""


class _Patience(Retry):
    def get_retry_after(self, response: Any) -> float | None:
        return min(super().get_retry_after(response) or 0, _LONGEST_WAIT_SECONDS) or None


# Only where the provider has said that it is busy, since any other request may have been paid for.
_RETRIES = _Patience(
    total=4,
    connect=0,
    read=0,
    other=0,
    status_forcelist=(429, 503, 529),
    allowed_methods=None,
    backoff_factor=0.5,
    raise_on_status=False,
)


def checked(source: SourceConfig, choices: Mapping[str, Any]) -> JsonObject:
    allowed = source.sandbox.live
    if not allowed.url:
        raise Conflict(
            f"No live model is allowed. An administrator can name one in [sources.{source.name}.sandbox.live]."
        )
    calls = choices.get("max_calls")
    if calls is not None and not 0 < calls <= allowed.max_calls:
        raise BadInput(f"A fork may make 1 to {allowed.max_calls} live calls.")
    given = {name: choices[name] for name in OVERRIDES if choices.get(name) not in (None, "")}
    given |= {"fresh": True} if choices.get("fresh") else {}
    return {**given, "max_calls": calls or allowed.max_calls}


def mode_of(fork: Fork) -> LiveMode:
    """A recorded reply is no answer to another prompt or model."""
    return "" if not fork.live else "always" if fork.live.keys() & {*OVERRIDES, "fresh"} else "fallback"


def relay(fork: Fork, source: SourceConfig, request: ModelRequest) -> LiveReply:
    def spend(limit: int) -> bool:
        unspent = Fork.objects.filter(pk=fork.pk, live_calls__lt=limit)
        shared = Bisection.objects.filter(pk__in=Trial.objects.filter(fork=fork).values("bisection"), state="running")
        with transaction.atomic():
            if not unspent.update(live_calls=F("live_calls") + 1):
                return False
            if shared.exists() and not shared.filter(live_calls__lt=F("max_calls")).update(
                live_calls=F("live_calls") + 1
            ):
                raise _SharedBudgetSpent
        return True

    try:
        return send(source, request, fork.live, spend)
    except _SharedBudgetSpent:
        return {"refusal": "The bisection's budget of live calls is spent."}


def send(
    source: SourceConfig, request: ModelRequest, choices: JsonObject | None, spend: Callable[[int], bool]
) -> LiveReply:
    """The response and what was sent, or a refusal. `spend` takes one call out of the budget that it is given."""
    allowed, route = source.sandbox.live, request["route"]
    if choices is None or not allowed.url:
        return {"refusal": "No live model is allowed."}
    if route not in live_requests.FIELDS:
        return {"refusal": "This model cannot be asked live: only the protocols of OpenAI and Anthropic are relayed."}
    body = request["body"] if route == "/embeddings" else _overridden(route, request["body"], choices)
    if objection := live_requests.objection(route, body):
        return {"refusal": f"{objection}, so it was not sent."}
    budget = min(choices.get("max_calls", allowed.max_calls), allowed.max_calls)
    if not spend(budget):
        return {"refusal": f"Its budget of live calls ({budget}) is spent."}
    key, body = source.expand(allowed.api_key), live_requests.unstored(route, body)
    azure = request.get("deployment") and (choices.get("model") if route != "/embeddings" else "")
    url = _address(source.expand(allowed.url), route, azure or request.get("deployment"), request.get("api_version"))
    headers = {name: str(value) for name, value in request["headers"].items() if name in _HEADERS}
    key_header = "x-api-key" if route == "/messages" else "api-key" if request.get("api_version") else ""
    headers |= {key_header: key} if key_header else {"Authorization": f"Bearer {key}"}
    try:
        response = _post(url, headers, body)
    except Unavailable as problem:
        return {"refusal": str(problem)}
    if response["status"] >= 300:  # the client would only try again, and spend the budget
        text = response["text"].replace(key, MASKED_TEXT) if key else response["text"]
        return {"refusal": f"The model endpoint answered {response['status']}: {text[:300]}"}
    return {"sent": body, "response": response}


def _address(configured: str, route: str, deployment: str | None, api_version: str | None) -> str:
    """For an Azure client, the configured address is the resource's endpoint, and the rest is the client's."""
    parts = urlsplit(configured)
    path, query = parts.path.rstrip("/"), dict(parse_qsl(parts.query))
    if api_version and "/deployments/" not in path and not path.endswith("/openai/v1"):
        path = path.removesuffix("/openai") + "/openai"
        path += f"/deployments/{quote(deployment, safe='').replace('..', '')}" if deployment else ""
    if api_version and not path.endswith("/openai/v1"):
        query = {"api-version": api_version, **query}
    return parts._replace(path=path + route, query=urlencode(query)).geturl()


def _post(url: str, headers: dict[str, str], body: JsonObject) -> ModelResponse:
    with (
        closing(Client("The model endpoint", _ANSWER_SECONDS, proxied=True, retries=_RETRIES)) as client,
        closing(client.send("POST", url, headers, json=body)) as answer,
    ):
        text = answer.opening(_MAX_RESPONSE_BYTES).decode(errors="replace")
    return {"status": answer.status, "type": answer.headers.get("Content-Type", "application/json"), "text": text}


def _overridden(route: str, body: JsonObject, choices: JsonObject) -> JsonObject:
    body = {**body, **{name: choices[name] for name in ("model", "temperature") if name in choices}}
    if "prompt" not in choices:
        return body
    field = "input" if route == "/responses" else "messages"
    if type(body[field]) is list:
        body[field] = [item for item in body[field] if item.get("role") not in ("system", "developer")]
    if route == "/chat/completions":
        return {**body, field: [{"role": "system", "content": choices["prompt"]}, *body[field]]}
    return {**body, "instructions" if route == "/responses" else "system": choices["prompt"]}
