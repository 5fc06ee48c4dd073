from typing import Annotated, Any

from django.http import HttpRequest
from ninja import Router
from pydantic import Field

from agentdebug.access import places
from agentdebug.access.roles import requires, user_of
from agentdebug.health import report, source_stats

router = Router(tags=["health"])


@router.get("/health")
@requires("viewer", on=places.anywhere)
def health(request: HttpRequest, days: Annotated[int, Field(ge=1, le=90)] = 1) -> dict[str, Any]:
    """What the health page shows, for each source that you may see. `days` is how far `history` goes back."""
    found = report.report(user_of(request))
    for source in found["sources"]:
        source["history"] = source_stats.history(source["name"], days)
    return found
