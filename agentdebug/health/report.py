"""Decides which health figures a user may see."""

from agentdebug.access import visibility
from agentdebug.access.models import User
from agentdebug.access.roles import deny
from agentdebug.health import source_stats
from agentdebug.health.worker_stats import workload


def sources_for(user: User) -> list[str]:
    """Returns the sources whose figures the user may see. A grant on only some threads of a source is not enough."""
    if not (names := visibility.sources(user)) and not sees_workload(user):
        deny(user, "see health", "It takes the viewer role on a whole source to see its health.")
    return names


def sees_workload(user: User) -> bool:
    """Returns whether the user may see the workers and their runs.

    That takes the viewer role on every source, because a failed run's error may be about any of them.
    """
    return user.has_role("viewer")


def report(user: User) -> source_stats.Figures:
    sources = [source_stats.of_source(name) for name in sources_for(user)]
    return {"sources": sources, **(workload() if sees_workload(user) else {})}
