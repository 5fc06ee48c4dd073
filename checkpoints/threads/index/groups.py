"""Keeps the inbox's groups in step with what the doctor finds."""

import time
from collections.abc import Sequence

from django.db.models import Count, F, Max
from django.db.models.functions import Floor

from agentdebug.core.fields import key_of
from agentdebug.masking import mask_text
from checkpoints.doctor.diagnosis import generalised
from checkpoints.doctor.findings import Finding
from checkpoints.threads.models import Group, IndexedThread, Sighting, SourceIndex

TREND_DAYS = 24
_EMPTY_SECONDS = 3600  # a group that fills again this soon, as after a deploy, keeps its link and is not news


def record(index: SourceIndex, problems: dict[IndexedThread, Sequence[Finding]]) -> None:
    """Replaces the problems that are recorded for these threads. Call it in a transaction."""
    earlier = Sighting.objects.filter(thread__in=list(problems))
    touched = set(earlier.values_list("group_id", flat=True))
    earlier.delete()
    known: dict[str, int] = {}
    sightings = {}
    for thread, findings in problems.items():
        for finding in findings:
            fields = {"kind": finding.check, "node": mask_text(finding.node), "text": mask_text(generalised(finding))}
            key = key_of(*fields.values())
            if key not in known:
                known[key] = _group_id(index, key, fields)
            sightings[key, thread.pk] = Sighting(group_id=known[key], thread=thread, at=thread.updated_at)
    Sighting.objects.bulk_create(sightings.values(), ignore_conflicts=True)
    for group in Group.with_emptied.filter(pk__in=touched | set(known.values())):
        _recount(group)


def _group_id(index: SourceIndex, key: str, fields: dict[str, str]) -> int:
    groups = Group.with_emptied.filter(index=index)
    if group := Group.objects.filter(index=index, key=key).first():
        return group.pk
    groups.filter(count=0, latest__gt=0, latest__lt=time.time() - _EMPTY_SECONDS).delete()
    return groups.update_or_create(index=index, key=key, defaults={**fields, "latest": 0})[0].pk


def _recount(group: Group) -> None:
    sightings = Sighting.objects.filter(group=group)
    figures = sightings.aggregate(count=Count("*"), latest=Max("at"))
    row = Group.with_emptied.filter(pk=group.pk)
    if not figures["count"]:  # its text may quote a thread that is being erased
        row.update(count=0, latest=time.time(), text="", hours=[], muted_at_count=None)
        return
    recent = sightings.filter(at__gt=time.time() - TREND_DAYS * 86_400).annotate(hour=Floor(F("at") / 3600))
    hours = [[int(hour), count] for hour, count in recent.values_list("hour").annotate(count=Count("*"))]
    row.update(hours=hours, **figures)
    if group.muted_at_count is not None:
        row.update(muted_at_count=None if figures["count"] > group.muted_at_count else figures["count"])
