"""A thread that has moved is read only where it is new, and is judged as if it had been read whole."""

import sqlite3
from contextlib import closing, contextmanager
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from agentdebug.core import databases
from agentdebug.masking import mask
from checkpoints.doctor.case import Case
from checkpoints.doctor.diagnosis import diagnose
from checkpoints.history.storage.decoder import Decoder
from checkpoints.production.retention import local_copies
from checkpoints.threads import moving, remembered, secrets
from checkpoints.threads.index import changes
from checkpoints.threads.remembered import Remembered
from checkpoints.threads.usage import totals
from tests.support.chats import Chats, exchange, reply, scripted
from tests.support.orders import saver_at
from tests.support.servers import PASSWORD, execute
from tests.support.stores import FIXTURES, copy_of, store_at

STORES = sorted(file.parent for part in ("*incidents", "corpus") for file in FIXTURES.glob(f"{part}/*/store.sqlite"))
THREAD = {"configurable": {"thread_id": "t"}}


@pytest.fixture(autouse=True)
def every_thread_counts(monkeypatch):
    moving._memos.clear()
    monkeypatch.setattr(moving, "_SHORT", 0)
    monkeypatch.setattr(moving, "_IN_USE_SECONDS", float("inf"))


def judged(case):
    arrivals = [(*t.arrivals, *t.others) for t in case.all_transcripts]
    return {
        "findings": [finding.as_json() for finding in diagnose(case)],
        "spent": list(totals.spent_in(case)),
        "steps": [list(track.steps.values()) for track in case.tracks],
        "messages": [[(a.message, a.key, a.step.id, a.node, a.turn, a.held) for a in some] for some in arrivals],
    }


def with_memo(url, thread="t"):
    with (store := store_at(url)).read() as reader:
        case = Case(reader, thread, mask)
        with moving.reading_only_the_new(reader.rows, store.identity, case):
            return judged(case)


def whole(url, thread="t"):
    with store_at(url).read() as reader:
        return judged(Case(reader, thread, mask))


class Growing:
    """A recorded store, whose rows are taken out and put back."""

    def __init__(self, folder, tmp_path):
        self.url = copy_of(folder, tmp_path)
        with self._connected() as db:
            for table in ("checkpoints", "writes"):
                db.execute(f"CREATE TABLE all_{table} AS SELECT * FROM {table}")
            self.ids = {}
            for thread, id_ in db.execute("SELECT thread_id, checkpoint_id FROM checkpoints ORDER BY 2"):
                self.ids.setdefault(thread, []).append(id_)

    @contextmanager
    def _connected(self):
        with closing(sqlite3.connect(self.url)) as db, db:
            db.execute("PRAGMA synchronous = OFF")
            yield db

    def check_at(self, thread, id_, with_its_writes):
        with self._connected() as db:
            for table, before in (("checkpoints", "<="), ("writes", "<=" if with_its_writes else "<")):
                there = f"thread_id = ? AND checkpoint_id {before} ?"
                db.execute(f"DELETE FROM {table} WHERE thread_id = ? AND NOT ({there})", [thread, thread, id_])
                db.execute(f"INSERT OR IGNORE INTO {table} SELECT * FROM all_{table} WHERE {there}", [thread, id_])
            has_root = db.execute("SELECT 1 FROM checkpoints WHERE thread_id = ? AND checkpoint_ns = ''", [thread])
            if not has_root.fetchone():
                return
        assert with_memo(self.url, thread) == whole(self.url, thread), (thread, id_, with_its_writes)


@pytest.mark.full
@pytest.mark.parametrize("folder", STORES, ids=lambda folder: folder.name)
def test_every_recorded_thread_as_it_grows(folder, tmp_path):
    store = Growing(folder, tmp_path)
    for thread, ids in store.ids.items():
        for id_ in ids[:60]:
            for with_its_writes in (False, True):
                store.check_at(thread, id_, with_its_writes)


@settings(max_examples=60)
@given(st.sampled_from(STORES), st.data())
def test_a_thread_that_grows_and_shrinks_by_any_number_of_steps(tmp_path_factory, folder, data):
    store = Growing(folder, tmp_path_factory.mktemp("store"))
    thread = data.draw(st.sampled_from(sorted(store.ids)))
    for place in data.draw(st.lists(st.tuples(st.sampled_from(store.ids[thread]), st.booleans()), min_size=3)):
        store.check_at(thread, *place)


