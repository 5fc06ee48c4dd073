"""The ledger never takes one call for another, and never gives back less than a call returned."""

import dataclasses
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from decimal import Decimal
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode
from pydantic import BaseModel, SecretStr

from agentdebug.sdk import Held, Ledger
from agentdebug.sdk.arguments import identity_of
from tests.support.stores import FIXTURES


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger.db")


class Client:
    def __init__(self, account):
        self.account = account

    def __eq__(self, other):
        return type(other) is Client and self.account == other.account

    def __str__(self):
        return "a client"


class Card(BaseModel):
    number: SecretStr


@dataclasses.dataclass
class Receipt:
    id: str


KEYS = st.sampled_from([1, "1", None, "null", True, "true", b"1", "b'1'", Decimal(1), "list"])
VALUES = st.recursive(
    KEYS | st.builds(SecretStr, st.sampled_from("ab")) | st.builds(Card, number=st.sampled_from("ab")),
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.tuples(inner),
        st.frozensets(KEYS, max_size=2),
        st.dictionaries(KEYS, inner, max_size=2),
        st.builds(Client, inner),
    ),
    max_leaves=3,
)


@given(st.lists(VALUES, min_size=2, max_size=30))
def test_different_arguments_never_share_an_identity(values):
    first = {}
    for value in values:
        assert first.setdefault(identity_of("pay", {"to": value}), value) == value


def test_equal_arguments_have_one_identity_in_every_process():
    script = (
        "from agentdebug.sdk.arguments import identity_of; from decimal import Decimal; import argparse;"
        "print(identity_of('pay', {'to': argparse.Namespace(tags={'a', 'b', 'c', 'd'}, sum=Decimal(1))}))"
    )
    assert len({subprocess.check_output([sys.executable, "-c", script]) for _ in range(3)}) == 1


@pytest.mark.parametrize("name", ["config", "state", "self", "store", "runtime"])
def test_an_argument_counts_whatever_it_is_called(name, ledger):
    book, scope = [], {}
    exec(f"def pay(order, {name}): return book.append({name}) or 'paid'", {"book": book}, scope)
    pay = ledger.operation(key="order")(scope["pay"])
    assert [pay("A", {"cents": 1}), pay("A", {"cents": 1})] == ["paid", "paid"]
    with pytest.raises(Held, match="other arguments"):
        pay("A", {"cents": 999})
    assert book == [{"cents": 1}]


def test_what_the_framework_injects_does_not_count(ledger):
    book = []

    @tool
    @ledger.operation(key="order")
    def pay(order: str, settings: RunnableConfig, runtime: ToolRuntime, now: Annotated[dict, InjectedState]) -> str:
        """Pays."""
        return book.append(order) or "paid"

    graph = StateGraph(MessagesState).add_node("tools", ToolNode([pay])).add_edge(START, "tools").compile()
    for id_ in "12":
        call = AIMessage(id_, tool_calls=[{"name": "pay", "args": {"order": "A"}, "id": id_}])
        assert graph.invoke({"messages": [call]})["messages"][-1].content == "paid"
    assert book == ["A"]


def test_secrets_are_compared_and_not_stored(ledger, tmp_path):
    pay = ledger.operation(key="order")(lambda order, card, config: card)
    pay("A", Card(number="4111-hidden"), {"api_key": "key-hidden"})
    with pytest.raises(Held, match="other arguments"):
        pay("A", Card(number="4222-hidden"), {"api_key": "key-hidden"})
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as db:
        assert "hidden" not in "".join(db.iterdump())
        assert '"lost"' in db.execute("SELECT typed_result FROM agentdebug_operations").fetchone()[0]


def test_what_cannot_be_compared_is_refused_before_it_is_sent(ledger):
    book = []

    def pay(order, client):
        book.append(order)

    with pytest.raises(TypeError, match="cannot tell one `client`"):
        ledger.operation(key="order")(pay)("A", Client(threading.Lock()))
    with pytest.raises(ValueError, match="object's address"):
        ledger.operation(key="order")(pay)(object(), None)
    ledger.operation(key="order", identity=["order"])(pay)("B", Client(threading.Lock()))
    assert book == ["B"]


def test_a_second_function_of_a_name_is_refused_and_a_factorys_are_told_apart(ledger):
    def sender(channel, **options):
        def send(order):
            return channel

        return ledger.operation(key="order", **options)(send)

    def send(order):
        return "paid"

    assert (sender("email")("A"), sender("email")("A")) == ("email", "email")
    with pytest.raises(Held):
        sender("letter")("A")
    with pytest.raises(TypeError, match="both guarded as 'send'"):
        ledger.operation(key="order")(send)
    assert ledger.operation(key="order", name="payout")(send)("A") == "paid"


@pytest.mark.parametrize(
    "result", [{1: (2, {3})}, b"x", Decimal("1.10"), [Receipt("************4242")], "<Thing at 0x1f>"]
)
def test_a_result_comes_back_whole(result, ledger):
    pay = ledger.operation(key="order")(lambda order: result)
    assert repr(pay("A")) == repr(pay("A")) == repr(result)


@pytest.mark.parametrize("result", [Client("a"), {"by": Client("a")}, object()])
def test_or_the_call_is_held(result, ledger):
    book = []
    pay = ledger.operation(key="order")(lambda order: book.append(order) or result)
    assert pay("A") is result
    with pytest.raises(Held, match="could not be stored whole"):
        pay("A")
    assert book == ["A"]


def test_what_version_1_sent_is_never_sent_again(ledger, tmp_path):
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as db:
        db.executescript((FIXTURES / "releases/0.1.0/ledger.sql").read_text())
    book = []
    keyed = ledger.operation(name="keyed", key="order")(lambda order, config: book.append(order))
    loose = ledger.operation(name="loose")(lambda config: book.append(config))
    assert (keyed("plain", "text"), keyed("typed", "text")) == ({"id": 1}, (Decimal(1),))
    calls = [lambda: keyed("dict", {"a": 1}), lambda: keyed("decimal", Decimal(1)), lambda: keyed("object", "text")]
    for call in (*calls, lambda: loose({"a": 1})):
        with pytest.raises(Held):
            call()
    keyed("new", {"a": 1})
    assert book == ["new"]
