"""Finds all that a reset of a Temporal workflow would do a second time, in its child workflows too."""

from collections.abc import Iterator, Sequence
from typing import Any

from agentdebug.core.errors import Conflict, NotFound
from checkpoints.history import lineage
from checkpoints.history.reader import Reader
from checkpoints.sources.base.logs import log_of
from checkpoints.sources.stores import Store
from checkpoints.sources.temporal.events import Event, name_of
from checkpoints.sources.temporal.logs import ToldRun, WorkflowLog
from ledger import operations

STARTED = "started"  # the state of a child workflow, whose activities have entries of their own
_MAX_CHILDREN = 200
_CLOCK_SLACK_SECONDS = 5  # between the hosts of one Temporal cluster
_CHILD = "startChildWorkflowExecution"
_TO_OTHERS = {"signalExternalWorkflowExecution": "signal", "requestCancelExternalWorkflowExecution": "cancellation"}


def runs_again(store: Store, reader: Reader, thread_id: str, reset_to: str) -> list[dict[str, Any]]:
    """Returns the activities, children and messages to other workflows. Raises `Conflict` if one is in doubt."""
    log, head = workflow_log(reader, thread_id), reader.head(thread_id)
    if log.run_of(reset_to).run.origin != log.run_of(head.id).run.origin:
        raise Conflict(
            "That step belongs to an earlier run, after which the workflow continued as new or was started again."
            " A reset goes back only within the latest run."
        )
    found = list(_Search(store, reader).after(thread_id, log.runs, descendants(reader, thread_id, reset_to)))
    for task in head.tasks:
        if task.name.startswith("child ") and task.state == "due":
            raise _still_running(task.name)
    return found


def workflow_log(reader: Reader, thread_id: str) -> WorkflowLog:
    if not isinstance(log := log_of(reader.rows, thread_id), WorkflowLog):
        raise Conflict("This workflow's history cannot be read.")
    return log


def descendants(reader: Reader, thread_id: str, checkpoint_id: str) -> set[str]:
    """Returns a step and all that descend from it, also on the branches that earlier resets left."""
    links, found = reader.rows.links(thread_id, ""), {checkpoint_id}
    for id_ in reversed(lineage.newest_first(links)):
        found |= {id_} if links[id_] in found else set()
    return found


class _Search:
    def __init__(self, store: Store, reader: Reader) -> None:
        self._store, self._reader = store, reader
        self._children: set[str] = set()

    def after(self, thread_id: str, runs: Sequence[ToldRun], steps: set[str]) -> Iterator[dict[str, Any]]:
        """Yields what these runs of a workflow did from these steps on."""
        for operation in operations.of_thread(self._store.config, thread_id) or ():
            if operation.checkpoint_id in steps and not operation.settled:
                raise Conflict(
                    f"The reset is blocked. `{operation.tool}` would run again, and it may have gone through already."
                    f" Settle the operation {operation.id} first."
                )
            if operation.checkpoint_id in steps:
                yield {"id": operation.id, "tool": operation.tool, "state": operation.status}
        for event, failed in _requests(runs, steps):
            kind, details = event.kind.removesuffix("Initiated"), event.details
            if kind in _TO_OTHERS:
                target = (details.get("workflowExecution") or {}).get("workflowId")
                name = " ".join(filter(None, (_TO_OTHERS[kind], details.get("signalName"), f"to {target}")))
                yield {"id": "", "tool": name, "state": "failed" if failed else "confirmed"}
            elif kind == _CHILD:
                name = f"child {name_of(details.get('workflowType'))}"
                yield {"id": "", "tool": name, "state": "failed" if failed else STARTED}
                yield from () if failed else self._inside(thread_id, event, name)

    def _inside(self, parent_id: str, started: Event, name: str) -> Iterator[dict[str, Any]]:
        if (child_id := str(started.details.get("workflowId"))) in self._children:
            return
        self._children.add(child_id)
        if len(self._children) > _MAX_CHILDREN:
            raise Conflict(f"The reset is blocked. It would start over {_MAX_CHILDREN} children, too many to check.")
        try:
            self._reader.extent(child_id)
            runs = [told for told in workflow_log(self._reader, child_id).runs if _is_child(told, parent_id, started)]
        except NotFound:
            runs = []
        if not runs:
            raise Conflict(
                f"The reset is blocked. `{name}` would be started again, and its history is not in this source."
                " So nothing tells what it has done."
            )
        if not runs[-1].run.events[-1].closes_run:
            raise _still_running(name)
        yield from self.after(child_id, runs, {moment.id for told in runs for moment, _ in told.moments})


def _requests(runs: Sequence[ToldRun], steps: set[str]) -> list[tuple[Event, bool]]:
    """Returns each request to another workflow that was made from these steps on, and whether it was turned down."""
    found: dict[tuple[object, int], tuple[Event, bool]] = {}
    for told in runs:
        events = told.run.events
        first = min((task for step, task in told.tasks.items() if step in steps), default=len(events))
        refusals = {f"{kind}Failed" for kind in (_CHILD, *_TO_OTHERS)}
        failed = {int(event.details["initiatedEventId"]) for event in events if event.kind in refusals}
        # A reset copies events, with their ids and times.
        found |= {(e.time, e.id): (e, e.id in failed) for e in events[first:] if e.kind.endswith("Initiated")}
    return list(found.values())


def _is_child(told: ToldRun, parent_id: str, started: Event) -> bool:
    """Tells whether a run may stem from this request. Other parents, and earlier steps, may have used the same id."""
    first = told.run.events[0]
    parent = (first.details.get("parentWorkflowExecution") or {}).get("workflowId")
    return parent == parent_id and first.time.timestamp() >= started.time.timestamp() - _CLOCK_SLACK_SECONDS


def _still_running(name: str) -> Conflict:
    return Conflict(f"The reset is blocked. `{name}` is still running. Wait for it, or terminate it.")
