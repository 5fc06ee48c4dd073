"""A model that follows a script, so that the demo needs no key. It has one deliberate bug, for the user to find."""

import json
import os
import re
import uuid
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult


class ScriptedModel(BaseChatModel):
    model_name: str = "scripted"

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        reply, reason = _troubled(_reply(messages), os.environ.get("DEMO_TROUBLE", ""))
        # It gives a real model's name, so that the demo's calls have a price.
        reply.response_metadata = {"model_name": "gpt-4o", "finish_reason": reason}
        read = sum(len(message.text) for message in messages) // 3 + 180
        written = len(reply.text) // 3 + 24 * len(reply.tool_calls)
        reply.usage_metadata = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        return ChatResult(generations=[ChatGeneration(message=reply)])


def _calling(text: str, *calls: tuple[str, dict[str, Any]]) -> AIMessage:
    return AIMessage(
        text, tool_calls=[{"name": name, "args": args, "id": f"call_{uuid.uuid4().hex[:12]}"} for name, args in calls]
    )


def _troubled(reply: AIMessage, trouble: str) -> tuple[AIMessage, str]:
    """Returns the reply as a provider with this trouble would give it, and the reason why it ended."""
    if trouble == "token limit" and not reply.tool_calls:
        return AIMessage(reply.text[:39]), "length"
    if trouble == "content filter":
        return AIMessage(""), "content_filter"
    if trouble == "call as text":
        call = {"name": reply.tool_calls[0]["name"], "arguments": reply.tool_calls[0]["args"]}
        return AIMessage(f"<tool_call>{json.dumps(call)}</tool_call>"), "stop"
    return reply, "tool_calls" if reply.tool_calls else "stop"


def _reply(messages: list[BaseMessage]) -> AIMessage:
    last = messages[-1]
    request = next(message.text for message in reversed(messages) if isinstance(message, HumanMessage))
    orders = re.findall(r"[A-Z]-\d+", request)
    if not isinstance(last, ToolMessage):
        if not orders:
            return AIMessage("You are welcome. Refunds reach your card within **five working days**.")
        lookups = [("lookup_order", {"order_id": order}) for order in orders]
        parcels = [("track_parcel", {"order_id": order}) for order in orders if "where" in request.lower()]
        return _calling("", *lookups, *parcels)
    if last.name == "track_parcel":
        return AIMessage("It arrives tomorrow." if last.text.startswith("Error") else f"Good news: {last.text}")
    if last.name == "issue_refund":
        if last.status == "error":
            return AIMessage(f"I am sorry, I cannot refund this order. {last.text}")
        return AIMessage(f"Done. {last.text} Is there anything else I can help with?")
    found = [json.loads(message.text) for message in messages[-len(orders) :]]
    # The bug: an imported order's total is already in cents.
    refunds = [{"order_id": order["id"], "cents": round(float(order["total"]) * 100)} for order in found]
    return _calling("I am sorry about that. I will refund the full amount.", *(("issue_refund", r) for r in refunds))
