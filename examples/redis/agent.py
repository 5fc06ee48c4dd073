"""A refund agent that keeps its threads in Redis. Run this file to start a thread that fails after it has paid."""

import os
import sys
from pathlib import Path
from typing import TypedDict

from langgraph.checkpoint.redis import RedisSaver
from langgraph.graph import START, StateGraph

from agentdebug.sdk import Ledger

HERE = Path(__file__).resolve().parent
ledger = Ledger(str(HERE / "ledger.sqlite"))


class Refund(TypedDict, total=False):
    order: str
    cents: int
    email: str
    outcome: str


@ledger.operation(key="order")
def pay_back(order: str, cents: int) -> str:
    """Stands for a payment service. Each line of payments.txt is one payment."""
    with (HERE / "payments.txt").open("a") as payments:
        payments.write(f"{order} {cents}\n")
    return f"refund of {order}"


def refund(state: Refund) -> Refund:
    receipt = pay_back(state["order"], state["cents"])
    if "@" not in state["email"]:
        raise ValueError("The receipt cannot be sent, as that is no email address.")
    return {"outcome": f"Sent the {receipt} to {state['email']}."}


builder = StateGraph(Refund).add_node(refund).add_edge(START, "refund")
graph = builder.compile()

if __name__ == "__main__":
    with RedisSaver.from_conn_string(os.environ.get("REDIS_URL", "redis://localhost:6379")) as saver:
        saver.setup()
        agent = builder.compile(checkpointer=ledger.guard(saver))
        order: Refund = {"order": "A-64", "cents": 4200, "email": "ana.example.com"}
        try:
            agent.invoke(order, {"configurable": {"thread_id": "refund-1"}}, durability="sync")
        except ValueError as error:
            sys.exit(f"refund-1 failed: {error}")
