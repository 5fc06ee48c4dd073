"""A fake payment provider. It keeps one line for each refund, and would happily pay twice."""

import json
import os
import signal
from pathlib import Path

from agentdebug.sdk import Refused


def refund(order_id: str, cents: int, reference: str) -> str:
    trouble = os.environ.get("DEMO_TROUBLE")
    if trouble == "refused":
        raise Refused("the card was closed by its issuer")
    receipt = f"re_{reference[-8:]}"
    with (Path(os.environ["DEMO_DATA"]) / "refunds.jsonl").open("a") as book:
        book.write(json.dumps({"order_id": order_id, "cents": cents, "receipt": receipt}) + "\n")
    if trouble == "killed":
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    return receipt
