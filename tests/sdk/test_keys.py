"""The SDK against a provider that pays whenever it is called."""

import asyncio
import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.tools import tool

from agentdebug.sdk import Held, Ledger, LedgerUnavailable, Refused

OUTCOMES = ["paid", "refused", "lost before", "lost after"]


def provider(book):
    def pay(order, outcome="paid"):
        if outcome == "refused":
            raise Refused
        if outcome != "lost before":
            book.append(order)
        if outcome != "paid":
            raise TimeoutError
        return {"receipt": len(book)}

    return pay


@given(st.lists(st.tuples(st.sampled_from("AB"), st.sampled_from(OUTCOMES)), max_size=8))
def test_no_sequence_of_tries_pays_an_order_twice(tries):
    book, states = [], {}
    with tempfile.TemporaryDirectory() as folder:
        pay = Ledger(f"{folder}/ledger.db").operation(key="order", identity=["order"])(provider(book))
        for order, outcome in tries:
            before = states.get(order, "failed")
            try:
                assert pay(order, outcome) == {"receipt": book.index(order) + 1}
                states[order] = "confirmed"
            except Held:
                assert before == "unknown"
            except (Refused, TimeoutError):
                assert before == "failed"
                states[order] = "failed" if outcome == "refused" else "unknown"
        if tries:
            with closing(sqlite3.connect(f"{folder}/ledger.db")) as db:
                assert dict(db.execute("SELECT business_key, state FROM agentdebug_operations")) == states
    assert len(book) == len(set(book))


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_racing_callers_pay_once(backend, request, tmp_path):
    url = request.getfixturevalue("postgres").create() if backend == "postgres" else tmp_path / "ledger.db"

    def race(guard):
        book = []
        pay = guard(provider(book))

        def attempt(_):
            with suppress(Held):
                pay("A")

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(attempt, range(8)))
        return len(book)

    assert (race(Ledger(url).operation(key="order")), race(lambda unguarded: unguarded)) == (1, 8)


def test_only_an_idempotent_call_is_sent_again_and_under_its_first_id(tmp_path):
    sent = []

    @tool
    @Ledger(tmp_path / "ledger.db").operation(key="refund-{order}", idempotent=True)
    async def refund(order: str, cents: int, *, operation_id: str) -> str:
        """Refund an order."""
        sent.append(operation_id)
        if len(sent) == 1:
            raise TimeoutError
        return "done"

    def call(cents):
        return asyncio.run(refund.ainvoke({"order": "A", "cents": cents}))

    assert list(refund.args) == ["order", "cents"]
    with pytest.raises(TimeoutError):
        call(5)
    with pytest.raises(Held, match="other arguments"):
        call(9000)
    assert (call(5), call(5), sent) == ("done", "done", [sent[0]] * 2)


def test_nothing_is_sent_without_the_ledger(tmp_path):
    book = []
    with pytest.raises(LedgerUnavailable):
        Ledger(tmp_path / "no-folder/ledger.db").operation(key="order")(provider(book))("A")
    assert book == []
