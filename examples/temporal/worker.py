"""Runs the refund workflow and its activities. Each payment is a line in payments.log."""

import asyncio
import os
from pathlib import Path

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker
from workflows import Refund, RefundAgent

HERE = Path(__file__).parent


@activity.defn
async def decide(order: str) -> Refund:
    """Stands for a model, which has taken the cents of order A-2 for euros."""
    return Refund(order, 420_000 if order == "A-2" else 4_200)


@activity.defn
async def pay(refund: Refund) -> str:
    with (HERE / "payments.log").open("a") as log:
        log.write(f"{refund.order} {refund.cents}\n")
    if refund.order == "A-4":
        raise TimeoutError("The bank did not answer.")
    return f"receipt-{refund.order}"


@activity.defn
async def notify(order: str, receipt: str) -> None:
    if order == "A-3" and not (HERE / "mailbox-fixed").exists():
        raise ApplicationError("There is no such mailbox.", type="BadAddress", non_retryable=True)


async def main() -> None:
    client = await Client.connect(os.environ.get("TEMPORAL_ADDRESS", "localhost:7233"))
    await Worker(client, task_queue="refunds", workflows=[RefundAgent], activities=[decide, pay, notify]).run()


if __name__ == "__main__":
    asyncio.run(main())
