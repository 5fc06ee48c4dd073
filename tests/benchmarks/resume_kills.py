"""Kills the worker of a resume at random moments, and counts payments: python -m tests.benchmarks.resume_kills

Each thread pays two wages through the ledger, or makes one charge outside it. A resume that is held is put right as a
person would: they read the provider's book, settle or repair, and resume again.
"""

import argparse
import itertools
import random
import sys
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

from tests.support.faults import Deployment
from tests.support.servers import execute, wait_for

DUE = {"payroll": 2, "checkout": 1}
_SLOW_EFFECTS = """

quick_effect = effect


def effect(*arguments):
    time.sleep(0.15)
    quick_effect(*arguments)
    time.sleep(0.15)
"""


def waiting_thread(team, graph_name):
    thread = f"{graph_name}-{uuid.uuid4().hex[:8]}"
    with team.orders.graph(thread) as (graph, config):
        values = {"order": thread, "cents": 5, "guarded": graph_name == "payroll"}
        graph.invoke(values, config, interrupt_after=["quote"])
    return thread


def resume(team, thread):
    """Approved, and just about to run the agent's first node."""
    team.approve("resumes", made := team.operator.create("resumes", thread_id=thread))
    started = "SELECT started FROM repairs_resume WHERE id = %s"

    wait_for(lambda: execute(team.database, started, [made["id"]])[0][0], 60, "the resume to start")
    return made


def put_right(team, thread):
    for operation in team.operator.get("sources/default/operations", q=thread, state="unsettled"):
        route = f"sources/default/operations/{operation['id']}"
        wait_for(lambda route=route: team.operator.get(route)["state"] == "unknown")
        paid = any(operation["id"] in effect for effect in team.orders.effects(thread))
        said = {"outcome": "confirmed", "result": "w_1"} if paid else {"outcome": "failed"}
        made = team.operator.post(f"{route}/settle", 202, **said, evidence="the provider's book")
        team.operator.settled("settlements", made) if paid else team.approver.approve("settlements", made)
    if thread.startswith("checkout") and team.orders.effects(thread) and team.orders.state(thread).next == ("charge",):
        repair = team.operator.create(
            "repairs", thread_id=thread, set={"receipt": "r"}, as_node="charge", reason="paid"
        )
        team.approver.approve("repairs", repair)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=60)
    wanted, chance, endings, surplus = parser.parse_args().kills, random.Random(0), Counter(), Counter()
    with tempfile.TemporaryDirectory() as folder, Deployment(Path(folder)) as team:
        with (Path(folder) / "agent/orders.py").open("a") as code:
            code.write(_SLOW_EFFECTS)
        team.worker("sandbox")
        worker = team.worker("production")
        for graph_name in itertools.cycle(DUE):
            thread = waiting_thread(team, graph_name)
            while team.orders.state(thread).next:
                made = resume(team, thread)
                if killed := endings.total() < wanted:
                    time.sleep(chance.uniform(0, 0.4 * DUE[graph_name]))
                    worker.kill()
                    worker = team.worker("production")
                ending = team.operator.settled("resumes", made)["state"]
                endings[ending] += killed
                put_right(team, thread)
            surplus[len(team.orders.effects(thread)) - DUE[graph_name]] += 1
            if endings.total() >= wanted:
                break
    print(f"{endings.total()} kills in {surplus.total()} threads. The resumes ended as: {dict(+endings)}.")
    print(f"Threads by payments too many: {dict(surplus)}")
    return int(set(surplus) != {0})


if __name__ == "__main__":
    sys.exit(main())
