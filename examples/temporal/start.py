"""Starts four refunds. A-1 goes well, A-2 waits for approval, A-3 cannot notify, and A-4 times out."""

import asyncio
import os

from temporalio.client import Client


async def main() -> None:
    client = await Client.connect(os.environ.get("TEMPORAL_ADDRESS", "localhost:7233"))
    for order in ("A-1", "A-2", "A-3", "A-4"):
        await client.start_workflow("RefundAgent", order, id=order, task_queue="refunds")


if __name__ == "__main__":
    asyncio.run(main())
