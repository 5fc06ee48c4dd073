"""Reading changes nothing, needs no rights beyond SELECT, and gets in nobody's way."""

import os
import pickle
import sqlite3
import sys
import threading
from contextlib import closing, contextmanager

import msgspec
import psycopg
import pytest

from agentdebug.core.databases import connect
from agentdebug.core.errors import BadInput, Unavailable
from tests.support import servers
from tests.support.orders import Orders
from tests.support.servers import PASSWORD, execute, wait_for
from tests.support.stores import store_at


def browse(site, url, thread, **options):
    site.serve(url, **options)
    assert [(t["thread_id"], t["status"]) for t in site.api("threads", q="Lisbn")["threads"]] == [(thread, "failed")]
    assert "unknown city Lisbn" in site.thread(thread)
    assert site.api("blame", id=thread, path="city")[0]["new"] == "Lisbn"
    with site.store.catalogue() as (catalogue, _):
        assert set(catalogue.census()) == {thread}
        for probe in catalogue.probes():
            probe.run(probe.run(None)[1])


def test_a_select_only_role_and_an_odd_schema(site, postgres, tmp_path):
    url = postgres.create()
    thread = Orders(tmp_path, url).start("trip", city="Lisbn")
    schema = '"My ""100%"" agents?"'
    execute(
        url,
        f"ALTER SCHEMA public RENAME TO {schema}; CREATE ROLE reader LOGIN PASSWORD '{PASSWORD}';"
        f" GRANT USAGE ON SCHEMA {schema} TO reader; GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO reader",
    )
    browse(site, url.replace("postgresql://postgres", "postgresql+asyncpg://reader") + "?ssl=prefer", thread)
    with pytest.raises(BadInput, match="They are in: My"):
        store_at(url, schema="other").check()


@pytest.mark.full
def test_a_replica(site, postgres, tmp_path):
    orders = Orders(tmp_path, postgres.create())
    with servers.postgres(replica_of=postgres) as replica:
        url = orders.url.replace(str(postgres.port), str(replica.port))
        site.serve(url)
        thread = orders.start("trip", city="Lisbn")
        wait_for(lambda: site.serve(url) or site.api("threads", status="failed")["threads"])
        browse(site, url, thread)


def test_pgbouncer_passes_none_of_our_settings_to_the_next_client(site, postgres, tmp_path):
    orders = Orders(tmp_path, postgres.create())
    thread = orders.start("trip", city="Lisbn")
    with servers.pgbouncer(postgres) as port:
        url = orders.url.replace(str(postgres.port), str(port))
        for _ in range(3):
            browse(site, f"{url}?options=-csearch_path%3Dpublic", thread)
        execute(url, "CREATE TABLE written_by_the_next_client ()")
        assert execute(url, "SHOW statement_timeout") == [("0",)]


@contextmanager
def without_root():
    """Root may write to any folder."""
    before = os.geteuid()
    os.seteuid(servers.unprivileged().get("user", before))
    try:
        yield
    finally:
        os.seteuid(before)


def test_a_folder_that_cannot_be_written(tmp_path):
    orders = Orders(tmp_path)
    thread = orders.start("trip", city="Lisbn")
    with servers.server_folder() as folder:
        (copy := folder / "store.sqlite").write_bytes((tmp_path / "orders.sqlite").read_bytes())
        folder.chmod(0o555)
        with without_root(), store_at(copy).read() as reader:
            assert not os.access(folder, os.W_OK, effective_ids=True)
            assert reader.head(thread).status == "failed"
        folder.chmod(0o755)


def test_the_file_is_left_as_it_was(site, tmp_path):
    orders = Orders(tmp_path)
    thread = orders.start("trip", city="Lisbn")
    before = (tmp_path / "orders.sqlite").read_bytes()
    browse(site, orders.url, thread)
    assert (tmp_path / "orders.sqlite").read_bytes() == before


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_beside_a_live_writer(backend, site, request, tmp_path):
    orders = Orders(tmp_path, request.getfixturevalue("postgres").create() if backend == "postgres" else None)
    thread = orders.start("checkout", cents=1)
    site.serve(orders.url)
    writer = threading.Thread(target=lambda: [orders.invoke(thread, {"cents": n}) for n in range(2, 21)])
    writer.start()
    while writer.is_alive():
        assert "Unreadable" not in site.thread(thread)
    assert site.api("thread", id=thread)["checkpoint_count"] == 100


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_a_reading_session_cannot_write_or_run_for_ever(backend, request, tmp_path):
    orders = Orders(tmp_path, request.getfixturevalue("postgres").create() if backend == "postgres" else None)
    address = store_at(orders.url).config.address()
    with pytest.raises(Unavailable, match=r"read.?only"), connect(address) as session:
        session.rows("DELETE FROM checkpoints")
    with pytest.raises(Unavailable, match=r"more than 0\.1 s"), connect(address, deadline=0.1) as session:
        session.rows("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n")


