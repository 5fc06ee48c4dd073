"""The API's route for health."""

from typing import Annotated, Any

from django.http import HttpRequest
from ninja import Router
from pydantic import Field

from agentdebug.access import places
from agentdebug.access.roles import requires, user_of
from agentdebug.health import report, source_stats
from agentdebug.health.schemas import HealthReply

router = Router(tags=["health"])


@router.get("/health", response=HealthReply, exclude_unset=True)
@requires("viewer", on=places.anywhere)
def health(request: HttpRequest, days: Annotated[int, Field(ge=1, le=90)] = 1) -> dict[str, Any]:
    """Returns the health page's figures for each source that you may see. `history` goes back by `days`."""
    found = report.report(user_of(request))
    for source in found["sources"]:
        source["history"] = source_stats.history(source["name"], days)
    return found
