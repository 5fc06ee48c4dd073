"""The tool that proposes a repair, and the one that waits for any slow work."""

from typing import Annotated, Any, Literal

from django.http import HttpRequest
from msgspec import Meta, Struct, structs

from agentdebug.mcp import experiments
from agentdebug.mcp.server import (
    Offset,
    Reply,
    SourceName,
    StepName,
    brief,
    only,
    page_of,
    reply,
    settled,
    source_for,
    text_of,
    tool,
)
from agentdebug.web.shortcuts import link
from checkpoints.production import api as production
from checkpoints.production.repairs.schemas import RepairRequest


class ProposeRepair(Struct, kw_only=True):
    thread_id: str
    reason: Annotated[str, Meta(description="What went wrong and how you know, for the person who approves.")]
    source: SourceName = ""
    set: experiments.Edits = {}
    remove: Annotated[list[str], Meta(description="Paths to remove.")] = []
    fork: Annotated[str, Meta(description="A fork's id. Its edits are made, at the step that it started from.")] = ""
    at: Annotated[StepName, Meta(description="Rewind to this step, so that what followed runs again.")] = None
    as_node: Annotated[str, Meta(description="Choose the next nodes again, as if this node had just run.")] = ""
    signal: Annotated[
        dict[str, Any] | None, Meta(description="For a Temporal workflow: a signal's name and value.")
    ] = None


@tool(read_only=False)
def propose_repair(request: HttpRequest, asked: ProposeRepair) -> Reply:
    """Proposes a change to the state of a real thread, and has it rehearsed in the sandbox.

    This changes nothing yet. A person must approve the repair on its page, and then resume the thread. Give `fork` to
    propose just what a fork proved, or give `set`.
    """
    given = {**structs.asdict(asked), "source": source_for(request, asked.source), "at": text_of(asked.at)}
    return _about_repair(request, str(production.propose_repair(request, body=RepairRequest(**given)).value["id"]), 0)


def _about_repair(request: HttpRequest, repair_id: str, offset: int) -> Reply:
    found = settled(lambda: production.get_repair(request, id=repair_id), ["rehearsing"])
    changes = [{key: brief(part) for key, part in change.items()} for change in found.get("changes", ())]
    listed, following = page_of(changes, offset)
    rehearsal = found["rehearsal"] or {}
    data = only(found, "message", "next", "warnings") | only(rehearsal, "schema_errors", "invariants")
    data |= {"changes": listed, "after_a_resume": _what_follows(rehearsal)} if rehearsal else {}
    advice = {
        "rehearsing": experiments.STILL_WORKING,
        "proposed": "Give `url` to the user. Production is unchanged until a person approves the repair and resumes.",
    }.get(found["state"], "")
    about = {"repair_id": found["id"], "state": found["state"], "next_offset": following}
    return reply(request, link("repair", found["id"]), data, advice, **about)


def _what_follows(rehearsal: dict[str, Any]) -> str:
    """Says what a copy of the repaired thread did in the sandbox."""
    run, rewound = rehearsal.get("run"), rehearsal.get("rewound")
    again = (
        f"The repair goes back to before {', '.join(rewound)}, and `changes` undoes what that wrote. "
        if rewound
        else ""
    )
    if not run:
        return f"{again}No copy was run."
    ran = f"{again}A copy ran {', '.join(run['nodes']) or 'no node'}"
    if run["error"]:
        return f"{ran}, and did not get through: {run['error']}"
    if run["stopped_at"]:
        return f"{ran}, and came to {run['stopped_at']} without asking anyone. A resume would call that for real."
    return f"{ran}, and {'finished' if run['outcome'] == 'finished' else 'paused for a person'}."


class GetStatus(Struct, kw_only=True):
    kind: Literal["fork", "replay", "bisection", "repair"]
    id: str | int
    offset: Offset = 0


@tool(read_only=True)
def get_status(request: HttpRequest, asked: GetStatus) -> Reply:
    """Waits a while for a fork, a replay, a bisection or a repair's rehearsal, and returns how it stands."""
    if asked.kind == "fork":
        return experiments.about_fork(request, str(asked.id))
    about = {"replay": experiments.about_replay, "bisection": experiments.about_bisection, "repair": _about_repair}
    return about[asked.kind](request, str(asked.id), asked.offset)
