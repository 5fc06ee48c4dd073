"""Reads and masks the rows that `logs.py` and a runner write: those of a fork, a repair or an exported test."""

import base64
import json
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from agentdebug.core.errors import Conflict
from checkpoints.history.storage.rows import StoredCheckpoint, StoredRows
from checkpoints.sources.base.event_logs import Chronicle
from checkpoints.sources.base.json_states import encoded
from checkpoints.sources.temporal import notes, runs
from checkpoints.sources.temporal.events import WorkflowRun, events_in

_TEXTS = ("message", "stackTrace", "identity", "reason")


def chronicle_of(thread_id: str, rows: StoredRows) -> Chronicle:
    by_run: dict[str, list[StoredCheckpoint]] = {}
    for row in sorted(rows.checkpoints, key=lambda row: row.id):
        by_run.setdefault(row.id.rpartition("/")[0], []).append(row)
    chronicle = Chronicle(thread_id)
    runs.tell(chronicle, list(map(_run, by_run.values())))
    return chronicle


def _run(rows: list[StoredCheckpoint]) -> WorkflowRun:
    events = events_in([json.loads(row.data) for row in rows])
    noted = {event.id: json.loads(row.metadata) for event, row in zip(events, rows, strict=True)}
    for event in (event for event in events if "agentdebug_id" in noted[event.id]):  # as the server will record it
        text = notes.text_of(noted[event.id])
        event.details.update({"failure": {"message": text}} if event.is_reset else {"identity": text})
    return WorkflowRun(events, notes=noted)


def masked(rows: StoredRows, scrub: Callable[..., Any]) -> StoredRows:
    """Masks each payload as the state shows it, and the texts of failures."""

    def within(value: Any, path: list[Any]) -> Any:
        if type(value) is list:
            return [within(item, path) for item in value]
        if type(value) is not dict:
            return value
        if type(value.get("metadata")) is dict and "encoding" in value["metadata"]:
            return _masked_payload(value, lambda plain: scrub(plain, path))
        return {key: scrub(part) if key in _TEXTS else within(part, path) for key, part in value.items()}

    return StoredRows(
        [
            replace(row, data=encoded(within(json.loads(row.data), json.loads(row.metadata).get("value", []))))
            for row in rows.checkpoints
        ]
    )


def _masked_payload(payload: dict[str, Any], scrub: Callable[[Any], Any]) -> dict[str, Any]:
    if not payload.get("data"):
        return payload
    if not (encoding := base64.b64decode(payload["metadata"]["encoding"]).decode()).startswith("json/"):
        raise Conflict(f"The workflow holds a payload stored as {encoding!r}, whose secrets cannot be masked.")
    value = scrub(json.loads(base64.b64decode(payload["data"])))
    return {**payload, "data": base64.b64encode(encoded(value)).decode()}
