"""A model that follows a script, so that the demo needs no key. It has one deliberate bug, for the user to find."""

import json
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
        reply = _reply(messages)
        read = sum(len(message.text) for message in messages) // 3 + 180
        written = len(reply.text) // 3 + 24 * len(reply.tool_calls)
        reply.usage_metadata = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        return ChatResult(generations=[ChatGeneration(message=reply)])


def _calling(text: str, *calls: tuple[str, dict[str, Any]]) -> AIMessage:
    return AIMessage(
        text, tool_calls=[{"name": name, "args": args, "id": f"call_{uuid.uuid4().hex[:12]}"} for name, args in calls]
    )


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
        return AIMessage(f"Good news: {last.text}")
    if last.name == "issue_refund":
        if last.status == "error":
            return AIMessage(f"I am sorry, I cannot refund this order. {last.text}")
        return AIMessage(f"Done. {last.text} Is there anything else I can help with?")
    found = [json.loads(message.text) for message in messages[-len(orders) :]]
    # The bug: an imported order's total is already in cents.
    refunds = [{"order_id": order["id"], "cents": round(float(order["total"]) * 100)} for order in found]
    return _calling("I am sorry about that. I will refund the full amount.", *(("issue_refund", r) for r in refunds))
