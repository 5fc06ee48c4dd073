"""A flow that refunds an order: it looks the order up, has a crew pay it, and writes to the customer."""

from pathlib import Path

from crewai import Agent, Crew, Task
from crewai.flow.flow import Flow, listen, start
from crewai.tools import BaseTool
from pydantic import BaseModel
from scripted import ScriptedModel

HERE = Path(__file__).parent
ORDERS = {"A-1": 1999, "A-2": 4200, "A-3": 2600}


class IssueRefund(BaseTool):
    name: str = "issue_refund"
    description: str = "Sends money back to the customer."

    def _run(self, order: str, cents: int) -> str:
        with open(HERE / "payments.log", "a") as log:
            print(order, cents, file=log)
        return f"Refunded {cents / 100:.2f} EUR."


class Claim(BaseModel):
    order: str = ""
    email: str = ""
    cents: int = 0
    receipt: str = ""


class RefundFlow(Flow[Claim]):
    @start()
    def look_up(self):
        self.state.cents = ORDERS[self.state.order]

    @listen(look_up)
    def pay(self):
        cashier = Agent(
            role="cashier",
            goal="Pay refunds",
            backstory="You work for a web shop.",
            llm=ScriptedModel(model="scripted"),
            tools=[IssueRefund()],
        )
        asked = f"Refund {self.state.cents} cents of order {self.state.order}."
        task = Task(name="payment", description=asked, expected_output="A receipt", agent=cashier)
        self.state.receipt = Crew(agents=[cashier], tasks=[task]).kickoff().raw
        if "@" not in self.state.email:
            raise ValueError(f"The receipt cannot be sent to {self.state.email!r}.")

    @listen(pay)
    def close(self):
        return f"Order {self.state.order} is closed."
