"""What one user may see of the figures."""

from agentdebug.access import visibility
from agentdebug.access.models import User
from agentdebug.access.roles import deny
from agentdebug.health import source_stats
from agentdebug.health.worker_stats import workload


def sources_for(user: User) -> list[str]:
    """The figures are about whole sources, so a grant on some threads shows none."""
    if not (names := visibility.sources(user)) and not sees_workload(user):
        deny(user, "see health", "It takes the viewer role on a whole source to see its health.")
    return names


def sees_workload(user: User) -> bool:
    """Workers are shared by all sources, and why a run failed may be about any of them."""
    return user.has_role("viewer")


def report(user: User) -> source_stats.Figures:
    sources = [source_stats.of_source(name) for name in sources_for(user)]
    return {"sources": sources, **(workload() if sees_workload(user) else {})}
