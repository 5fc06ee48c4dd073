"""Keeps the inbox's groups in step with what the doctor finds."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from django.db import transaction
from django.db.models import Count, F, Max, Min, Q
from django.db.models.functions import Floor

from agentdebug.core.fields import key_of
from agentdebug.masking import mask_text
from checkpoints.doctor.diagnosis import generalised
from checkpoints.doctor.findings import Finding
from checkpoints.threads.models import Group, IndexedThread, Sighting, SourceIndex

TREND_DAYS = 24
_COUNTED_AT_ONCE = 1000
_COUNTING_SHARE = 0.03
_EMPTY_SECONDS = 3600  # a group that fills again this soon, as after a deploy, keeps its link and is not news


def key_for(finding: Finding) -> str:
    """Returns the key of a finding's group."""
    parts = finding.check, mask_text(finding.node), mask_text(generalised(finding))
    return key_of(*parts) if finding.severity == "problem" else key_of(*parts, finding.severity)


class Seen(NamedTuple):
    """One finding of a thread, masked, with what its group is made from."""

    key: str
    group: dict[str, str]
    text: str
    began: float


def sightings_of(thread: IndexedThread, findings: Sequence[Finding]) -> list[Seen]:
    """Returns the thread's first finding in each group."""
    found: dict[str, Seen] = {}
    for finding in findings:
        if (key := key_for(finding)) not in found:
            group = {"kind": finding.check, "severity": finding.severity, "node": mask_text(finding.node)}
            found[key] = Seen(key, group, mask_text(finding.message), finding.time or thread.updated_at)
    return list(found.values())


def record(index: SourceIndex, found: Mapping[IndexedThread, Sequence[Seen]]) -> None:
    """Replaces the findings that are recorded for these threads. Call it with the index's lock.

    Counting a group reads all of it, so a large one is left to `count_stale`.
    """
    touched = _remove(list(found))
    kinds = {seen.key: seen.group for sightings in found.values() for seen in sightings}
    known = dict(Group.objects.filter(index=index, key__in=kinds).values_list("key", "pk"))
    known |= {key: _group_id(index, key, fields) for key, fields in kinds.items() if key not in known}
    Sighting.objects.bulk_create(
        Sighting(group_id=known[seen.key], thread_id=thread.pk, at=thread.updated_at, began=seen.began, text=seen.text)
        for thread, sightings in found.items()
        for seen in sightings
    )
    groups = Group.with_emptied.filter(pk__in=touched | set(known.values()))
    groups.filter(count__gt=_COUNTED_AT_ONCE).update(stale=True)
    for group in groups.filter(count__lte=_COUNTED_AT_ONCE):
        _recount(group)


def forget(index: SourceIndex, threads: Sequence[IndexedThread]) -> None:
    """Takes threads out of their groups at once, as a group's text may quote one. Call it in a transaction."""
    index.lock()
    for group in Group.with_emptied.filter(Q(pk__in=_remove(threads)) | Q(index=index, stale=True)):
        _recount(group)


def count_stale(index: SourceIndex) -> None:
    """Counts the large groups that have changed, as often as the time that this takes allows."""
    stale = Group.with_emptied.filter(index=index, stale=True)
    if (began := time.time()) >= index.marks.get("groups", 0) and (ids := list(stale.values_list("pk", flat=True))):
        for pk in ids:
            with transaction.atomic():
                index.lock()
                for group in stale.filter(pk=pk):
                    _recount(group)
        index.marks["groups"] = time.time() + (time.time() - began) / _COUNTING_SHARE


def _remove(threads: Sequence[IndexedThread]) -> set[int]:
    """Deletes the sightings of these threads, and returns the ids of their groups."""
    earlier = Sighting.objects.filter(thread__in=[thread.pk for thread in threads])
    touched = set(earlier.values_list("group_id", flat=True))
    earlier.delete()
    return touched


def _group_id(index: SourceIndex, key: str, fields: dict[str, str]) -> int:
    groups = Group.with_emptied.filter(index=index)
    groups.filter(count=0, latest__gt=0, latest__lt=time.time() - _EMPTY_SECONDS).delete()
    return groups.update_or_create(index=index, key=key, defaults={**fields, "latest": 0})[0].pk


def _recount(group: Group) -> None:
    sightings = Sighting.objects.filter(group=group)
    figures = sightings.aggregate(count=Count("*"), latest=Max("at"), began=Min("began"))
    row = Group.with_emptied.filter(pk=group.pk)
    if not figures["count"]:  # its text may quote a thread that is being erased
        row.update(count=0, latest=time.time(), text="", hours=[], muted_at_count=None, stale=False)
        return
    recent = sightings.filter(at__gt=time.time() - TREND_DAYS * 86_400).annotate(hour=Floor(F("at") / 3600))
    hours = [[int(hour), count] for hour, count in recent.values_list("hour").annotate(count=Count("*"))]
    row.update(hours=hours, text=sightings.latest("at").text, stale=False, **figures)
    if group.muted_at_count is not None:
        row.update(muted_at_count=None if figures["count"] > group.muted_at_count else figures["count"])
