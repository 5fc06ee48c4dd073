"""Says what needs attention, from the figures that the index keeps."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django.db import transaction
from django.db.models import F, Sum

from agentdebug import config
from agentdebug.access import audit, visibility
from agentdebug.access.models import Grant, User
from agentdebug.access.places import ANYWHERE, Place
from agentdebug.access.roles import allowed, require
from agentdebug.core.errors import BadInput, NotFound, Problem
from agentdebug.masking import mask_text
from checkpoints.doctor.findings import TITLES, Severity
from checkpoints.history.steps import Status
from checkpoints.threads.index.heads import index_of
from checkpoints.threads.models import Group, SourceIndex
from checkpoints.threads.registry import store_named

TRENDS = {"hours": 1, "days": 24}  # hours to a bar
_BARS = 24
_MAX_GROUPS = 100
_UNATTENDED_SECONDS = 30


@dataclass(frozen=True)
class IndexStatus:
    """Tells how current a source's index is, and how many threads it holds."""

    name: str
    index: SourceIndex
    within: list[Grant] | None = None  # for a user who may see only some threads, and so none of the figures

    @property
    def statuses(self) -> dict[Status, int]:
        return dict(self.index.counts.get("statuses", {})) if self.within is None else {}

    @property
    def total(self) -> int:
        return sum(self.statuses.values())

    @property
    def progress(self) -> dict[str, Any] | None:
        counts = self.index.counts
        if self.within is not None:
            return None
        if "reading" in counts:
            return {"work": "Listing threads", "done": counts["reading"][0], "total": counts["reading"][1]}
        if "statuses" not in counts:
            return None if self.index.error else {"work": "Listing threads", "done": 0, "total": 0}
        if left := counts["unexamined"]:
            return {"work": "Examining threads", "done": max(0, self.total - left), "total": self.total}
        return None

    @property
    def skipped(self) -> list[str]:
        """Describes what the source holds and agentdebug does not read."""
        return list(map(mask_text, self.index.marks.get("skipped", {}).get("lines", ()))) if self.within is None else []

    @property
    def unattended(self) -> bool:
        """Tells whether the index has been waiting for a worker for too long."""
        if (due_at := self.index.due_at) is None:
            return False
        return time.time() - max(due_at.timestamp(), self.index.checked_at or 0) > _UNATTENDED_SECONDS


def standing(name: str, user: User | None = None) -> IndexStatus:
    """Returns the status of one source's index. With a `user`, it is limited to what that user may see."""
    within = None
    if user and not allowed(user, "viewer", Place(name)) and not (within := visibility.grants(user, source=name)):
        require(user, "viewer", "list these threads", Place(name))
    store = store_named(name)
    try:
        return IndexStatus(name, index_of(store), within)
    except Problem as problem:
        return IndexStatus(name, SourceIndex(pk=0, error=str(problem)), within)


def standings(user: User | None = None) -> list[IndexStatus]:
    """Returns the status of each source that the user may see whole."""
    return [standing(name) for name in (visibility.sources(user) if user else config.sources())]


def totals(sources: Sequence[IndexStatus]) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for source in sources:
        sums.update(source.statuses)
        sums.update({key: source.index.counts.get(key, 0) for key in ("troubled", "unknown")}, threads=source.total)
    groups = Group.objects.filter(index__in=[source.index.pk for source in sources], kind="stalled", severity="problem")
    return {**sums, "stalled": groups.aggregate(threads=Sum("count"))["threads"] or 0}


def groups(
    sources: Sequence[IndexStatus], severity: Severity, *, muted: bool = False, trend: str = "hours"
) -> list[dict[str, Any]]:
    """Returns the groups of problems or of notes, most recent first. Unknown outcomes lead, as money may have moved."""
    if trend not in TRENDS:
        raise BadInput(f"The trend must be one of: {', '.join(TRENDS)}.")
    names = {source.index.pk: source.name for source in reversed(sources)}
    found = Group.objects.filter(index__in=list(names), severity=severity, muted_at_count__isnull=not muted).order_by(
        "-latest"
    )
    urgent = found.filter(kind="unknown-operation")[:_MAX_GROUPS]
    listed = dict.fromkeys([*urgent, *found[:_MAX_GROUPS]])
    return [describe(group, names[group.index_id], TRENDS[trend]) for group in listed]


def describe(group: Group, source: str, hours_to_a_bar: int = 1) -> dict[str, Any]:
    bars = [0] * _BARS
    for hour, count in group.hours:
        age = max(0, int(time.time() // 3600) - hour) // hours_to_a_bar
        if age < _BARS:
            bars[-1 - age] += count
    what = {"check": group.kind, "title": TITLES.get(group.kind, group.kind), "node": group.node, "message": group.text}
    figures = {
        "severity": group.severity,
        "threads": group.count,
        "began": group.began or group.latest,
        "latest": group.latest,
        "trend": bars,
    }
    return {"id": group.pk, "source": source, **what, **figures, "muted": group.muted_at_count is not None}


def checks_found(index: SourceIndex) -> list[tuple[str, str]]:
    """Returns the name and the title of each check that has a finding in some thread."""
    kinds = Group.objects.filter(index=index.pk).order_by("kind").values_list("kind", flat=True).distinct()
    return [(kind, TITLES.get(kind, kind)) for kind in kinds]


def find_group(group_id: int) -> Group:
    if group := Group.objects.filter(pk=group_id).first():
        return group
    raise NotFound("That group is gone, because none of its threads has the finding any more. Reload the inbox.")


def source_of_group(group: Group, user: User) -> str | None:
    """Returns the name of the group's source, or None if the user may not see that source whole."""
    return next((source.name for source in standings(user) if source.index.pk == group.index_id), None)


def mute(group_id: int, muted: bool, *, by: User) -> None:
    """Mutes or unmutes a group. A muted group comes back when it grows."""
    require(by, "operator", "mute a group", ANYWHERE)
    group = find_group(group_id)
    require(by, "operator", "mute a group", Place(source_of_group(group, by) or ""))
    with transaction.atomic():
        Group.objects.filter(pk=group_id).update(muted_at_count=F("count") if muted else None)
        audit.record(by, "group.muted" if muted else "group.unmuted", check=group.kind, node=group.node)
