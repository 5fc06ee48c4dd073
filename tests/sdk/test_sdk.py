"""The SDK inside a graph, in this process."""

import asyncio
import sqlite3
from contextlib import closing, nullcontext
from decimal import Decimal

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.config import get_config
from langgraph.types import Command, RetryPolicy, interrupt

from agentdebug.sdk import Held, Ledger, LedgerUnavailable, Refused, places
from tests.support.orders import saver_at
from tests.support.payments import Model, chain
from tests.support.servers import execute

THREAD = {"configurable": {"thread_id": "t"}}


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger.db")


@pytest.fixture
def saver(tmp_path):
    with saver_at(tmp_path / "threads.db") as made:
        yield made


def test_the_private_names_of_langgraph_that_it_relies_on(saver):
    seen = {}

    def look(state):
        interrupt("?")
        seen.update(get_config()["configurable"])

    graph = chain(look).compile(saver)
    for value in ({}, Command(resume="yes")):
        graph.invoke(value, THREAD, durability="exit")
    assert seen[places.SAVER].get_tuple(THREAD)
    assert (seen[places.DURABILITY], seen[places.SCRATCHPAD].resume) == ("exit", ["yes"])
    assert seen[places.RUNTIME].execution_info.node_first_attempt_time


@pytest.mark.parametrize("strictly", [False, True])
@pytest.mark.parametrize(("later", "paid"), [(10, [10]), (9000, [])])
def test_an_approval_covers_the_price_that_was_shown(strictly, later, paid, ledger, saver):
    prices, book = [10], []
    pay = ledger.operation(approval=strictly)(lambda cents: book.append(cents))

    def checkout(state):
        if strictly or interrupt({"question": "Pay?", "cents": prices[-1]}):
            pay(prices[-1])

    graph = chain(checkout).compile(saver)
    graph.invoke({}, THREAD)
    prices.append(later)
    with nullcontext() if paid else pytest.raises(Held, match="A person has to decide"):
        graph.invoke(Command(resume=True), THREAD)
    assert book == paid


def test_an_approval_is_for_one_call_and_a_denial_sends_nothing(ledger, saver):
    book = []
    pay = ledger.operation(approval=lambda cents: cents > 5)(lambda cents: book.append(cents))
    graph = chain(lambda state: {"receipts": [pay(1), pay(10), pay(10)]}).compile(saver)
    for value in ({}, Command(resume="approve")):
        assert graph.invoke(value, THREAD)["__interrupt__"][0].value["args"] == {"cents": 10}
    with pytest.raises(Refused):
        graph.invoke(Command(resume="deny"), THREAD)
    assert book == [1, 10]


def test_an_amount_that_the_person_typed_is_paid(ledger, saver):
    book = []
    pay = ledger.operation()(lambda cents: book.append(cents))
    graph = chain(lambda state: pay(interrupt({"cents": 10})["instead"])).compile(saver)
    for value in ({}, Command(resume={"instead": 8})):
        graph.invoke(value, THREAD)
    assert book == [8]


def test_neither_retries_nor_the_model_get_past_an_unknown_outcome(ledger, saver):
    book = []

    @tool
    @ledger.operation()
    def pay(memo: str) -> str:
        """Pay."""
        book.append(memo)
        raise TimeoutError

    def agent(memo, retries):
        retrying = ToolRetryMiddleware(max_retries=retries, initial_delay=0)
        return create_agent(Model(memo=memo), [pay], middleware=[retrying], checkpointer=saver)

    opening, other = {"messages": [("user", "Pay.")]}, {"configurable": {"thread_id": "other"}}
    with pytest.raises(Held, match="outcome is unknown"):
        agent("rent", 3).invoke(opening, THREAD)
    agent("rent", 0).invoke(opening, other)  # the model is told of the error, and may try again
    for memo in ("rent", "the rent"):
        with pytest.raises(Held):
            agent(memo, 0).invoke(opening, other)
    with pytest.raises(Held):
        chain(
            lambda s: pay.invoke("gas"), retry_policy=RetryPolicy(retry_on=Exception, initial_interval=0)
        ).compile().invoke({})
    assert book == ["rent", "rent", "gas"]


def test_async_calls_and_results_that_json_would_change(ledger, tmp_path):
    book = []

    @ledger.operation()
    async def pay(cents):
        book.append(cents)
        return Decimal("1.10"), {"at": b"\x00"}

    async def checkout(state):
        results.extend(await asyncio.gather(pay(1), pay(2)))
        interrupt("?")

    async def main():
        async with AsyncSqliteSaver.from_conn_string(str(tmp_path / "threads.db")) as saver:
            for value in ({}, Command(resume=True)):
                await chain(checkout).compile(saver).ainvoke(value, THREAD)

    results = []
    asyncio.run(main())
    assert (sorted(book), results) == ([1, 2], [(Decimal("1.10"), {"at": b"\x00"})] * 4)


def test_a_quarantined_thread_sends_and_stores_nothing(ledger, saver):
    book = []
    pay = ledger.operation(key="order")(lambda order: book.append(order))
    graph = chain(lambda state: pay("A")).compile(saver)
    ledger.quarantine("t", "under repair")
    with pytest.raises(Held, match="quarantined: under repair"):
        graph.invoke({}, THREAD)
    stored = len(list(saver.list(THREAD)))
    ledger.guard(saver)
    with pytest.raises(Held, match="quarantined"):
        chain(lambda state: {"note": "x"}).compile(saver).invoke({}, THREAD)
    assert (book, len(list(saver.list(THREAD)))) == ([], stored)
    ledger.release("t")
    graph.invoke(None, THREAD)
    assert book == ["A"]


def test_tables_of_a_newer_version_are_not_touched(ledger, tmp_path):
    ledger.release("t")
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as db, db:
        db.execute("INSERT INTO agentdebug_migrations VALUES (99)")
    with pytest.raises(LedgerUnavailable, match="newer version"):
        Ledger(tmp_path / "ledger.db").operation()(lambda: pytest.fail("it was sent"))()


def test_it_carries_on_after_the_server_dropped_its_connection(postgres):
    pay = Ledger(url := postgres.create()).operation(key="order")(lambda order: f"100% of {order}?'\0")
    assert pay("it's") == pay("it's")
    execute(
        url,
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
        " WHERE datname = current_database() AND pid <> pg_backend_pid()",
    )
    assert pay("B") == "100% of B?'\0"
