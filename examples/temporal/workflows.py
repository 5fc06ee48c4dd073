"""A refund that a model proposes and a person approves."""

from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

ONCE = {"start_to_close_timeout": timedelta(seconds=10), "retry_policy": RetryPolicy(maximum_attempts=1)}


@dataclass
class Refund:
    order: str
    cents: int


@workflow.defn
class RefundAgent:
    def __init__(self) -> None:
        self.approved_by = ""

    @workflow.signal
    def approve(self, user: str) -> None:
        self.approved_by = user

    @workflow.run
    async def run(self, order: str) -> str:
        refund = await workflow.execute_activity("decide", order, result_type=Refund, **ONCE)
        if refund.cents > 10_000:
            await workflow.wait_condition(lambda: bool(self.approved_by))
        receipt = await workflow.execute_activity("pay", refund, **ONCE)
        await workflow.execute_activity("notify", args=[order, receipt], **ONCE)
        return f"Refunded {refund.cents / 100:.2f} EUR"
