"""MongoDB, on a real mongod. LangGraph's own saver writes the threads, and reads what we add."""

import itertools
import os
import shutil
import signal
from contextlib import contextmanager
from decimal import Decimal

import pymongo
import pytest
from bson import json_util
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Command
from msgspec.structs import replace

from agentdebug.core.errors import BadInput, Rejected, Unavailable
from checkpoints.history.storage.ids import id_after
from checkpoints.history.storage.rows import Ref
from checkpoints.production.common.source_writes import writing
from checkpoints.threads.index.changes import changed_threads
from checkpoints.threads.index.heads import index_of
from tests.sources import scenario, servers
from tests.sources.contract import Contract, Sample
from tests.sources.samples import ORDER, SAMPLES, STATUSES
from tests.support.dashboard import Installation
from tests.support.orders import PROJECT, Orders
from tests.support.site import text_of
from tests.support.stores import store_at

pytestmark = pytest.mark.sources
_numbers = itertools.count()


@pytest.fixture
def url(mongod):
    return f"{mongod}/db{next(_numbers)}"


@contextmanager
def database_at(url):
    with pymongo.MongoClient(url) as client:
        yield client.get_default_database()


def load_sample(url, **names):
    with database_at(url) as database:
        for name, collection in json_util.loads((SAMPLES / "mongo.json").read_text()).items():
            database[names.get(name, name)].insert_many(collection["documents"])
    return url


def documents(url):
    with database_at(url) as database:
        return {name: list(database[name].find()) for name in database.list_collection_names()}


class TestSample(Contract):
    @pytest.fixture
    def sample(self, url):
        before = documents(load_sample(url))
        yield Sample(url, STATUSES)
        with database_at(url) as database:  # the saver itself would have added its indexes
            assert (documents(url), len(list(database.checkpoints.list_indexes()))) == (before, 1)


def test_the_database_is_found_or_named_and_never_guessed():
    with servers.mongod() as (server, _):
        with pytest.raises(BadInput, match="has no LangGraph checkpoints"):
            store_at(server).check()
        load_sample(f"{server}/checkpointing_db")
        store_at(f"{server}/admin").check()
        with pytest.raises(BadInput, match=r"'stagng' has no checkpoints.*checkpointing_db"):
            store_at(f"{server}/stagng").check()
        load_sample(f"{server}/staging", checkpoints="checkpoints_aio", checkpoint_writes="checkpoint_writes_aio")
        load_sample(f"{server}/own", checkpoints="steps", checkpoint_writes="results")
        with pytest.raises(BadInput, match="checkpointing_db, staging"):
            store_at(server).check()
        own = f"{server}/own?checkpoint_collection=steps&writes_collection=results"
        stores = [store_at(server, schema="staging"), store_at(f"{server}/?db=checkpointing_db"), store_at(own)]
        for store in stores:
            with store.read() as reader:
                assert any(task.error for step in reader.timeline(ORDER) for task in step.tasks)
        assert len({store.identity for store in stores}) == 3


def test_a_reader_reads_and_every_refusal_is_told_without_the_password():
    with servers.mongod("--auth") as (server, _):
        host, password = server.removeprefix("mongodb://"), "s3cret@/#pw"
        with pymongo.MongoClient(server) as client:
            client.admin.command("createUser", "root", pwd="root", roles=["root"])
        root = f"mongodb://root:root@{host}/shop?authSource=admin"
        with database_at(load_sample(root)) as database:
            database.command("createUser", "reader", pwd=password, roles=["read"])
        store = store_at(f"mongodb://reader:{password}@{host}/shop")
        with store.read() as reader:
            rows = reader.rows.stored([reader.head(ORDER).header.ref])
        with pytest.raises(Rejected, match="readWrite role"), writing(store) as writer:
            writer.add("another", rows)
        for login, told in (("reader:s3cret-not@", "refuses the user name"), ("", "read role")):
            with pytest.raises(Rejected, match=told) as refusal:
                store_at(f"mongodb://{login}{host}/shop").check()
            assert "s3cret" not in str(refusal.value)


def test_a_frozen_server_is_given_up_on_and_read_again_once_it_is_back():
    with servers.mongod() as (server, process):
        store = store_at(load_sample(f"{server}/shop"))

        def status():
            with store.catalogue(deadline=1) as (_, reader):
                return reader.head(ORDER).status

        assert status() == "pending"
        os.kill(process.pid, signal.SIGSTOP)
        try:
            with pytest.raises(Unavailable, match=server):
                status()
        finally:
            os.kill(process.pid, signal.SIGCONT)
        assert servers.once_it_answers(status) == "pending"


