"""Taking the lock on a PostgreSQL store that others are using."""

import time
from contextlib import contextmanager

import psycopg
import pytest

from tests.support import servers
from tests.support.faults import BLOCKED, repairs_in
from tests.support.orders import served
from tests.support.servers import execute, wait_for
from tests.support.team import approved, reached

pytestmark = pytest.mark.full
VACUUMING = "SELECT 1 FROM pg_stat_progress_vacuum WHERE relid = 'checkpoints'::regclass"
PLACE = {"source": "default", "reason": "tidying"}


@pytest.fixture(scope="module")
def postgres():
    with servers.postgres() as server:
        execute(server.url(), "ALTER SYSTEM SET autovacuum_naptime = '1s'")
        execute(server.url(), "SELECT pg_reload_conf()")
        yield server


@pytest.fixture
def shop(request, tmp_path):
    with served("postgres", request, tmp_path) as pair:
        yield pair


def planned(operator):
    return reached(operator, "prunes", operator.post("prunes", 201, **PLACE, older_than="0m"), "proposed")


@contextmanager
def awaited_lock(url, lock, cause):
    with psycopg.connect(url) as holder:
        holder.execute(lock)
        cause()
        wait_for(lambda: holder.execute(BLOCKED).fetchall())
        yield holder


def test_a_long_autovacuum_holds_up_no_repair_fence_or_prune(shop, orders, operator, approver):
    failed, finished = orders.start("checkout", cents=0), orders.start("checkout", cents=1)
    repair, prune = operator.create("repairs", thread_id=failed, set={"cents": 5}, reason="x"), planned(operator)
    execute(
        orders.url,
        "ALTER TABLE checkpoints SET (autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1);"
        "INSERT INTO checkpoints (thread_id, checkpoint_id, checkpoint)"
        " SELECT 'dead', n, to_jsonb(repeat('x', 1500)) FROM generate_series(1, 20000) n;"
        "DELETE FROM checkpoints WHERE thread_id = 'dead'",
    )
    admin = shop[1].api("admin")

    def fence(install):
        return admin.settled("fence-changes", admin.post("sources/default/fence", 202, install=install))

    for change, outcome in (
        (lambda: approver.approve("repairs", repair), "applied"),
        (lambda: fence(True), "applied"),
        (lambda: fence(False), "applied"),
        (lambda: approved(approver, "prunes", prune, "finished"), "finished"),
    ):
        wait_for(lambda: execute(orders.url, VACUUMING))
        assert change()["state"] == outcome
    assert (repairs_in(orders, failed), orders.history(finished)) == (1, [])


def test_while_a_prune_waits_for_maintenance_the_agent_writes_and_a_hold_counts(orders, operator, approver):
    thread = orders.start("checkout", cents=1)
    prune = planned(operator)
    execute(orders.url, f"ALTER DATABASE {orders.url.rpartition('/')[2]} SET lock_timeout = '100ms'")
    as_a_vacuum_does = "LOCK checkpoints IN SHARE UPDATE EXCLUSIVE MODE"
    with awaited_lock(orders.url, as_a_vacuum_does, lambda: approved(approver, "prunes", prune, "deleting")):
        assert orders.history(orders.start("checkout", cents=1))
        operator.post("retention-holds", 201, **PLACE, thread_id=thread)
        time.sleep(1)
    assert reached(operator, "prunes", prune, "finished")["spared"] == {"hold": 1}
    assert orders.history(thread)


def test_a_write_just_before_the_lock_is_seen_whatever_the_servers_isolation(postgres, orders, operator, approver):
    thread = orders.start("checkout", cents=0)
    repair = operator.create("repairs", thread_id=thread, set={"cents": 5}, reason="x")
    one_more_step = (
        "INSERT INTO checkpoints (thread_id, checkpoint_id, parent_checkpoint_id, checkpoint, metadata)"
        " SELECT thread_id, checkpoint_id || '0', checkpoint_id, checkpoint, metadata FROM checkpoints"
        " ORDER BY checkpoint_id DESC LIMIT 1"
    )
    execute(postgres.url(), "ALTER SYSTEM SET default_transaction_isolation = 'repeatable read'")
    execute(postgres.url(), "SELECT pg_reload_conf()")
    try:
        path = f"repairs/{repair['id']}/approve"
        with awaited_lock(orders.url, one_more_step, lambda: approver.post(path, digest=repair["digest"])):
            pass
        assert (operator.settled("repairs", repair)["state"], repairs_in(orders, thread)) == ("stale", 0)
    finally:
        execute(postgres.url(), "ALTER SYSTEM RESET default_transaction_isolation")
        execute(postgres.url(), "SELECT pg_reload_conf()")