@pytest.fixture(params=["sqlite", "postgres"])
def chats(request, tmp_path):
    chats = Chats(tmp_path, request.getfixturevalue("postgres").create() if request.param == "postgres" else None)
    with saver_at(chats.url) as saver:
        saver.setup()
    return chats


def talk(chats, turns, **options):
    for n in range(turns):
        chats.turn(f"Question {n}", *exchange("lookup", f"Result {n}", number=n), reply(f"Reply {n}"), **options)


def cost_of(work):
    """The rows that the source gives, and the bytes that reach the decoder."""
    rows = []

    def counting(session):
        def counted(self, *arguments, real=session.rows):
            rows.extend(found := real(self, *arguments))
            return found

        return patch.object(session, "rows", counted)

    with (
        counting(databases.SqliteSession),
        counting(databases.PostgresSession),
        patch.object(Decoder, "decrypted", autospec=True, side_effect=Decoder.decrypted) as decoded,
    ):
        work()
    return len(rows), sum(call.args[1].size for call in decoded.call_args_list)


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_one_more_turn_costs_the_same_however_long_the_thread_is(chats, durability):
    costs = []
    for turns in (12, 40):
        talk(chats, turns, durability=durability)
        with_memo(chats.url)
        chats.turn("Go on", reply("Cut", finish_reason="length"), durability=durability)
        costs.append(cost_of(lambda: with_memo(chats.url)))
    (rows, _), (more_rows, decoded) = costs
    all_rows, all_decoded = cost_of(lambda: whole(chats.url))
    assert more_rows <= rows
    assert more_rows < all_rows / 2
    assert decoded < all_decoded / 2
    assert with_memo(chats.url) == whole(chats.url)


def test_the_page_and_the_index_read_only_what_is_new(site, chats):
    talk(chats, 60)
    first, _ = cost_of(lambda: site.serve(chats.url))
    chats.turn("Go on", reply("Cut", finish_reason="length"))
    index, _ = cost_of(lambda: site.serve(chats.url))
    assert site.api("threads", check="cut-off-reply")["threads"]
    chats.turn("Another thing", reply("", finish_reason="content_filter"))
    page, _ = cost_of(lambda: site.thread("t", part="findings"))
    assert "Reply filtered" in site.thread("t", part="findings")
    assert max(index, page) < first / 5


def change(url, sql):
    if str(url).startswith("postgres"):
        return execute(url, sql.replace("writes", "checkpoint_writes").replace("value", "blob"))
    with closing(sqlite3.connect(url)) as db, db:
        return db.execute(sql).fetchall()


def test_a_change_to_an_earlier_row_is_seen(chats):
    talk(chats, 3)
    with saver_at(chats.url) as saver:
        step = list(saver.list(THREAD))[7]

    def fail(error):
        with saver_at(chats.url) as saver:
            saver.put_writes(step.config, [("__error__", error)], step.pending_writes[0][0], "~__pregel_pull, model")

    this = f"checkpoint_id = '{step.config['configurable']['checkpoint_id']}'"
    before = with_memo(chats.url)
    for alter in (
        lambda: fail("One reason"),
        lambda: fail("Its double"),
        lambda: change(chats.url, f"UPDATE writes SET value = '', type = 'null' WHERE {this} AND channel = 'messages'"),
        lambda: change(chats.url, f"DELETE FROM writes WHERE {this}"),
        lambda: change(chats.url, f"DELETE FROM checkpoints WHERE {this}"),
    ):
        alter()
        assert before != (before := with_memo(chats.url))
        assert before == whole(chats.url)


