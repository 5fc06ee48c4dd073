"""Every store of the corpus reads as the LangGraph version that wrote it reads it."""

import json
from collections import ChainMap
from itertools import chain

import pytest

from checkpoints.history.queries.entries import entries
from checkpoints.history.values import form_of
from checkpoints.sources.sql import sqlite
from tests.support.stores import FIXTURES, copy_of, store_at

CORPUS = FIXTURES / "corpus"
KNOWN = json.loads((CORPUS / "known-differences.json").read_text())
# Keys that our forms carry beyond the corpus's.
EXTRA = {"module", "status", "artifact", "usage_metadata", "additional_kwargs", "response_metadata"}


def essential(value):
    if isinstance(value, list):
        return [essential(item) for item in value]
    if isinstance(value, dict):
        return {key: essential(part) for key, part in value.items() if not (form_of(value) and key in EXTRA)}
    return value


def comparable(entry):
    values = essential(entry["values"])
    if isinstance(values, dict):  # the library invents empty values for reducers that were never written
        values = {key: part for key, part in values.items() if part not in ([], {})}
    tasks = sorted(essential(entry["tasks"]), key=lambda task: task["id"])
    fields = {key: entry[key] for key in ("checkpoint_id", "parent_id", "created_at", "step", "source")}
    return {**fields, "next": sorted(entry["next"]), "tasks": tasks, "values": values}


REDUCERS = {
    "messages": lambda updates: updates,
    "extend": lambda updates: list(chain(*updates)),
    "custom": lambda updates: list(chain(*updates))[-2:],
    "merge": lambda updates: {k: v for k, v in ChainMap(*updates[::-1]).items() if v is not None},
}


def with_reducers(entry, thread):
    """Where we show a DeltaChannel's updates, the thread's own reducer must turn them into the library's value."""
    unsure = [key for key, caveat in entry.get("caveats", {}).items() if caveat == "updates"]
    reduced = {key: REDUCERS[thread["facts"]["delta_reducers"][key]](entry["values"][key]) for key in unsure}
    return {**entry, "values": {**entry["values"], **reduced}} if unsure else entry


def excused(store, thread, ns, checkpoint_id):
    here = {"store": store, "thread": thread, "namespace": ns, "checkpoint_id": checkpoint_id}
    fields = {field for known in KNOWN if here.items() <= known.items() for field in known["fields"]}
    return fields | {"created_at", "next", "tasks", "values"} if "everything but ids and metadata" in fields else fields


@pytest.mark.parametrize("name", sorted(path.parent.name for path in CORPUS.glob("*/expected.json")))
def test_it_agrees_with_the_library(name, request, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "_LARGE_BYTES", 0)  # so that the short cut for large checkpoints is held to it too
    folder = CORPUS / name
    expected = json.loads((folder / "expected.json").read_text())
    if "aes_key" in expected:
        monkeypatch.setenv("LANGGRAPH_AES_KEY", expected["aes_key"])
    if expected["backend"] == "sqlite":
        url = copy_of(folder, tmp_path)
    else:
        url = request.getfixturevalue("postgres").create(folder / "store.sql")

    differences = []
    with store_at(url).catalogue() as (catalogue, reader):
        assert set(catalogue.thread_ids()) == set(expected["threads"])
        for thread, about in expected["threads"].items():
            assert {"", *catalogue.subgraphs(thread)} == set(about["namespaces"])
            for ns, namespace in about["namespaces"].items():
                timeline = reader.timeline(thread, ns)
                ours = list(entries(reader, [step.header for step in timeline], values=True))
                for step, entry in zip(timeline, ours, strict=True):
                    # One step alone has no neighbours to learn from, and must say the same.
                    assert sorted(reader.step(step.header.ref).next) == sorted(entry["next"])
                    # The quick timeline names what ran. Only a join saved late makes the plan differ.
                    assert sorted(step.next) == sorted(entry["next"]) or thread == "deferred_join"
                for entry, theirs in zip(ours, namespace["history"], strict=True):
                    got, wanted = comparable(with_reducers(entry, about)), comparable(theirs)
                    skipped = excused(name, thread, ns, wanted["checkpoint_id"])
                    differences += [
                        (thread, ns, wanted["step"], field, got[field], wanted[field])
                        for field in wanted
                        if field not in skipped and got[field] != wanted[field]
                    ]
    assert not differences, "\n".join(map(str, differences))
