"""Keeps the inbox's groups in step with what the doctor finds."""

import time
from collections.abc import Mapping, Sequence

from django.db.models import Count, F, Max, Min
from django.db.models.functions import Floor

from agentdebug.core.fields import key_of
from agentdebug.masking import mask_text
from checkpoints.doctor.diagnosis import generalised
from checkpoints.doctor.findings import Finding
from checkpoints.threads.models import Group, IndexedThread, Sighting, SourceIndex

TREND_DAYS = 24
_EMPTY_SECONDS = 3600  # a group that fills again this soon, as after a deploy, keeps its link and is not news


def key_for(finding: Finding) -> str:
    """Returns the key of a finding's group."""
    parts = finding.check, mask_text(finding.node), mask_text(generalised(finding))
    return key_of(*parts) if finding.severity == "problem" else key_of(*parts, finding.severity)


def record(index: SourceIndex, found: Mapping[IndexedThread, Sequence[Finding]]) -> None:
    """Replaces the findings that are recorded for these threads. Call it in a transaction."""
    earlier = Sighting.objects.filter(thread__in=[thread.pk for thread in found])
    touched = set(earlier.values_list("group_id", flat=True))
    earlier.delete()
    known: dict[str, int] = {}
    sightings: dict[tuple[str, int], Sighting] = {}
    for thread, findings in found.items():
        for finding in findings:
            if (key := key_for(finding)) not in known:
                fields = {"kind": finding.check, "severity": finding.severity, "node": mask_text(finding.node)}
                known[key] = _group_id(index, key, fields)
            times = {"at": thread.updated_at, "began": finding.time or thread.updated_at}
            sighting = Sighting(group_id=known[key], thread_id=thread.pk, text=mask_text(finding.message), **times)
            sightings.setdefault((key, thread.pk), sighting)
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
    figures = sightings.aggregate(count=Count("*"), latest=Max("at"), began=Min("began"))
    row = Group.with_emptied.filter(pk=group.pk)
    if not figures["count"]:  # its text may quote a thread that is being erased
        row.update(count=0, latest=time.time(), text="", hours=[], muted_at_count=None)
        return
    recent = sightings.filter(at__gt=time.time() - TREND_DAYS * 86_400).annotate(hour=Floor(F("at") / 3600))
    hours = [[int(hour), count] for hour, count in recent.values_list("hour").annotate(count=Count("*"))]
    row.update(hours=hours, text=sightings.latest("at").text, **figures)
    if group.muted_at_count is not None:
        row.update(muted_at_count=None if figures["count"] > group.muted_at_count else figures["count"])