def test_the_index_notices_new_replaced_and_deleted_documents(url, site, tmp_path):
    agent = scenario.Local(url, tmp_path / "book")
    for thread_id in ("kept", "replaced", "deleted"):
        agent.run(thread_id, "parcel", scenario.order())
    site.serve(url)
    agent.run("new", "counter", {"left": 1})
    with database_at(url) as database:
        database.checkpoint_writes.update_many({"thread_id": "replaced", "idx": -3}, {"$set": {"value": b"\x90"}})
        database.checkpoints.delete_many({"thread_id": "deleted"})
    index = index_of(site.store)
    for name in ("newest documents", "errors and questions", "census"):
        index.marks[name]["at"] = 0
    with site.store.catalogue() as (catalogue, _):
        assert changed_threads(index, catalogue) == {"new", "replaced", "deleted"}


def copied_head(reader, thread_id):
    """Returns the head and the subgraph that it waits in, as rows under new ids."""
    head, (ns,) = reader.head(thread_id), reader.rows.subgraphs(thread_id)
    rows = reader.rows.stored([head.header.ref, reader.head(thread_id, ns).header.ref])
    new = {row.id: id_after(row.id) for row in rows.checkpoints}
    rows.checkpoints = [replace(row, id=new[row.id], parent_id=row.id) for row in rows.checkpoints]
    rows.writes = [replace(row, checkpoint_id=new[row.checkpoint_id]) for row in rows.writes]
    return rows


class Killed(BaseException):
    pass


@pytest.mark.parametrize("options", [(), ("--replSet", "set")], ids=["alone", "replica set"])
def test_a_write_that_is_cut_off_shows_no_new_head_and_can_be_repeated(options, tmp_path, monkeypatch):
    update = pymongo.collection.Collection.bulk_write
    with servers.mongod(*options) as (server, _):
        agent, store = scenario.Local(f"{server}/shop", tmp_path / "book"), store_at(f"{server}/shop")
        agent.run("t", "parcel", scenario.order())
        with store.read() as reader:
            head, rows, before = reader.head("t").id, copied_head(reader, "t"), documents(agent.url)
        total = len(rows.checkpoints) + len(rows.writes)
        for allowed in range(total):
            calls = itertools.count()

            def dying(collection, changes, calls=calls, allowed=allowed, **keywords):
                for change in changes:
                    if next(calls) == allowed:
                        raise Killed
                    update(collection, [change], **keywords)

            with monkeypatch.context() as patch, pytest.raises(Killed), writing(store, exclusive=True) as writer:
                patch.setattr(pymongo.collection.Collection, "bulk_write", dying)
                writer.add("t", rows)
            with store.read() as reader:
                assert reader.head("t").id == head
            assert not options or documents(agent.url) == before
        for _ in range(2):
            with writing(store) as writer:
                writer.add("t", rows)
                assert writer.reader.head("t").header.ref == Ref("t", "", rows.checkpoints[0].id)
        assert sum(map(len, documents(agent.url).values())) == sum(map(len, before.values())) + total


def test_what_is_added_expires_and_is_encrypted_like_the_rest(url, tmp_path, monkeypatch):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "k" * 16)
    agent = scenario.Local(url, tmp_path / "book", ttl=3600, serde=EncryptedSerializer.from_pycryptodome_aes())
    agent.run("t", "parcel", scenario.order())
    with writing(store_at(url)) as writer:
        writer.add("t", rows := copied_head(writer.reader, "t"))
    stored = documents(url)
    assert all("created_at" in document for collection in stored.values() for document in collection)
    assert {document["metadata"]["step"][0] for document in stored["checkpoints"]} == {"msgpack+aes"}
    with agent.graph("t", "parcel") as (graph, config):
        state = graph.get_state(config)
    assert (state.config["configurable"]["checkpoint_id"], state.metadata["step"]) == (rows.checkpoints[0].id, 3)


class MongoOrders(Orders):
    """The orders agent on MongoDB. Its ledger is a SQLite file, as a ledger needs SQL."""

    def __init__(self, folder, url):
        super().__init__(folder)
        self.ledger, self.url = self.url, url
        with scenario.saver_at(url):
            pass

    @contextmanager
    def graph(self, thread_id):
        name = thread_id.partition("-")[0]
        config = {"configurable": {"thread_id": thread_id}, "metadata": {"graph_id": name}}
        with scenario.saver_at(self.url) as saver:
            yield getattr(self._module, name).copy({"checkpointer": saver}), config


def without_its_ledger(folder):
    """A copy of the agent whose operations are plain functions."""
    project = shutil.copytree(PROJECT, folder / "project")
    plain = 'type("Plain", (), {"operation": lambda *_, **options: lambda function: function})()'
    code = (project / "orders.py").read_text()
    (project / "orders.py").write_text(code.replace('Ledger(os.environ["ORDERS_LEDGER"])', plain))
    return str(project)


@pytest.fixture(scope="module", params=["with a ledger", "without"])
def shop(request, mongod, tmp_path_factory):
    folder = tmp_path_factory.mktemp("orders")
    orders = MongoOrders(folder, f"{mongod}/orders{next(_numbers)}")
    keys = {"project": without_its_ledger(folder)} if request.param == "without" else {"ledger": orders.ledger}
    file = orders.config_file(**keys)
    with Installation(folder, AGENTDEBUG_CONFIG=file).serving("serve") as dashboard:
        yield orders, dashboard.api("operator"), dashboard.api("approver"), dashboard


