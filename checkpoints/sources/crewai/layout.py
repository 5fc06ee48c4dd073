"""Reads the rows of a CrewAI fork or staged repair, with the code that reads CrewAI's own checkpoints."""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from agentdebug.runner.protocol.crewai_rows import Event, lines_in, mark_of, parsed, with_notes
from checkpoints.history.storage.rows import StoredRows
from checkpoints.sources.base.event_logs import Chronicle, build_chronicle
from checkpoints.sources.crewai import events
from checkpoints.sources.crewai.records import Record

AFTER_FAILURE = "Change the state or the code, and fork again."
_CONTENT = (
    *("inputs", "state", "params", "result", "messages", "response", "tool_args", "output", "error", "failure"),
    *("context", "message", "feedback", "task_name"),
)


def tell(thread_id: str, rows: StoredRows) -> Chronicle:
    def fill(chronicle: Chronicle) -> None:
        lines = lines_in((row.id, row.parent_id, row.metadata, row.data) for row in rows.checkpoints)
        continued = {row.parent_id for row in rows.checkpoints}
        records = [
            Record(thread_id, run["name"], line, run["tasks"], run["records_end"], run["version"])
            for id_, (run, line) in lines.items()
            if id_ not in continued
        ]
        if records:
            events.tell(chronicle, records)

    return build_chronicle(thread_id, fill, datetime.fromtimestamp(0, UTC))


def masked(rows: StoredRows, scrub: Callable[..., Any]) -> StoredRows:
    """Returns the rows with the secrets in their events masked. Ids and times stay, as moments are named by them."""
    found = []
    for row in rows.checkpoints:
        document = json.loads(row.data)
        document["events"] = [_masked(event, scrub) for event in document["events"]]
        found.append(replace(row, data=json.dumps(document).encode()))
    return StoredRows(found)


def _masked(event: Event, scrub: Callable[..., Any]) -> Event:
    if mark := mark_of(event):
        edits = [{**edit, "new": scrub(edit["new"], edit["path"])} for edit in mark.get("edits", ())]
        return with_notes(event, mark={**mark, "edits": edits, "result": scrub(mark.get("result"))})
    return {key: scrub(_opened(part, scrub)) if key in _CONTENT else part for key, part in event.items()}


def _opened(value: Any, scrub: Callable[..., Any]) -> Any:
    """Masks inside the JSON text in which a model gives a call's arguments."""
    if type(value) is list:
        return [_opened(item, scrub) for item in value]
    if type(value) is dict:
        return {key: _opened(part, scrub) for key, part in value.items()}
    if type(value) is str and value.startswith("{") and (hidden := scrub(inner := parsed(value))) != inner:
        return json.dumps(hidden)
    return value