def test_a_server_that_does_not_answer_is_given_up_on(postgres):
    with servers.pgbouncer(postgres) as port:
        url = postgres.url().replace(str(postgres.port), str(port))
        with psycopg.connect(url) as hog:
            hog.execute("SELECT 'this transaction keeps the only connection'")
            with (
                pytest.raises(Unavailable, match="took more than"),
                connect(store_at(url).config.address(), deadline=0.1),
            ):
                pass


def test_a_ledger_that_may_not_be_read_leaves_the_thread_readable(site, postgres, tmp_path):
    orders = Orders(tmp_path, postgres.create())
    thread = orders.start("checkout", cents=1, guarded=True)
    grant = "GRANT SELECT ON checkpoints, checkpoint_blobs, checkpoint_writes TO narrow"
    execute(orders.url, f"CREATE ROLE narrow LOGIN PASSWORD '{PASSWORD}'; {grant}")
    site.serve(orders.url.replace("//postgres:", "//narrow:"))
    page = site.thread(thread)
    assert "The ledger cannot be read" in page
    assert "shipped = true" in page


def test_stored_code_is_never_run_and_damage_costs_nothing_around_it(site, postgres, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    orders = Orders(tmp_path, postgres.create())
    thread = orders.start("checkout", cents=1, customer={"name": "Ana"})
    calls = [["os", "mkdir", str(tmp_path / "sprung")], ["antigravity", "fly", 1]]
    named = msgspec.msgpack.encode([msgspec.msgpack.Ext(0, msgspec.msgpack.encode(call)) for call in calls])
    for kind, data, shown in [
        ("pickle", pickle.dumps(Trap()), "pickles are never loaded"),
        ("msgpack", named, "mkdir("),
        ("msgpack", b"\xc1\xff", "not valid msgpack"),
        ("cbor", b"\x00", "stored as 'cbor'"),
    ]:
        execute(orders.url, "UPDATE checkpoint_blobs SET type = %s, blob = %s WHERE channel = 'customer'", [kind, data])
        site.serve(orders.url)
        page = site.thread(thread, tab="state")
        assert shown in page
        assert 'receipt "ch_1"' in page
    assert not (tmp_path / "sprung").exists()
    assert "antigravity" not in sys.modules


def test_a_damaged_checkpoint_leaves_its_neighbours_readable(site, tmp_path):
    orders = Orders(tmp_path)
    thread = orders.start("checkout", cents=1)
    head, damaged, *_ = (step.config["configurable"]["checkpoint_id"] for step in orders.history(thread))
    with closing(sqlite3.connect(orders.url)) as db, db:
        db.execute("UPDATE checkpoints SET checkpoint = x'8f00', metadata = x'ff' WHERE checkpoint_id = ?", [damaged])
    site.serve(orders.url)
    assert "This checkpoint cannot be read" in site.thread(thread, at=damaged, tab="state")
    assert "shipped true" in site.thread(thread, at=head, tab="state")
    assert len(site.api("history", id=thread, values=True)["steps"]) == 5


@pytest.mark.full
@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_a_state_of_90_mb_opens_in_parts(backend, site, request, tmp_path):
    orders = Orders(tmp_path, request.getfixturevalue("postgres").create() if backend == "postgres" else None)
    thread = orders.start("checkout", cents=0, customer={"pages": [f"{n} " + "x" * 100_000 for n in range(900)]})
    site.serve(orders.url)
    pages = [site.thread(thread, tab=tab) for tab in ("changes", "conversation", "state", "tasks")]
    assert "customer 90.0 MB Large. Open it to load it." in pages[2]
    head = site.api("thread", id=thread)["head_checkpoint_id"]
    pages += [
        site.thread(thread, at=head, part="branch", path=path) for path in ("customer.pages", "customer.pages[899]")
    ]
    assert ("Load 800 more" in pages[-2], pages[-1][:7]) == (True, "899 xxx")
    assert max(map(len, pages)) < 30_000