def test_a_resume_is_refused_if_the_source_does_not_name_the_agents_ledger(mongod, tmp_path):
    orders = MongoOrders(tmp_path, f"{mongod}/orders{next(_numbers)}")
    thread = orders.start("nested")
    (question,), before = orders.state(thread).interrupts, orders.history(thread)
    with Installation(tmp_path, AGENTDEBUG_CONFIG=orders.config_file()).serving("serve") as dashboard:
        resume = dashboard.api("operator").create("resumes", thread_id=thread, answers={question.id: True})
        resume = dashboard.api("approver").approve("resumes", resume)
    assert (resume["state"], "--ledger" in resume["message"], orders.history(thread)) == ("refused", True, before)


def test_a_repair_and_a_resume_charge_once(shop, request):
    orders, operator, approver, dashboard = shop
    thread = orders.start("checkout", cents=0, guarded=True)
    before = orders.history(thread)
    repair = operator.create("repairs", thread_id=thread, set={"cents": 4900}, reason="a test")
    session, summary = dashboard.session(), "/sources/default/protection/summary"
    assert summary in session.get(f"{dashboard.url}/repairs/{repair['id']}").text
    assert "MongoDB cannot keep other writers out" in text_of(session.get(dashboard.url + summary))
    assert approver.approve("repairs", repair)["state"] == "applied"
    head, *rest = orders.history(thread)
    assert (rest, head.next, head.values["price"].amount) == (before, ("charge",), Decimal("1.10"))
    assert head.metadata["agentdebug_approver"].startswith("approver")
    assert orders.effects(thread) == []
    assert approver.approve("resumes", operator.create("resumes", thread_id=thread))["state"] == "finished"
    assert (orders.state(thread).values["shipped"], orders.effects(thread)) == (True, ["charge 4900"])

    orders.invoke(thread, {"cents": 4900})  # the agent's own saver carries on from what we wrote
    charges = 2 if request.node.callspec.params["shop"] == "without" else 1  # only a ledger knows of the first
    assert (orders.state(thread).next, orders.effects(thread)) == ((), ["charge 4900"] * charges)


def test_a_finished_sibling_is_carried_over_and_not_run_again(shop):
    orders, operator, approver, _ = shop
    thread = orders.start("trip", city="Lisbn")
    repair = operator.create("repairs", thread_id=thread, set={"city": "Lisbon"}, reason="a typo")
    assert approver.approve("repairs", repair)["state"] == "applied"
    assert approver.approve("resumes", operator.create("resumes", thread_id=thread))["state"] == "finished"
    assert (orders.state(thread).values["itinerary"], orders.effects(thread)) == ("FL-208 + H-31", ["flight", "hotel"])


def test_a_question_in_a_subgraph_is_answered(shop):
    orders, operator, approver, _ = shop
    thread = orders.start("nested")
    (question,) = orders.state(thread).interrupts
    resume = operator.create("resumes", thread_id=thread, answers={question.id: True})
    assert approver.approve("resumes", resume)["state"] == "finished"
    assert (orders.state(thread).values["shipped"], orders.effects(thread)) == (True, ["buy"])


def test_a_repair_inside_a_subgraph_does_not_start_it_again(shop):
    orders, operator, approver, _ = shop
    thread = orders.start("nested", cents=1)
    (ns,) = operator.get("sources/default/thread", id=thread)["namespaces"]
    at = operator.get("sources/default/history", id=thread, ns=ns)["steps"][0]["checkpoint_id"]
    repair = operator.create("repairs", thread_id=thread, at=at, set={"cents": 2}, reason="a test")
    assert approver.approve("repairs", repair)["state"] == "applied"
    orders.invoke(thread, Command(resume=True))
    assert (orders.state(thread).values["cents"], orders.effects(thread)) == (2, ["buy"])


def test_a_run_that_gets_past_the_check_supersedes_the_repair(shop):
    """There is no lock, so this is what the warning is about."""
    orders, operator, approver, _ = shop
    thread = orders.start("checkout", cents=0)
    failed = orders.state(thread).config
    repair = operator.create("repairs", thread_id=thread, set={"cents": 5}, reason="a test")
    assert approver.approve("repairs", repair)["state"] == "applied"
    with orders.graph(thread) as (graph, _):
        graph.update_state(failed, {"cents": 7})
    assert operator.get(f"repairs/{repair['id']}")["state"] == "superseded"


def test_a_thread_that_moved_makes_a_repair_stale(shop):
    orders, operator, approver, _ = shop
    thread = orders.start("closure")
    repair = operator.create("repairs", thread_id=thread, set={"erase": "no"}, reason="a test")
    orders.invoke(thread, Command(resume="yes"))
    approver.post(f"repairs/{repair['id']}/approve", 409, digest=repair["digest"])
    assert "erase" not in orders.state(thread).values
