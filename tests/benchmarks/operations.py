"""What an operation adds to a step, beside a checkpoint write on the same database."""

import statistics
import time

from langgraph.graph import END

from agentdebug.sdk import Ledger
from tests.benchmarks.measuring import within
from tests.support.orders import saver_at
from tests.support.payments import chain


def measure(url):
    pay, writes, calls = Ledger(url).operation()(lambda cents: "paid"), {}, {}

    def timed(work, times):
        def run(*arguments):
            started = time.perf_counter()
            result = work(*arguments)
            times.append(time.perf_counter() - started)
            return result

        return run

    def run(saver, thread, steps):
        """Pauses after so many more steps."""
        paying = timed(pay, calls.setdefault(thread, []))
        saver.put = timed(put, writes.setdefault(thread, []))
        builder = chain(lambda state: {"note": paying(5), "turns": state["turns"] + 1})
        builder.add_conditional_edges("n0", lambda state: "n0" if state["turns"] < steps else END)
        config = {"configurable": {"thread_id": thread}, "recursion_limit": 10_000}
        builder.compile(saver).invoke({"turns": 0}, config, durability="sync")

    with saver_at(url) as saver:
        put = saver.put
        run(saver, "old", 1000)
        for number in range(10):
            run(saver, f"young-{number}", 15)
            run(saver, "old", 10)
    young = statistics.median(seconds for number in range(10) for seconds in calls[f"young-{number}"][5:])
    yield within(
        "An operation, against a checkpoint write", statistics.median(writes["old"]), statistics.median(calls["old"]), 4
    )
    yield within("An operation at step 1,000, against step 10", young, statistics.median(calls["old"][1000:]), 1.25)
