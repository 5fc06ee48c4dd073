"""The committed MongoDB sample, without a server. `test_mongodb.py` reads it from a real one."""

import mongomock
import pytest
from bson import json_util
from mongomock.aggregate import _Parser

from checkpoints.history.reader import Reader
from checkpoints.history.storage.decoder import Decoder
from checkpoints.sources.mongodb.rows import MongoRows
from tests.sources.samples import ORDER, SAMPLES, STATUSES


@pytest.fixture
def reader(monkeypatch):
    parse = _Parser.parse

    def with_binary_size(parser, expression):
        if isinstance(expression, dict) and "$binarySize" in expression:
            return len(parse(parser, expression["$binarySize"]))
        return parse(parser, expression)

    monkeypatch.setattr(_Parser, "parse", with_binary_size)
    database, decoder = mongomock.MongoClient().sample, Decoder()
    for name, collection in json_util.loads((SAMPLES / "mongo.json").read_text()).items():
        database[name].insert_many(collection["documents"])
    return Reader(MongoRows(database.checkpoints, database.checkpoint_writes, decoder, 20), decoder)


def test_every_thread_opens_with_its_status(reader):
    assert {thread_id: reader.head(thread_id).status for thread_id in reader.rows.thread_ids()} == STATUSES


def test_values_errors_and_metadata_are_whole(reader):
    values = [reader.states.at(reader.head(f"value-{name}").header.ref).values["extra"] for name in ("price", "by_id")]
    assert values == [{"$decimal": "1.10"}, {"$map": [[1, "a"]]}]
    steps = reader.page(ORDER).steps
    assert {task.error for step in steps for task in step.tasks} == {None, "ConnectionError('mail server down')"}
    assert (steps[-1].header.step, steps[-1].header.metadata["user"]) == (-1, "u-1")
