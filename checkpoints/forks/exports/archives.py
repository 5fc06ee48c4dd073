"""Exports a fork as a regression test: its masked thread in one file, and a pytest that replays it."""

import io
import json
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from django.template.loader import render_to_string

from agentdebug import config
from agentdebug.access import places
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import require
from agentdebug.core.environment import aes_key
from agentdebug.core.errors import BadInput, Conflict, Problem
from agentdebug.masking import scrub
from checkpoints.forks.exports.expectations import is_steady, values_to_expect
from checkpoints.forks.exports.exported_tests import FORMAT, OUTCOMES, fails_a_test
from checkpoints.forks.inputs import fork_store, jobs, stored_rows
from checkpoints.forks.inputs.stretches import stretches_of
from checkpoints.forks.models import Fork
from checkpoints.forks.sandbox import Sandbox, copied_job, start_rows
from checkpoints.forks.states import WORKING, ForkState
from checkpoints.history.paths import parse_path
from checkpoints.history.storage import redis_json
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Blob, StoredRows
from checkpoints.history.values import Value
from checkpoints.sources.layouts import LOG_LAYOUTS
from checkpoints.threads import runner_input
from checkpoints.threads.registry import source_of

_CHOICES = ("as_node", "follow", "fakes", "replies", "answers", "interrupt_answers")
_FORMATS: dict[str, tuple[Any, Any]] = {
    "json": (json.loads, lambda value: json.dumps(value).encode()),
    "msgpack": (msgspec.msgpack.decode, msgspec.msgpack.encode),
    redis_json.REDIS: (redis_json.parsed, redis_json.dumped),
}


def suggested(fork: Fork) -> dict[str, Any]:
    """Returns what the test expects by default: no error if the fork failed, and otherwise what the fork did."""
    if fork.state == ForkState.FAILED:
        return {"outcome": "no_error", "values": {}}
    start, copied, _ = _material(fork)
    first = Sandbox(fork.pk).reader_of(start)
    first.states.derived = None
    before = first.states.at(first.head(fork.pk).header.ref).channels
    with Sandbox(fork.pk).read() as reader:
        reader.states.derived = None  # a refactoring may rename those
        after = reader.states.at(reader.head(fork.pk).header.ref).known
    recorded = [reader.decoder.value(stored_rows.unpacked(row)) for row in stored_rows.recorded_rows(copied)]
    known = json.dumps([before, recorded, fork.edits, fork.fakes, fork.replies, fork.answers])
    return {
        "outcome": fork.state if fork.state in OUTCOMES else "no_error",
        "values": values_to_expect(before, after, known),
    }


def _material(fork: Fork) -> tuple[StoredRows, jobs.Copied, bool]:
    """Returns the rows and the job that the test starts from, and whether they were rewound.

    A fork of a finished thread's end has run nothing, so its test replays the thread.
    """
    if fork.state == ForkState.FINISHED and not (fork.steps or fork.edits or fork.as_node or fork.ns or fork.parent_id):
        with suppress(Problem), source_of(fork.source, fork.thread_id).read() as reader:  # it may be gone
            stretch = stretches_of(reader, fork.thread_id).each[-1]
            if stretch[-1].ref.id == fork.checkpoint_id:
                return *jobs.copy_of(reader, stretch[0], fork.thread_id, path=stretch), True
    return start_rows(fork), copied_job(fork), False


def name_of(fork: Fork) -> str:
    return fork.pk.replace("-", "_")


def archive(fork: Fork, outcome: str, values: Mapping[str, Value], *, by: User) -> bytes:
    with places.hiding(Place(config.SANDBOX_SOURCE, fork.pk)):
        return _archive(fork, outcome, values, by)


def _archive(fork: Fork, outcome: str, values: Mapping[str, Value], by: User) -> bytes:
    start, copied, rewound = _material(fork)
    require(by, "admin" if copied["encrypted"] else "operator", "export this fork", fork.place)
    fork.must_be_readable()
    if fork.state in WORKING:
        raise Conflict("The fork is still running. Export it once it has stopped.")
    if outcome not in OUTCOMES:
        raise BadInput(f"The outcome must be one of: {', '.join(OUTCOMES)}.")
    for path in values:
        parse_path(path)
    if layout := LOG_LAYOUTS.get(fork.layout):
        start, record = (layout.masked(rows, scrub) for rows in (start, msgspec.convert(copied["record"], StoredRows)))
        copied["record"] = runner_input.to_send(record)
    else:
        stored_rows.rewrite(start, copied, _masked)
    for row in start.checkpoints:
        row.metadata = json.dumps(scrub(json.loads(row.metadata)))
    with Sandbox(fork.pk).read() as reader:
        head = reader.head(fork.pk)
    expect = {
        "outcome": outcome,
        "step": (head.header.step or 0) + (fork.state == ForkState.FAILED),
        "values": dict(values),
    }
    expect["accepted"] = [found["name"] for found in fork.findings if fails_a_test(found)]
    if outcome == fork.state and outcome in (ForkState.PAUSED, ForkState.INTERRUPTED):
        expect["next"] = head.next
    if outcome == fork.state == ForkState.INTERRUPTED and is_steady(
        asked := [question.value for question in head.open_questions]
    ):
        expect["questions"] = asked
    source = config.source(fork.source)
    given = source.expand(
        {"env": source.sandbox.env, "context": source.sandbox.context, "configurable": source.sandbox.configurable}
    )
    case = {
        "format": FORMAT,
        "expect": expect,
        "from": {"source": fork.source, "thread_id": fork.thread_id, "checkpoint_id": fork.checkpoint_id},
        "graph": fork.graph,
        "base": {"commit": "", "files": {}, "code": {}}
        | {key: part for key, part in fork.base_used.items() if key != "words"},
        "sandbox": scrub({**given, **({} if fork.context is None else {"context": fork.context})}),
        "choices": {
            "ns": fork.ns,
            "edits": [{**edit, "new": scrub(edit["new"], edit["path"])} for edit in fork.edits],
            "live_keys": fork.live_keys,
            "memory": fork_store.scrubbed(fork),
            **{name: scrub(getattr(fork, name)) for name in _CHOICES},
            "follow": fork.follow or rewound,
            "thread_id": fork.pk,
        },
        "copied": {**copied, "inherited": scrub(copied["inherited"]), "replaced": {}, "encrypted": False},
        "start": start,
    }
    name, file = name_of(fork), io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr(f"{name}.json", msgspec.json.format(msgspec.json.encode(case)) + b"\n")
        packed.writestr(f"test_{name}.py", render_to_string("forks/test.py.txt", {"name": name}))
    fork.audit(by, "exported")
    return file.getvalue()


def _masked(blob: Blob, channel: str | None) -> Blob:
    """Masks a value in its stored form, so that every object keeps its class."""
    blob = Decoder(aes_key()).decrypted(blob)
    if blob.type in ("empty", "null", "bytes", "bytearray"):
        return Blob(blob.type, scrub(bytes(blob.data), [channel]))
    if blob.type not in _FORMATS:
        raise Conflict(f"The thread holds a value stored as {blob.type!r}, whose secrets cannot be masked.")
    try:
        load, dump = _FORMATS[blob.type]
        value = load(bytes(blob.data))
        if channel is None:
            value |= {key: scrub(value[key]) for key in ("channel_values", "pending_sends") if key in value}
        else:
            value = scrub(value, [channel])
        return Blob(blob.type, dump(value))
    except (ValueError, TypeError, RecursionError, msgspec.MsgspecError):
        raise Conflict("The thread holds a value that cannot be read, so its secrets cannot be masked.") from None
