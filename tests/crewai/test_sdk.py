"""The ledger's SDK inside a real flow."""

import subprocess

import pytest

from tests.support.crewai import shop_in

pytestmark = pytest.mark.sources
FLOW = """
import os, shop
from agentdebug.sdk import Held, Ledger
from crewai.flow.flow import Flow, start

ledger = Ledger(f"{shop.DATA}/ledger.sqlite")

def pay(order):
    return shop.post("refund", order=order, cents=1)

ways = {"bare": pay, "keyless": ledger.operation(name="a")(pay), "keyed": ledger.operation(name="b", key="order")(pay)}

class Paying(Flow):
    @start()
    def paying(self):
        ways[self.state["way"]](self.state["id"])

ledger.quarantine("stopped", "It is disputed.")
for id_, way in [*zip(ways, ways), ("stopped", "keyed")] * 2:
    try:
        Paying().kickoff({"id": id_, "way": way})
    except Held as held:
        print("HELD", id_, held)
ways["keyless"]("outside")
os.environ["AGENTDEBUG_THREAD"] = "resumed"
try:
    Paying().kickoff({"id": "resumed", "way": "keyless"})
except Held as held:
    print("HELD resumed", held)
"""


def test_a_key_stops_a_repeat_and_a_call_in_quarantine_or_resumed_without_one_is_held(tmp_path):
    with shop_in(tmp_path) as shop:
        env = {**shop.installation.env, **shop.settings}
        done = subprocess.run([shop.python, "-c", FLOW], cwd=shop.project, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        sent = sorted(refund["order"] for refund in shop.sent("refund"))
        assert sent == ["bare", "bare", "keyed", "keyless", "keyless", "outside"]
        assert "so a needs key=" in done.stdout and "HELD stopped The thread is quarantined" in done.stdout
