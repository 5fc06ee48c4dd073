"""A fork as a regression test: its masked thread in one file, and a pytest that replays it."""

import io
import json
import zipfile
from collections.abc import Mapping
from itertools import islice
from typing import Any

import msgspec
from django.template.loader import render_to_string

from agentdebug import config
from agentdebug.access.masking import scrub
from agentdebug.access.models import User
from agentdebug.access.roles import require
from agentdebug.config import SourceConfig
from agentdebug.errors import BadInput, Conflict, Problem
from agentdebug.projects import load_project
from agentdebug.runs.process import Frame, RunnerStopped, run_job
from checkpoints.forks import jobs, remembering, rewriting
from checkpoints.forks.models import WORKING, Fork
from checkpoints.forks.sandbox import Sandbox, compared, copied_job, start_rows
from checkpoints.history.decoding import Decoder
from checkpoints.history.paths import MISSING, lookup, parse_path
from checkpoints.history.rows import Blob, StoredRows
from checkpoints.history.summaries import line
from checkpoints.history.values import Value, is_message, same, without_message_ids
from checkpoints.threads.reading import label_of

FORMAT = 1
OUTCOMES = ("finished", "interrupted", "no_error")
_CHOICES = ("as_node", "follow", "fakes", "answers", "interrupt_answers")


def suggested(fork: Fork) -> Frame:
    """A fork that failed shows the bug, and should stop failing. Any other shows what should happen."""
    values = {}
    try:
        with compared(fork) as comparison:
            last = max(comparison.fork)
            for change in islice(comparison.changes(last, max(comparison.source)), 10 if fork.state != "failed" else 0):
                if change.kind != "removed" and is_message(change.new):
                    values[label_of((*change.path, "content"))] = change.new["content"]
                elif change.kind != "removed":
                    values[label_of(change.path)] = scrub(change.new, change.path)
    except (Problem, ValueError):  # the source is gone
        pass
    return {"outcome": fork.state if fork.state in OUTCOMES else "no_error", "values": scrub(values)}


def archive(fork: Fork, outcome: str, values: Mapping[str, Value], *, by: User) -> bytes:
    start, copied = start_rows(fork), copied_job(fork)
    require(by, "admin" if copied["encrypted"] else "operator", "export this fork", fork.place)
    if fork.state in WORKING:
        raise Conflict("The fork is still running.")
    if outcome not in OUTCOMES:
        raise BadInput(f"outcome must be one of: {', '.join(OUTCOMES)}.")
    for path in values:
        parse_path(path)
    rewriting.rewrite(start, copied, _masked)
    for row in start.checkpoints:
        row.metadata = json.dumps(scrub(json.loads(row.metadata)))
    with Sandbox(fork.pk).read() as reader:
        reached = (reader.head(fork.pk).header.step or 0) + (fork.state == "failed")
    source = config.source(fork.source)
    given = source.expand(
        {"env": source.sandbox.env, "context": source.sandbox.context, "configurable": source.sandbox.configurable}
    )
    case = {
        "format": FORMAT,
        "expect": {"outcome": outcome, "step": reached, "values": dict(values)},
        "from": {"source": fork.source, "thread_id": fork.thread_id, "checkpoint_id": fork.checkpoint_id},
        "graph": fork.graph,
        "sandbox": scrub({**given, **({} if fork.context is None else {"context": fork.context})}),
        "choices": {
            "ns": fork.ns,
            "edits": [{**edit, "new": scrub(edit["new"], edit["path"])} for edit in fork.edits],
            "live_keys": fork.live_keys,
            "memory": remembering.scrubbed(fork),
            **{name: scrub(getattr(fork, name)) for name in _CHOICES},
        },
        "copied": {**copied, "inherited": scrub(copied["inherited"]), "replaced": {}, "encrypted": False},
        "start": start,
    }
    name, file = fork.pk.replace("-", "_"), io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr(f"{name}.json", msgspec.json.format(msgspec.json.encode(case)) + b"\n")
        packed.writestr(f"test_{name}.py", render_to_string("forks/test.py.txt", {"name": name}))
    fork.audit(by, "exported")
    return file.getvalue()


def _masked(blob: Blob, channel: str | None) -> Blob:
    """In its stored form, so that every object keeps its class."""
    blob = Decoder(config.aes_key()).decrypted(blob)
    if blob.type in ("empty", "null", "bytes", "bytearray"):
        return Blob(blob.type, scrub(bytes(blob.data), [channel]))
    if blob.type not in ("json", "msgpack"):
        raise Conflict(f"The thread holds a value stored as {blob.type!r}, whose secrets cannot be masked.")
    try:
        value = json.loads(bytes(blob.data)) if blob.type == "json" else msgspec.msgpack.decode(blob.data)
        if channel is None:
            value |= {key: scrub(value[key]) for key in ("channel_values", "pending_sends") if key in value}
        else:
            value = scrub(value, [channel])
        return Blob(blob.type, json.dumps(value).encode() if blob.type == "json" else msgspec.msgpack.encode(value))
    except (ValueError, TypeError, RecursionError, msgspec.MsgspecError):
        raise Conflict("The thread holds a value that cannot be read, so its secrets cannot be masked.") from None


def read_case(text: str, name: str) -> Frame:
    try:
        case: Frame = json.loads(text)
        if case["format"] > FORMAT:
            raise BadInput(f"{name} was exported by a newer agentdebug. Upgrade this one.")
        case["start"] = msgspec.convert(case["start"], StoredRows)
        msgspec.convert(case["sandbox"], config.RunConfig)
        if case["expect"]["outcome"] not in OUTCOMES:
            raise BadInput(f"{name}: the expected outcome must be one of: {', '.join(OUTCOMES)}.")
        return {key: case[key] for key in ("expect", "graph", "sandbox", "choices", "copied", "start")}
    except (ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise BadInput(f"{name} is not an exported fork ({type(error).__name__}: {error}).") from None


def failures(case: Frame, source: SourceConfig) -> list[str]:
    """Replays it under today's code, and says how that falls short of what is expected."""
    trial, expect = jobs.Trial(), case["expect"]
    job = jobs.runnable(case["copied"], case["start"], source, trial.ID, graph=case["graph"], **case["choices"])
    try:
        result = run_job(job, source, load_project(source), None, trial.keep)
    except RunnerStopped as stopped:
        return [str(stopped)]
    if result["outcome"] == "failed":
        return [*result["traceback"].splitlines(), f"The run failed: {result['error']}"]
    reader = trial.reader(case["copied"]["layout"])
    head = reader.head(trial.ID)
    found = []
    short = result["outcome"] == "needs_answer" and (head.header.step or 0) < expect.get("step", 0)
    if short or expect["outcome"] not in ("no_error", result["outcome"]):
        asked = "".join(
            f" `{ask['node']}` has no answer for the {ask['kind']} {ask['name']}." for ask in result["asks"]
        )
        found.append(
            f"The run ended as {result['outcome']} at step {head.header.step}, not as {expect['outcome']}.{asked}"
        )
    state: Any = reader.states.at(head.header.ref).channels
    for path, wanted in expect.get("values", {}).items():
        got = lookup(state, parse_path(path))
        if got is MISSING or not same(without_message_ids(got), without_message_ids(wanted)):
            found.append(f"{path} is {'missing' if got is MISSING else line(got)}, not {line(wanted)}.")
    return found
