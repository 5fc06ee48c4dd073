"""Reads the SQLite file of CrewAI's `@persist`.

It holds a flow's whole state after each method that succeeded, and the flow's open question.
"""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from agentdebug.core.addresses import SqliteAddress
from agentdebug.core.databases import Session, connect
from checkpoints.history.remarks import Remark
from checkpoints.history.storage.decoder import Decoder
from checkpoints.sources.base.adapter import Adapter
from checkpoints.sources.base.event_logs import Chronicle, Chronicles, build_chronicle, utc_time
from checkpoints.sources.base.json_states import Moment, Work, unreadable
from checkpoints.sources.base.protocols import Capabilities
from checkpoints.sources.crewai import events
from checkpoints.sources.crewai.records import without_keys

_NO_RUN = (
    "@persist records only a flow's state, and not what its methods returned or called. So a run from there would"
    " repeat them all. Give the flow a CheckpointConfig, and open its checkpoints."
)
_ROWS_COMPARED = 5_000


class Flows(Chronicles):
    """The catalogue of the flows in a `@persist` file. Each flow's id is a thread."""

    after_failure = events.AFTER_FAILURE

    def __init__(self, decoder: Decoder, session: Session) -> None:
        super().__init__(decoder)
        self._session = session

    def _questions(self, clause: str = "", *params: str) -> list[Any]:
        """Returns the rows of open questions. Older versions have no such table, and so none."""
        if not self._session.columns("pending_feedback"):
            return []
        columns = "flow_uuid, id, created_at, CAST(context_json AS BLOB), CAST(state_json AS BLOB)"
        return self._session.rows(f"SELECT {columns} FROM pending_feedback {clause}", params)

    def stamps(self) -> dict[str, str]:
        found = self._session.rows("SELECT flow_uuid, max(id), count(*) FROM flow_states GROUP BY 1 ORDER BY 2 DESC")
        stamps = {str(flow_id): f"{newest} {rows}" for flow_id, newest, rows in found}
        return stamps | {str(row[0]): f"{stamps.get(row[0])} asked {row[1]}" for row in self._questions()}

    def ping(self) -> None:
        self._session.rows("SELECT 1 FROM flow_states LIMIT 1")

    @cached_property
    def _sequels(self) -> Counter[tuple[str, str]]:
        """Counts how often one method followed another, in the newest rows."""
        newest = f"SELECT id, flow_uuid, method_name FROM flow_states ORDER BY id DESC LIMIT {_ROWS_COMPARED}"
        following = "lead(method_name) OVER (PARTITION BY flow_uuid ORDER BY id)"
        pairs = self._session.rows(f"SELECT method_name, {following} FROM ({newest})")
        return Counter((first, second) for first, second in pairs if second)

    def tell(self, thread_id: str) -> Chronicle:
        key = thread_id.encode(errors="replace").decode()
        columns = "id, method_name, timestamp, CAST(state_json AS BLOB)"
        rows = self._session.rows(f"SELECT {columns} FROM flow_states WHERE flow_uuid = ? ORDER BY id", [key])
        asked = self._questions("WHERE flow_uuid = ?", key)
        if not rows and not asked:
            return Chronicle(thread_id)
        return build_chronicle(
            thread_id, lambda chronicle: self._tell(chronicle, rows, asked), datetime.fromtimestamp(0, UTC)
        )

    def _tell(self, chronicle: Chronicle, rows: list[Any], asked: list[Any]) -> None:
        at = chronicle.moment("start", None, utc_time(rows[0][2] if rows else asked[0][2]), {}, {}, "input")
        context = json.loads(without_keys(asked[0][3])) if asked else None
        if context and rows and rows[-1][1] == context["method_name"]:
            rows = rows[:-1]  # a method that pauses saves the state as if it had finished
        run: list[str] = []
        for id_, method, time, data in rows:
            if method in run[:1]:
                message = f"`{method}` ran again, as it does in a loop or after a kickoff with the same id."
                advice = "Such a kickoff is no resume: it runs every method again. Check for repeated side effects."
                chronicle.remark(Remark("repeated-effect", at.id, message, advice, method))
                run = []
            run.append(method)
            state = _state(data)
            chronicle.ran(at, Work(f"row {id_}", str(method), events.changes(dict(at.values), state)))
            at = chronicle.moment(str(id_), at, utc_time(time), state, {"row": id_, "method": method})
        if context:
            asking = events.question(
                context["message"], about=context.get("method_output"), outcomes=context.get("emit")
            )
            at.values = _state(asked[0][4])
            chronicle.ran(at, Work("feedback", str(context["method_name"]), questions=[asking]))
        else:
            self._judge_end(chronicle, at, run)

    def _judge_end(self, chronicle: Chronicle, at: Moment, run: list[str]) -> None:
        """Marks a flow as stalled if other flows went on after its last method, and else its end as unknown.

        Neither a failure nor the end leaves a row.
        """
        sequels = [(n, after) for (before, after), n in self._sequels.items() if before == run[-1]]
        if missing := [(n, name) for n, name in sequels if name not in run]:
            count, name = max(missing)
            chronicle.ran(at, Work("next", name))
            basis = f"A guess: {name} followed {run[-1]} {count:,} time{'s' * (count > 1)} in this file."
            chronicle.remark(events.stalled(at, name, [basis]))
        else:
            message = "@persist records no failure and no end. The flow may have finished, or crashed here."
            advice = "To tell them apart, add checkpoints on flow_finished and method_execution_failed."
            events.no_ending(chronicle, at, message, advice)


def _state(data: bytes | None) -> dict[str, Any]:
    try:
        state = json.loads(without_keys(data or b""))
    except (ValueError, RecursionError):
        return {"state": unreadable("damaged", "This row's state is not JSON.")}
    return state if type(state) is dict else {"state": state}


class CrewaiPersist(Adapter):
    title = "CrewAI @persist"
    capabilities = Capabilities(fork=_NO_RUN, repair=_NO_RUN, exact="@persist records no errors and no tool calls.")

    @classmethod
    def recognises(cls, path: Path, tables: dict[str, set[str]]) -> bool:
        return {"flow_uuid", "method_name", "state_json"} <= tables.get("flow_states", set())

    @contextmanager
    def open(self, decoder: Decoder, deadline: float) -> Iterator[Chronicles]:
        with connect(SqliteAddress(self.path), deadline=deadline) as session:
            yield Flows(decoder, session)
