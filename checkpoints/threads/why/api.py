"""The API's routes that tell a thread's story, trace its values, and rank its suspects."""

from typing import Annotated, Any

from django.http import HttpRequest
from ninja import Query, Router
from pydantic import Field

from agentdebug.access import places
from agentdebug.access.roles import requires, user_of
from agentdebug.masking import mask
from agentdebug.web.schemas import Limit, Offset
from checkpoints.doctor.case import Case
from checkpoints.history.paths import parse_path
from checkpoints.threads.api import case_of, opened
from checkpoints.threads.registry import source_of
from checkpoints.threads.why import explanations, pairs, schemas, stories
from checkpoints.threads.why.traces import Traces

router = Router(tags=["causes"])


@router.get("/sources/{source}/story", response=schemas.StoryReply)
@requires("viewer", on=places.thread)
def get_story(
    request: HttpRequest,
    source: str,
    id: str,
    step: str = "",
    start: str = "",
    budget: Annotated[int | None, Field(ge=0, le=10**9)] = None,
) -> dict[str, Any]:
    """Tells a thread's turns, calls, results, findings and operations, in about `budget` characters.

    `step` gives one step at length, and `start` the thread from a step on.
    """
    with opened(request, source, id) as reader:
        case, recorded = case_of(source_of(source, id), reader, id)
        one, first = (reader.locate(id, text) if text else None for text in (step, start))
        return stories.story(case, source, recorded, step=one, start=first, budget=budget)


@router.get("/sources/{source}/trace", response=list[schemas.TraceReply], exclude_unset=True)
@requires("viewer", on=places.thread)
def get_trace(request: HttpRequest, source: str, id: str, at: str = "", path: str = "") -> list[dict[str, Any]]:
    """Says where each argument of each tool call came from, or of the calls of the step `at`.

    With `path`, it traces that value of the state instead, and also lists what used it.
    """
    keys = parse_path(path) if path else ()
    with opened(request, source, id) as reader:
        return Traces.asked(Case(reader, id, mask), reader.locate(id, at) if at else None, keys)


@router.get("/sources/{source}/why", response=schemas.WhyReply)
@requires("viewer", on=places.thread)
def get_why(
    request: HttpRequest,
    source: str,
    id: str,
    same: str = "",
    good: str = "",
    effect: Query[list[str]] = [],  # noqa: B006
) -> dict[str, Any]:
    """Compares a thread with good threads of the same kind, and ranks the suspects.

    `same` names the metadata that one kind shares. Write `good` as name=value. `effect` is a tool's name or a pattern.
    """
    found = source_of(source, id)
    with opened(request, source, id) as reader:
        criteria = explanations.criteria_for(found, same, good, effect)
        return explanations.explain(found, *case_of(found, reader, id), criteria, by=user_of(request)).as_json()


@router.get("/sources/{source}/side-by-side", response=schemas.SideBySideReply)
@requires("viewer", on=places.thread)
def get_side_by_side(
    request: HttpRequest, source: str, id: str, other: str, offset: Offset = 0, limit: Limit = 200
) -> dict[str, Any]:
    """Aligns the events of two threads by what they did. The thread `id` is on the left."""
    return pairs.side_by_side(source, id, other, offset, limit, by=user_of(request))