def test_a_scrubbed_value_leaves_the_index_once_the_memo_has_expired(site, chats, monkeypatch):
    monkeypatch.setattr(remembered, "SECONDS", -1)  # the second reading is due at once
    monkeypatch.setattr(moving._memos, "_expires", False)
    chats.turn("I am zebulonq", reply(), durability="exit")
    talk(chats, 2, durability="exit")
    site.serve(chats.url)
    assert site.api("threads", q="zebulonq")["threads"]
    if "://" in str(chats.url):
        scrubbed = "decode(replace(encode(blob, 'escape'), 'zebulonq', 'xxxxxxxx'), 'escape')"
        execute(chats.url, f"UPDATE checkpoint_blobs SET blob = {scrubbed}")
    else:
        with closing(sqlite3.connect(chats.url)) as db, db:
            db.create_function("scrubbed", 1, lambda data: data.replace(b"zebulonq", b"xxxxxxxx"))
            db.execute("UPDATE checkpoints SET checkpoint = scrubbed(checkpoint)")
    talk(chats, 1, durability="exit")
    real = moving.next_whole_reading

    def expiring(case):
        moving._memos.clear()
        return real(case)

    monkeypatch.setattr(moving, "next_whole_reading", expiring)
    site.serve(chats.url)
    assert not site.api("threads", q="zebulonq")["threads"]


def test_questions_and_answers_count_towards_the_room(chats):
    builder = StateGraph(MessagesState).add_node("ask", lambda _: interrupt("q" * 10**6)).add_edge(START, "ask")
    with_memo(chats.run(builder, {"messages": []}).url)
    assert moving._memos.get((store_at(chats.url).identity, "t"))[0].size > 10**6


def test_a_role_that_may_read_only_single_columns(postgres, tmp_path):
    chats = Chats(tmp_path, postgres.create())
    with saver_at(chats.url) as saver:
        saver.setup()
    talk(chats, 2)
    execute(chats.url, f"CREATE ROLE by_column LOGIN PASSWORD '{PASSWORD}'")
    columns = "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = 'public'"
    for table, column in execute(chats.url, columns):
        execute(chats.url, f"GRANT SELECT ({column}) ON {table} TO by_column")
    assert with_memo(chats.url.replace("//postgres:", "//by_column:")) == whole(chats.url)


def test_views_over_the_tables_are_read_whole(site, postgres, tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "_CENSUS_SHARE", float("inf"))
    chats = Chats(tmp_path, postgres.create())
    with saver_at(chats.url) as saver:
        saver.setup()
    execute(chats.url, "CREATE SCHEMA tenant")
    for table in ("checkpoints", "checkpoint_writes", "checkpoint_blobs"):
        execute(chats.url, f"CREATE VIEW tenant.{table} AS SELECT * FROM {table} WHERE thread_id = 't'")
    talk(chats, 2)
    site.serve(chats.url, schema="tenant")
    chats.turn("Go on", reply("Cut", finish_reason="length"))
    site.serve(chats.url, schema="tenant")
    assert [row["thread_id"] for row in site.api("threads", check="cut-off-reply")["threads"]] == ["t"]
    assert "Reply cut off" in site.thread("t")
    assert not moving._memos


def test_erasure_leaves_neither_steps_nor_secrets(site, chats):
    chats.turn("Hello", *exchange("login", password="quillfeather-77"), reply())
    site.serve(chats.url)
    key = site.store.identity, "t"
    assert moving._memos.get(key)
    assert "quillfeather-77" in secrets._with_secrets.get(key).secrets
    with saver_at(chats.url) as saver:
        saver.delete_thread("t")
    local_copies.update_index(site.store, ["t"])
    assert (moving._memos.get(key), secrets._with_secrets.get(key)) == (None, None)


def test_nothing_is_kept_once_a_row_is_encrypted(chats, monkeypatch):
    talk(chats, 2)
    with_memo(chats.url)
    assert moving._memos
    monkeypatch.setenv("LANGGRAPH_AES_KEY", key := "k" * 32)
    with saver_at(chats.url) as saver:
        saver.serde = EncryptedSerializer.from_pycryptodome_aes(key=key.encode())
        scripted([reply()]).compile(saver).invoke({"messages": [("user", "Hello")]}, THREAD)
    with_memo(chats.url)
    assert not moving._memos


def test_a_thread_that_is_not_in_use_is_not_kept(chats, monkeypatch):
    monkeypatch.setattr(moving, "_IN_USE_SECONDS", 0)
    talk(chats, 2)
    with_memo(chats.url)
    assert not moving._memos


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.integers(1, 12))))
def test_what_is_remembered_stays_within_its_room(puts):
    remembered = Remembered(10, expires=False)
    for name, size in puts:
        remembered.put(("store", name), size, size)
        assert remembered.get(("store", name)) == (size if size <= 10 else None)
        assert sum(remembered.get(("store", other)) or 0 for other in "abcde") <= 10
