"""A real worker, frozen while its transaction holds locks."""

import signal
import time
from contextlib import contextmanager

import psycopg
import pytest

from tests.support.faults import BLOCKED, repairs_in
from tests.support.servers import execute, wait_for

pytestmark = pytest.mark.full


@contextmanager
def frozen_in_a_transaction(worker, url, lock, cause):
    """Our lock only stops it at the right instant."""
    with psycopg.connect(url) as holder:
        holder.execute(lock)
        cause()
        while not holder.execute(BLOCKED).fetchall():
            time.sleep(0.01)
        worker.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        worker.send_signal(signal.SIGCONT)


def test_a_worker_that_freezes_in_our_database_loses_its_locks(team):
    doomed = team.worker("sandbox")
    fork = team.hanging_fork()
    team.worker("sandbox")
    with frozen_in_a_transaction(doomed, team.database, "LOCK forks_fork IN SHARE MODE", team.gate.unlink):
        assert team.operator.settled("forks", fork)["state"] == "finished"


def test_a_worker_that_freezes_in_the_source_lets_the_agent_write_again(team):
    team.worker("sandbox")
    doomed = team.worker("production")
    thread, repair = team.proposed_repair()
    lock = "LOCK checkpoints IN ROW EXCLUSIVE MODE"
    with frozen_in_a_transaction(doomed, team.orders.url, lock, lambda: team.approve("repairs", repair)):
        execute(team.orders.url, f"BEGIN; SET LOCAL lock_timeout = '30s'; {lock}; COMMIT")
        team.worker("production")
        assert team.operator.settled("repairs", repair)["state"] == "applied"
    assert repairs_in(team.orders, thread) == 1


def test_a_worker_that_freezes_as_it_stores_a_result_holds_up_no_repair(team):
    team.worker("sandbox")
    doomed = team.worker("production")
    thread, resume, hang = team.charging()
    with frozen_in_a_transaction(doomed, team.orders.url, "LOCK checkpoint_writes IN SHARE MODE", hang.unlink):
        team.worker("production")
        assert team.approver.approve("repairs", team.proposed_repair()[1])["state"] == "applied"
    assert (team.state("resumes", resume), team.orders.effects(thread)) == ("held", ["charge 7"])


def test_an_index_worker_that_freezes_holds_up_no_other(team):
    thread = team.orders.start("checkout", cents=1)
    doomed = team.worker("index")
    team.dashboard.indexed()
    lock = "LOCK threads_indexedthread IN SHARE MODE"
    with frozen_in_a_transaction(doomed, team.database, lock, lambda: team.orders.invoke(thread, {"cents": 3})):
        team.worker("index")
        later = team.orders.start("checkout", cents=1)
        wait_for(lambda: team.operator.get("sources/default/threads", q=later)["threads"])
