"""Reads a team's own ledger table, through the SELECT in `ledger_query`."""

import json
from datetime import UTC, datetime
from typing import Any

from agentdebug.config import SourceConfig
from agentdebug.core.databases import connect
from agentdebug.core.errors import BadInput
from agentdebug.sdk.tables import STATES, Operation

_REQUIRED = ("id", "tool", "state", "thread_id", "created_at")
_OPTIONAL = ("business_key", "arguments", "result", "error", "checkpoint_id", "node")
_TEXTS = ("id", "tool", "thread_id", *_OPTIONAL)
_PREPARED_SECONDS = 60


def select(source: SourceConfig, clause: str, params: list[Any]) -> list[Operation]:
    """Returns the operations that `clause` selects. The clause is written against the columns of our own table."""
    query = f"(\n{(source.ledger_query or '').strip().rstrip(';')}\n) theirs"
    with connect(source.ledger_address()) as session:
        offered = session.names(f"SELECT * FROM {query} LIMIT 0")
        if missing := [name for name in _REQUIRED if name not in offered]:
            raise BadInput(f"The ledger_query of {source.name!r} must also give: {', '.join(missing)}.")
        columns = ", ".join(f"CAST({name if name in offered else 'NULL'} AS TEXT) AS {name}" for name in _TEXTS)
        # A state that we do not know is no proof of anything.
        state = f"CASE WHEN CAST(state AS TEXT) IN {STATES} THEN CAST(state AS TEXT) ELSE 'unknown' END AS state"
        rows = session.rows(
            f"SELECT * FROM (SELECT {columns}, {state}, created_at FROM {query}) mapped {clause}", params
        )
    return [_operation(dict(zip((*_TEXTS, "state", "created_at"), row, strict=True))) for row in rows]


def _operation(row: dict[str, Any]) -> Operation:
    created = _seconds(row["created_at"])
    row |= {"arguments": _json(row["arguments"] or "{}"), "result": row["result"] and _json(row["result"])}
    row |= {"id": str(row["id"]), "created_at": created, "updated_at": created, "deadline": created + _PREPARED_SECONDS}
    return Operation(**row, identity="", idempotent=0, settled_by=None, evidence=None)


def _json(text: str) -> str:
    try:
        json.loads(text)
    except ValueError:
        return json.dumps(text)
    return text


def _seconds(value: Any) -> float:
    try:
        moment = datetime.fromisoformat(value) if isinstance(value, str) else value
        return (
            (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
            if isinstance(moment, datetime)
            else float(moment)
        )
    except (TypeError, ValueError):
        raise BadInput("The created_at of ledger_query must be a timestamp, ISO text or seconds since 1970.") from None
