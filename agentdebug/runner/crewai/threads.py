"""Reads a thread from the rows in a job."""

import dataclasses
from collections.abc import Sequence

from ..errors import Refusal
from ..protocol.crewai_progress import ImpossibleEdit, Progress
from ..protocol.crewai_rows import Event, Run, lines_in
from ..protocol.rows import Rows, unpacked

SERIES = "1.15"


def is_supported(version: str) -> bool:
    return version.startswith(f"{SERIES}.")


@dataclasses.dataclass
class Thread:
    """Holds one branch of a run, up to one row."""

    row_id: str
    run: Run
    progress: Progress

    @classmethod
    def of(cls, rows: Rows, row_id: str = "") -> "Thread":
        """Returns the thread up to the named row, or else up to the last."""
        lines = lines_in((r["id"], r["parent_id"], r["metadata"], unpacked(r)[1]) for r in rows["checkpoints"])
        row_id = row_id or rows["checkpoints"][-1]["id"]
        if row_id not in lines:
            raise Refusal("That step only takes the run's input, and has no state yet. Choose the step after it.")
        run, events = lines[row_id]
        if not is_supported(run["version"]):
            raise Refusal(
                f"CrewAI {run['version']} wrote this thread. agentdebug can run only threads of CrewAI {SERIES}."
            )
        if events[0]["type"] not in ("flow_started", "crew_kickoff_started"):
            raise Refusal(
                "This thread is no flow and no crew. A lone agent's checkpoint does not record enough to run it again."
            )
        return cls(row_id, run, Progress(events))

    @property
    def events(self) -> Sequence[Event]:
        return self.progress.events

    def add(self, event: Event) -> None:
        """Adds a mark, or refuses its edits."""
        try:
            self.progress.add(event)
        except ImpossibleEdit as error:
            raise Refusal(str(error)) from None

    def at(self, moment_id: str) -> Progress:
        return Progress(self.events[: self.run["moments"].get(moment_id, 1)])
