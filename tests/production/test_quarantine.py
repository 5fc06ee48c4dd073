"""What a quarantine stops at each level of protection, judged by the agent's book and the thread's head."""

import sqlite3

import psycopg
import pytest
from langgraph.types import Command

from agentdebug.sdk import Held, Ledger
from tests.support.orders import served
from tests.support.servers import wait_for

pytestmark = pytest.mark.full
REFUSED = (sqlite3.IntegrityError, psycopg.errors.RaiseException)


@pytest.fixture(params=["sqlite", "postgres"])
def shop(request, tmp_path):
    with served(request.param, request, tmp_path) as pair:
        yield pair


def quarantine(api, thread, reaches):
    api.post("quarantines", 201, source="default", thread_id=thread, reason="under investigation")
    wait_for(lambda: api.get("sources/default/quarantine", id=thread)["reaches"] == reaches)


def release(api, thread):
    api.post("quarantines/release", source="default", thread_id=thread)
    wait_for(lambda: not api.get("sources/default/quarantine", id=thread)["quarantined"])


def level(api):
    return api.get("sources/default/protection")["level"]


def test_it_stops_our_resumes_and_then_an_application_that_uses_the_sdk(orders, operator):
    thread = orders.start("basket", lines=["lamp"])
    answers = {orders.state(thread).interrupts[0].id: True}
    quarantine(operator, thread, [])
    assert level(operator) == "detection"
    assert "quarantined" in operator.post("resumes", 409, source="default", thread_id=thread, answers=answers)["detail"]
    orders.invoke(thread, Command(resume=answers))
    assert orders.effects(thread) == ["bill lamp"]  # as the level says, nothing stopped the application

    paying = orders.start("checkout", cents=0, guarded=True)
    Ledger(orders.url).ensure_runnable(paying)
    quarantine(operator, paying, ["sdk"])
    assert level(operator) == "sdk"
    with pytest.raises(Held, match="under investigation"):
        orders.invoke(paying, Command(update={"cents": 5}))
    assert orders.effects(paying) == []
    wait_for(lambda: operator.get("sources/default/quarantine", id=thread)["reaches"] == ["sdk"])  # it catches up
    release(operator, paying)
    orders.invoke(paying, None)
    assert orders.effects(paying) == ["charge 5"]


def test_the_fence_stops_an_unmodified_application_and_a_late_writer(shop, orders, operator, approver):
    thread = orders.start("checkout", cents=0)
    old = orders.state(thread).config
    quarantine(operator, thread, [])
    operator.post("sources/default/fence", 403)
    assert shop[1].installation.json("fence", "default", "--install")["level"] == level(operator) == "fence"
    with pytest.raises(REFUSED, match="quarantined"):
        orders.invoke(thread, {"cents": 9})
    assert (orders.effects(thread), orders.state(thread).config) == ([], old)
    assert orders.effects(orders.start("checkout", cents=2)) == ["charge 2"]  # other threads go on

    repair = approver.approve("repairs", operator.create("repairs", thread_id=thread, set={"cents": 5}, reason="x"))
    release(operator, thread)
    for _ in ("while the repair is the head", "after the thread has gone on"):
        with orders.graph(thread) as (graph, _), pytest.raises(REFUSED, match="was repaired"):
            graph.update_state(old, {"cents": 6})
        orders.invoke(thread, None)
    assert (orders.effects(thread), operator.get(f"repairs/{repair['id']}")["state"]) == (["charge 5"], "applied")

    admin = shop[1].api("admin")
    assert admin.settled("fence-changes", admin.post("sources/default/fence", 202, install=False))["state"] == "applied"
    with orders.graph(thread) as (graph, _):
        graph.update_state(old, {"cents": 6})
    assert operator.get(f"repairs/{repair['id']}")["state"] == "superseded"
