"""Fills the demo's database by running the agent for a day's customers. Run it by path, with DEMO_DATA set."""

import os
import subprocess
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from agentdebug.demo.refunds import graph


class Case(NamedTuple):
    """One customer's conversation, and the trouble that is staged in it."""

    thread_id: str
    turns: tuple[str, ...]  # "approve" and "deny" answer the agent's question
    trouble: str = ""


LAST_HAPPY = 1016  # the customers up to this one gave five stars
KILLED = Case("support-1031", ("Order A-64 arrived in pieces.",), "killed")
CASES = [
    *(Case(f"support-10{n:02}", (f"Where is my order A-{20 + n}?",)) for n in range(1, 6)),
    *(Case(f"support-10{n:02}", (f"Order A-{20 + n} arrived broken.",)) for n in range(6, 11)),
    *(Case(f"support-10{n}", (f"A-{20 + n} is the wrong size.", "Thanks! When will I see it?")) for n in (11, 12, 13)),
    *(Case(f"support-10{n}", (f"I want to return C-{n}.", "approve")) for n in (14, 15, 16)),
    Case("support-1017", ("C-90 never worked. Refund it.", "deny")),
    Case("support-1018", ("Both A-18 and A-19 were scratched.",)),
    *(Case(f"support-10{n}", (f"Please refund C-{n + 20}, it leaks.",)) for n in (19, 20, 21, 22)),
    *(Case(f"support-10{n}", (f"Where is A-{n + 30}? It is late.",), "carrier") for n in (23, 24, 25, 26)),
    *(Case(f"support-10{n}", (f"A-{n + 30} came without its cable.",), "currency") for n in (27, 28)),
    Case("support-1029", ("A-59 is damaged, please refund it.",), "refused"),
    Case("support-1030", ("Order B-42 arrived broken.",)),
    # These end in "done", and raise nothing.
    *(Case(f"support-10{n}", (f"Where is A-{n + 40}, and what is in it?",), "token limit") for n in (32, 33)),
    Case("support-1034", ("The bleach in A-74 leaked over everything.",), "content filter"),
    Case("support-1035", ("A-75 is not what I ordered.",), "call as text"),
    Case("support-1036", ("Where is A-76? I need it by Friday.",), "lost parcel"),
    Case("support-1037", ("Where is my order A-77?", "Hello, where is A-78?"), "shared thread"),
]


def play(saver: SqliteSaver, case: Case) -> None:
    number = int(case.thread_id[-4:])
    customer = {
        "id": f"cus_{number * 7919 % 100_000:05}",
        "tier": "gold" if number % 3 == 0 else "standard",
        "earlier_refunds": number % 4,
        "currency": "EUR",
        "session_token": f"demo-{number:x}-not-a-real-secret",
    }
    if case.trouble == "currency":
        del customer["currency"]
    os.environ["DEMO_TROUBLE"] = case.trouble
    agent = graph.copy({"checkpointer": saver})
    rating = {"rating": 5} if number <= LAST_HAPPY else {}
    for position, text in enumerate(case.turns):
        user = f"u-{number + (500 if position and case.trouble == 'shared thread' else 0)}"
        config: Any = {
            "configurable": {"thread_id": case.thread_id},
            "metadata": {"graph_id": "refunds", "tier": customer["tier"], "user_id": user, **rating},
        }
        turn: Any = {"messages": [("user", text)], **({} if position else {"customer": customer})}
        # A failure is left in the thread, as in production.
        with suppress(*((Exception,) if case.trouble else ())):
            agent.invoke(Command(resume=text) if text in ("approve", "deny") else turn, config, durability="sync")


def main() -> None:
    dying = sys.argv[1:] == ["killed"]
    # The process that dies imports while the others play, and waits for its turn.
    victim = None if dying else subprocess.Popen([sys.executable, "-P", __file__, "killed"], stdin=subprocess.PIPE)
    if dying:
        sys.stdin.read()
    with SqliteSaver.from_conn_string(os.path.join(os.environ["DEMO_DATA"], "shop.sqlite")) as saver:
        for case in [KILLED] if dying else CASES:
            play(saver, case)
        if victim:
            victim.communicate()


if __name__ == "__main__":
    main()
