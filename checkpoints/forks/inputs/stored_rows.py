"""Changes the stored values that a fork starts from, without loading them."""

import base64
import hashlib
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from agentdebug.runner.protocol.jobs import ThreadCopy
from agentdebug.runner.protocol.rows import Packed, RecordedWrite, Turn
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Blob, StoredRows
from checkpoints.history.values import Value, walk

_OPERATION_KEYS = ("operation_id", "op_id", "idempotency_key")
_REPLACEABLE = re.compile(r"(?!fork-)[\w.:-]{12,69}", re.ASCII)  # a shorter one could match other text
_LEDGER_ID = re.compile(r"op-[0-9a-f]{32}")

Change = Callable[[Blob, str | None], Blob]
"""Takes a value and its channel, which is None for a whole checkpoint."""


def packed(blob: Blob) -> Packed:
    return {"type": blob.type, "data": base64.b64encode(blob.data).decode()}


def unpacked(row: Packed) -> Blob:
    return Blob(row["type"], base64.b64decode(row["data"]))


def recorded_rows(job: ThreadCopy) -> list[Turn | RecordedWrite]:
    rows = ((*task["writes"], *task["answers"], task.get("question"), task.get("error")) for task in job["recording"])
    return [*job["turns"], *job.get("updates", ()), *(row for own in rows for row in own if row)]


def channel_of(row: Turn | RecordedWrite) -> str:
    """Returns the channel that a row was written to. A turn has none."""
    return str(row.get("channel", ""))


def rewrite(start: StoredRows, job: ThreadCopy, change: Change) -> None:
    stored: list[Any] = [*start.checkpoints, *start.blobs, *start.writes]
    for row in stored:
        blob = change(Blob(row.type, row.data), getattr(row, "channel", None))
        row.type, row.data = blob.type, bytes(blob.data)
    for recorded in recorded_rows(job):
        value: Packed = recorded
        value.update(packed(change(unpacked(recorded), channel_of(recorded))))


def stand_ins(values: Iterable[Value]) -> dict[str, str]:
    """Returns a stand-in for each operation id in these values. It has the same length, so stored bytes stay valid."""
    found: set[str] = set()
    for item in walk(list(values)):
        if type(item) is dict:
            found.update(item[key] for key in _OPERATION_KEYS if type(item.get(key)) is str)
        elif type(item) is str and "op-" in item:
            found.update(_LEDGER_ID.findall(item))
    ids = filter(_REPLACEABLE.fullmatch, sorted(found))
    return {id_: f"fork-{hashlib.sha256(id_.encode()).hexdigest()}"[: len(id_)] for id_ in ids}


def replacing(replaced: dict[str, str], decoder: Decoder) -> Change:
    def change(blob: Blob, _: str | None) -> Blob:
        clear = decoder.decrypted(blob)
        data = bytes(clear.data)
        for old, new in replaced.items():
            data = data.replace(old.encode(), new.encode())
        if data == bytes(clear.data):
            return blob
        return Blob(clear.type, data) if clear is blob else decoder.encrypted(Blob(clear.type, data))

    return change


def with_stand_ins(value: Value, replaced: dict[str, str]) -> Value:
    if not replaced:
        return value
    text = json.dumps(value)
    for old, new in replaced.items():
        text = text.replace(old, new)
    return json.loads(text)
