"""A support agent that looks up orders and refunds them, with a person approving large amounts."""

import json
import os
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage, AnyMessage, SystemMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

from agentdebug.demo import payments
from agentdebug.demo.scripted import ScriptedModel
from agentdebug.sdk import Ledger

APPROVAL_FROM_CENTS = 10_000
ITEMS = ["desk lamp", "kettle", "rain jacket", "headphones", "espresso machine", "bookshelf", "running shoes"]

ledger = Ledger(os.path.join(os.environ["DEMO_DATA"], "shop.sqlite"))
model = ScriptedModel()


def _price(order_id: str) -> int:
    return int(order_id[2:]) * 100 + (0 if order_id[0] in "AB" else 10_000)


@tool
def lookup_order(order_id: str) -> str:
    """Look up an order."""
    number, cents = int(order_id[2:]), _price(order_id)
    total = str(cents) if order_id[0] == "B" else f"{cents / 100:.2f}"
    origin = {"imported_from": "old shop, totals in cents"} if order_id[0] == "B" else {}
    return json.dumps({"id": order_id, "item": ITEMS[number % len(ITEMS)], "total": total, **origin})


@tool
def track_parcel(order_id: str) -> str:
    """Ask the carrier where a parcel is."""
    if os.environ.get("DEMO_TROUBLE") == "carrier":
        raise TimeoutError(f"the carrier did not answer within 30 s for {order_id}")
    if os.environ.get("DEMO_TROUBLE") == "lost parcel":
        return f"Error: the carrier has no parcel for {order_id}."
    return f"{order_id} left the depot this morning and arrives tomorrow."


@tool
@ledger.operation(key="order_id", timeout=2)
def issue_refund(order_id: str, cents: int, *, operation_id: str) -> str:
    """Refund an order to the customer's card."""
    return f"Refunded {cents / 100:.2f} EUR, receipt {payments.refund(order_id, cents, operation_id)}."


class State(TypedDict, total=False):
    messages: Annotated[list[AnyMessage], add_messages]
    customer: dict[str, Any]
    phase: str
    refund: dict[str, Any]


class PolicyState(TypedDict, total=False):
    customer: dict[str, Any]
    refund: dict[str, Any]
    risk: float


def _calls(state: State) -> list[Any]:
    last = state["messages"][-1]
    return last.tool_calls if isinstance(last, AIMessage) else []


def assistant(state: State) -> State:
    prompt = SystemMessage(f"You help {state['customer']['tier']} customers of a web shop.")
    reply = model.invoke([prompt, *state["messages"]])
    if refunds := [call["args"] for call in reply.tool_calls if call["name"] == "issue_refund"]:
        summary = {"orders": [args["order_id"] for args in refunds], "cents": sum(args["cents"] for args in refunds)}
        return {"messages": [reply], "phase": "refunding", "refund": summary}
    return {"messages": [reply], "phase": "checking" if reply.tool_calls else "answered"}


def score(state: PolicyState) -> PolicyState:
    return {"risk": round(0.1 * state["customer"]["earlier_refunds"], 1)}


def decide(state: PolicyState) -> PolicyState:
    return {"refund": {**state["refund"], "risk": state["risk"], "currency": state["customer"]["currency"]}}


def approve(state: State) -> State:
    cents = sum(call["args"]["cents"] for call in _calls(state))
    question = {"question": f"Refund {cents / 100:,.2f} EUR?", "cents": cents, "answers": ["approve", "deny"]}
    if cents < APPROVAL_FROM_CENTS or interrupt(question) == "approve":
        return {"phase": "approved"}
    denials: list[AnyMessage] = [
        ToolMessage("A reviewer declined it.", tool_call_id=call["id"], name=call["name"], status="error")
        for call in _calls(state)
    ]
    return {"phase": "declined", "messages": denials}


def refund_fits_order(state: State) -> str | None:
    """An invariant, which the doctor checks at every step."""
    for call in _calls(state) if state["messages"] else ():
        if call["name"] == "issue_refund" and call["args"]["cents"] > (paid := _price(call["args"]["order_id"])):
            return f"a refund of {call['args']['cents']} cents is due for an order of {paid} cents"
    return None


def after_assistant(state: State) -> str:
    return {"refunding": "policy", "checking": "tools"}.get(state["phase"], END)


policy = StateGraph(PolicyState).add_sequence([score, decide]).add_edge(START, "score").compile()

builder = StateGraph(State)
builder.add_node(assistant).add_node("policy", policy).add_node(approve)
builder.add_node("tools", ToolNode([lookup_order, track_parcel, issue_refund], handle_tool_errors=False))
builder.add_edge(START, "assistant").add_edge("policy", "approve").add_edge("tools", "assistant")
builder.add_conditional_edges("assistant", after_assistant, ["policy", "tools", END])
builder.add_conditional_edges("approve", lambda s: "tools" if _calls(s) else "assistant", ["tools", "assistant"])
graph = builder.compile()
