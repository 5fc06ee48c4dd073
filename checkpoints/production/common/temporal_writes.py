"""Asks a Temporal server for the reset or the signal of an approved repair."""

import json
import uuid
from dataclasses import dataclass

from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import StoredRows
from checkpoints.sources.temporal import notes
from checkpoints.sources.temporal.clients import Client
from checkpoints.sources.temporal.events import event_in

# A signal that the reviewer saw dropped must not come back.
_NOT_REAPPLIED = [f"RESET_REAPPLY_EXCLUDE_TYPE_{kind}" for kind in ("SIGNAL", "UPDATE", "NEXUS")]


@dataclass(frozen=True)
class TemporalWriter:
    reader: Reader
    _client: Client

    def add(self, thread_id: str, rows: StoredRows) -> None:
        """The first row is the event to ask for."""
        row = rows.checkpoints[0]
        event, metadata = event_in(json.loads(row.data)), json.loads(row.metadata)
        run_id = event.details["baseRunId"] if event.is_reset else row.id.rpartition("/")[0]
        request = {
            "workflowExecution": {"workflowId": thread_id, "runId": run_id},
            "requestId": str(uuid.uuid5(uuid.NAMESPACE_OID, metadata["agentdebug_digest"])),
        }
        if event.is_reset:
            place = {"workflowTaskFinishEventId": event.id, "resetReapplyExcludeTypes": _NOT_REAPPLIED}
            self._client.reset({**request, **place, "reason": notes.text_of(metadata)})
        else:
            signal = {"signalName": event.details["signalName"], "input": event.details.get("input", {})}
            self._client.signal({**request, **signal, "identity": notes.text_of(metadata)})
