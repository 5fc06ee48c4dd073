"""Decides who sees a fork or a replay. A fork belongs to its origin thread, and a replay to a whole source."""

from functools import partial

from django.db.models import Q, QuerySet

from agentdebug.access import visibility
from agentdebug.access.models import User
from agentdebug.access.places import Place, secrets_of
from agentdebug.access.roles import require
from agentdebug.config import SANDBOX_SOURCE
from agentdebug.masking import repeats
from checkpoints.forks.models import Bisection, Fork, Replay


def fork_for(user: User, fork_id: str) -> Fork:
    """Returns a fork if the user may open it. A fork with long-term memory takes the memory permission as well."""
    fork = Fork.find(fork_id)
    require(user, "viewer", "open this fork", fork.place)
    repeats.hide_too(partial(secrets_of, Place(SANDBOX_SOURCE, fork.pk)))
    return fork


def forks_for(user: User, source: str = "", thread_id: str = "") -> QuerySet[Fork]:
    return Fork.latest(source, thread_id).filter(
        visibility.records(user), Q(memory=[]) | _whole_sources(user, "memory")
    )


def bisections_for(user: User, source: str = "", thread_id: str = "") -> QuerySet[Bisection]:
    return Bisection.latest(source, thread_id).filter(visibility.records(user))


def replays_for(user: User) -> QuerySet[Replay]:
    return Replay.latest().filter(_whole_sources(user, "viewer"))


def _whole_sources(user: User, right: str) -> Q:
    named = visibility.whole_sources(user, right)
    return Q(pk__isnull=False) if "" in named else Q(source__in=named)
