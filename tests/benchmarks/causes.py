"""How often `trace` and `why` are right on tau-bench's conversations, and what they cost beside a thread's page."""

import json
import re
import tempfile
from functools import partial
from pathlib import Path

from tests.benchmarks.measuring import Result, reported, side_by_side, within
from tests.support.chats import Chats, exchange, reply
from tests.support.dashboard import Installation

TARGET, MESSAGES, GOOD_THREADS = 3, 200, 6  # as many as are ever compared
TAU_EFFECTS = ["book_*", "cancel_*", "update_*", "send_*"]
_ID = re.compile(r"(_id|flight_number)$")


def _share(work, right, total, target):
    figure = f"{right:,} of {total:,}"
    return Result(work, figure, f"{right / total:.1%}", f"{target:.0%}", right >= target * total)


def accuracy(folder):
    """`folder` holds `threads.sqlite` and `labels.json`, which has each failed run's first wrong write."""
    labels = json.loads((folder / "labels.json").read_text())
    passing = {label["task_id"] for label in labels.values() if label["reward"] == 1}
    with (
        tempfile.TemporaryDirectory() as home,
        Installation(home).serving("serve", folder / "threads.sqlite") as served,
    ):
        get = served.indexed(600).api().get
        traced = [entry for thread in labels for entry in get("sources/default/trace", id=thread)]
        ask = partial(get, "sources/default/why", good="reward=1", effect=TAU_EFFECTS)
        comparable = [thread for thread, label in labels.items() if label["task_id"] in passing]
        answers = {same: {thread: ask(id=thread, same=same) for thread in comparable} for same in ("task_id", "")}
    ids = [entry for entry in traced if _ID.search(entry["path"])]
    yield _share("Ids that are traced", sum(bool(entry["origins"]) for entry in ids), len(ids), 0.99)
    yield _share("Arguments that are traced", sum(bool(entry["origins"]) for entry in traced), len(traced), 0.94)
    whole = sum(bool(entry["origins"]) and not entry["by_parts"] for entry in traced)
    yield reported(
        "Of those, whole and not by their parts", f"{whole:,} of {len(traced):,}", f"{whole / len(traced):.1%}"
    )
    for same, found in answers.items():
        for work, results in _judged(found, labels).items():
            if same:
                yield _share(work, sum(results), len(results), 1)
            else:
                yield reported(f"{work}, by similarity", f"{sum(results)} of {len(results)}")


def _judged(found, labels):
    wrong, missing, quiet = [], [], []
    for thread, answer in found.items():
        label, first = labels[thread], (answer["suspects"] or [{}])[0]
        if label["kind"] == "wrong-write":
            wrong.append((first.get("kind"), first.get("step")) == ("wrong_effect", label["first_wrong"]["step"]))
        elif label["kind"] == "missing-write":
            tools = {write.partition("{")[0] for write in label["missing_writes"]}
            missing.append(first.get("kind") == "missing_effect" and any(tool in first["message"] for tool in tools))
        elif label["kind"] == "passed" and answer["compared_with"]:
            quiet.append(not any(suspect["kind"].endswith("effect") for suspect in answer["suspects"]))
    return {"The wrong effect is first": wrong, "The missing effect is first": missing, "No alarm in a good run": quiet}


def _conversation(chats, thread, last_cents, metadata):
    """Turns of eight messages: a request, two lookups, a refund and a reply."""
    for turn in range(MESSAGES // 8):
        order, cents = f"A-{1000 + turn}", 4200 + turn
        lines = [{"sku": f"SKU-{turn}-{n}", "price": f"{n + 3}.50", "shipped": "2026-03-02"} for n in range(8)]
        chats.turn(
            f"Order {order} of March 2nd arrived broken. I would like my money back, please.",
            *exchange("lookup_order", json.dumps({"total": f"{cents / 100:.2f}", "lines": lines}), order_id=order),
            *exchange("check_stock", "There are 4 left.", sku=lines[0]["sku"], day="2026-03-02"),
            *exchange("refund", "Refunded.", order_id=order, cents=last_cents if turn == MESSAGES // 8 - 1 else cents),
            reply("I am sorry about that. The refund is on its way, and takes five working days."),
            thread=thread,
            metadata=metadata,
        )


def speed(url):
    with tempfile.TemporaryDirectory() as folder:
        chats, right = Chats(Path(folder), url), 4199 + MESSAGES // 8
        _conversation(chats, "wrong", 100 * right, {"task": 1, "reward": 0})
        for number in range(GOOD_THREADS):
            _conversation(chats, f"good-{number}", right, {"task": 1, "reward": 1})
        with Installation(Path(folder, "home")).serving("serve", chats.url) as served:
            get, session = served.indexed().api().get, served.session()
            why = partial(get, "sources/default/why", id="wrong", same="task", good="reward=1", effect="refund")
            assert why()["suspects"][0]["kind"] == "wrong_effect"

            def page():
                session.get(f"{served.url}/sources/default/thread", params={"id": "wrong"}).raise_for_status()

            trace = partial(get, "sources/default/trace", id="wrong")
            yield within(f"trace, beside the page of {MESSAGES} messages", *side_by_side(page, trace, 21), TARGET)
            yield within(f"why with {GOOD_THREADS} good threads, beside it", *side_by_side(page, why, 21), TARGET)
