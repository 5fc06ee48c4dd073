"""Builds the mark that makes a fork's or a repair's edits, and the row of a repair."""

import copy
import json
from collections.abc import Sequence
from typing import Any

from ..common.references import attribute
from ..errors import Refusal
from ..protocol import received
from ..protocol.crewai_rows import MESSAGES, OUTPUTS, Mark, PlainEdit
from ..protocol.results import StageResult
from ..protocol.rows import Edit
from . import inspection, objects
from .entries import seconds_of
from .journal import iso, marked, row_of
from .loading import Loaded, load
from .surveys import due_in
from .threads import Thread


def stage(job: received.Stage) -> StageResult:
    thread = Thread.of(job["rows"], job["parent_id"])
    loaded, before, after = load(job, thread), thread.progress.values, thread.events[-1]["event_id"]
    edits = [*(_migrated(job["migration"], thread) if job["migration"] else ()), *job["edits"]]
    mark = edit(loaded, thread, {"kind": "update", "moment": job["checkpoint_id"]}, edits, job["as_node"], job["goto"])
    event = marked(mark, branch=f"agentdebug-repair-{job['provenance']['agentdebug_repair']}")
    latest = max(seconds_of(Thread.of(job["rows"], row["id"]).events[-1]) for row in job["rows"]["checkpoints"])
    event["timestamp"] = iso(max(seconds_of(event), latest + 0.002))
    row = row_of(job["checkpoint_id"], job["parent_id"], after, [event], job["provenance"])
    return {
        "graph": loaded.reference,
        "rows": {"checkpoints": [row], "blobs": [], "writes": []},
        "next": mark["due"],
        "absorbs": [],
        "replaced": _replaced(thread, mark, job["as_node"]),
        "overruled": [],
        "breakpoints": [],
        "skipped": [],
        **inspection.validation(before, thread.progress.values, job["invariants"]),
    }


def edit(
    loaded: Loaded, thread: Thread, mark: Mark, edits: Sequence[Edit], as_node: str, goto: Sequence[str] = ()
) -> Mark:
    """Makes the edits in the thread, and returns the mark that tells of them. Refuses what could not go on."""
    mark = {**mark, "edits": [_plain(edit, thread) for edit in edits]}
    if as_node and loaded.is_flow:
        mark = {**mark, "stands_in": as_node, "result": _outcome(loaded, thread, as_node, goto)}
    thread.add(marked(mark))
    if as_node and not loaded.is_flow and as_node not in [o.name for o in thread.progress.outputs if not o.stored]:
        raise Refusal(f'To stand in for a task, add its output to `{OUTPUTS}`, as in {{"{as_node}": "Done."}}.')
    return {**mark, "due": due_in(loaded, thread)}


def _plain(edit: Edit, thread: Thread) -> PlainEdit:
    if '{"$' in json.dumps(edit["new"]):
        raise Refusal(f"CrewAI stores plain JSON, so the value for {edit['label']} cannot be a $ form.")
    found: PlainEdit = {"kind": edit["kind"], "path": edit["path"], "new": edit["new"], "inserted": edit["inserted"]}
    key, number, *_ = *edit["path"], None
    if key == MESSAGES and isinstance(number, int) and number < len(thread.run["said"]):
        found["event"] = thread.run["said"][number]
    return found


def _outcome(loaded: Loaded, thread: Thread, name: str, goto: Sequence[str]) -> Any:
    """Returns what a method that is stood in for counts as having returned."""
    if name not in (due := due_in(loaded, thread)):
        instead = f"Next is {', '.join(f'`{other}`' for other in due)}." if due else "Nothing is due."
        raise Refusal(f"In a flow, you can stand in only for a method that is due, and `{name}` is not. {instead}")
    if loaded.root._is_router(name) and len(goto) != 1:
        raise Refusal(f"`{name}` is a router. To stand in for it, a repair must name its one outcome under Go to.")
    if goto and not loaded.root._is_router(name):
        raise Refusal(f"`{name}` is no router, so its listeners decide what runs next. Leave Go to empty.")
    return goto[0] if goto else None


def _replaced(thread: Thread, mark: Mark, as_node: str) -> list[str]:
    """Returns the ids under which the reader lists the method that is stood in for."""
    starts = [
        e["event_id"] for e in thread.events if e["type"].endswith("_started") and e.get("method_name") == as_node
    ]
    return [*starts[-1:], f"due {as_node}"] if "stands_in" in mark else []


def _migrated(reference: str, thread: Thread) -> list[Edit]:
    old = thread.progress.state
    new = objects.plain(attribute(reference)(copy.deepcopy(old)))
    if not isinstance(new, dict):
        raise Refusal(f"The migration {reference} must return the new state, as a dict.")
    changed = [key for key in {**old, **new} if key not in old or key not in new or old[key] != new[key]]
    if hidden := next((key for key in changed if "[masked]" in json.dumps(new.get(key))), None):
        raise Refusal(f"The migration would write the placeholder of a secret into `{hidden}`.")
    return [
        {
            "kind": "changed" if key in new else "removed",
            "path": [key],
            "label": key,
            "new": new.get(key),
            "inserted": False,
        }
        for key in changed
    ]
