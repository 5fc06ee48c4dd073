"""Works out which sources, threads and records a user's grants let them see."""

from django.db.models import Q
from django.utils import timezone

from agentdebug import config
from agentdebug.access import places
from agentdebug.access.models import Grant, User
from agentdebug.access.places import Place
from agentdebug.core.errors import Problem


def grants(user: User, right: str = "viewer", source: str | None = None) -> list[Grant]:
    """Returns the user's grants that are in force and give the right."""
    live = Grant.objects.filter(
        Q(expires_at=None) | Q(expires_at__gt=timezone.now()), user=user.pk, user__is_active=True
    )
    return [grant for grant in live if grant.gives(right) and (source is None or grant.source in ("", source))]


def covers(held: list[Grant], place: Place) -> bool:
    if place is places.ANYWHERE or not held:
        return bool(held)
    try:
        source, thread_id, _ = places.original(place)
        held = [grant for grant in held if grant.source in ("", source)]
        if any(grant.whole_source or (thread_id is not None and grant.thread_id == thread_id) for grant in held):
            return True
        wanted = [grant.metadata for grant in held if grant.metadata]
        labels = places.directory().labels(source, thread_id) if wanted and thread_id is not None else {}
    except Problem:  # a thread that cannot be read cannot be shown to be theirs
        return False
    return any(metadata.items() <= labels.items() for metadata in wanted)


def sources(user: User, *, in_part: bool = False) -> list[str]:
    """Those of which they may see everything, or with `in_part` anything."""
    if user.has_role("viewer"):
        return list(config.sources())
    named = {grant.source for grant in grants(user) if in_part or grant.whole_source}
    return [name for name in config.sources() if named & {"", name}]


def whole_sources(user: User, right: str) -> set[str]:
    """Those on all of which they have the right. An empty name stands for every source."""
    return {""} if user.has_role(right) else {grant.source for grant in grants(user, right) if grant.whole_source}


def records(user: User) -> Q:
    """A filter for rows with a `source` and a `thread_id`."""
    if user.has_role("viewer"):
        return Q()
    found = Q(pk__in=[])
    for grant in grants(user):
        if grant.whole_source and not grant.source:
            return Q()
        if grant.whole_source:
            found |= Q(source=grant.source)
        elif grant.thread_id is not None:
            found |= Q(source=grant.source, thread_id=grant.thread_id)
        elif grant.source in config.sources():
            found |= Q(source=grant.source, thread_id__in=places.directory().labelled(grant.source, grant.metadata))
    return found
