"""Asks a live model. The worker makes the call, with a key that this process never has."""

from contextvars import ContextVar
from typing import Any

from langchain_core.language_models import BaseChatModel

from ...protocol.messages import ModelRequest, ModelResponse
from ...sandbox import scopes
from ...wire import Wire
from ..values import plain
from .calls import ModelCall
from .fakes import ReplyParts

_generate = BaseChatModel._generate_with_cache  # before it is replaced
_FIELDS = ("id", "additional_kwargs", "response_metadata", "usage_metadata", "invalid_tool_calls")
under_way: ContextVar["tuple[ModelCall, Wire] | None"] = ContextVar("under_way", default=None)
"""The call of a LangChain model whose own client is now making the request."""


class Refused(BaseException):
    """The call was not made, or failed. It is not an `Exception`, or the provider's client would try again."""


def ask(call: ModelCall, wire: Wire) -> tuple[Any, ModelResponse | ReplyParts]:
    """Returns the live reply, and the form in which it is kept so that it is not paid for twice."""
    if call.http:
        return (response := relayed(call, wire, call.http)), response
    token, scope = under_way.set((call, wire)), scopes.stopping_at(scopes.NETWORK)
    scope.chance = None  # a model that runs here must not draw alike each time
    try:
        with scopes.entered(scope):
            reply: Any = _generate(call.model, call.messages, **call.options).generations[0].message
    except (Exception, scopes.Blocked) as error:
        if scope.blocked or call.sent is None:
            raise Refused(
                f"{type(call.model).__name__} cannot be asked live: only the protocols of OpenAI and Anthropic are"
                f" relayed ({type(error).__name__}). Write its reply instead."
            ) from None
        raise
    finally:
        under_way.reset(token)
    calls = [{part: made[part] for part in ("name", "args", "id")} for made in reply.tool_calls]
    fields = {name: value for name in _FIELDS if (value := getattr(reply, name, None))}
    return reply, plain({"content": reply.content, "tool_calls": calls, "fields": fields})


def relayed(call: ModelCall, wire: Wire, request: ModelRequest) -> ModelResponse:
    """Has the worker send the request, and returns the provider's response."""
    reply = wire.send({"type": "live", **request})
    if "refusal" in reply:
        raise Refused(reply["refusal"])
    call.sent = reply["sent"]
    return reply["response"]
