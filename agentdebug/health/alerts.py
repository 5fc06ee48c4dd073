"""Puts each event into the outbox once. An alert has names from the code and a link, and nothing from a thread."""

import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from django.apps import apps
from django.db.models import Q
from django.utils import timezone

from agentdebug.approvals.models import Proposal
from agentdebug.config.alerts import Event
from agentdebug.core.fields import key_of
from agentdebug.health.models import Alert
from agentdebug.health.surveys import DAY, open_calls
from agentdebug.masking import mask_text
from agentdebug.web.filters import visible
from agentdebug.web.shortcuts import link
from checkpoints.doctor.findings import TITLES
from checkpoints.history.reader import batched
from checkpoints.threads import inbox
from checkpoints.threads.models import Group

_KEEP_DAYS = 30
_NAME_LENGTH = 80
_SDK_ID = re.compile(r"op-[0-9a-f]{32}")


class Occurrence(NamedTuple):
    key: str
    source: str
    text: str
    path: Callable[[], str]  # most have been announced already, and need none


def collect(events: tuple[Event, ...]) -> None:
    """From what is true now, not from the moment it became so: a crash in between loses nothing."""
    for event in events:
        current = {key_of(event, found.key): found for found in _FINDERS[event]()}
        for keys in batched(list(current), 500):
            known = set(Alert.objects.filter(key__in=keys).values_list("key", flat=True))
            new = [_alert(key, event, current[key]) for key in keys if key not in known]
            Alert.objects.bulk_create(new, ignore_conflicts=True)
        old = Alert.objects.filter(event=event, created_at__lt=time.time() - _KEEP_DAYS * DAY)
        for keys in batched([key for key in old.values_list("key", flat=True) if key not in current], 500):
            Alert.objects.filter(key__in=keys).delete()


def _alert(key: str, event: str, found: Occurrence) -> Alert:
    return Alert(key=key, event=event, source=found.source, text=found.text, path=found.path(), created_at=time.time())


def _name(text: str) -> str:
    return " ".join(visible(mask_text(text)).replace("`", "'").split())[:_NAME_LENGTH]


def _groups() -> Iterator[Occurrence]:
    """A group's own text quotes errors, so it stays behind the link."""
    names = {standing.index.pk: standing.name for standing in reversed(inbox.standings())}
    unmuted = Group.objects.filter(index__in=list(names), severity="problem", muted_at_count__isnull=True)
    for pk, index_id, check, node in unmuted.order_by("pk").values_list("pk", "index_id", "kind", "node"):
        source, at = names[index_id], f" at `{_name(node)}`" if node else ""
        text = f"New in the inbox of {source}: {TITLES.get(check, check)}{at}."
        yield Occurrence(str(pk), source, text, partial(link, "threads", source, group=pk))


def _operations() -> Iterator[Occurrence]:
    for standing in inbox.standings():
        for call in (call for call in open_calls(standing.index) if call.state == "unknown"):
            text = f"The outcome of a call to `{_name(call.tool)}` in {standing.name} is unknown."
            path = partial(_operation_path, standing.name, call.id)
            attempt = f"{call.id} {call.deadline}" if call.deadline else call.id
            yield Occurrence(f"{standing.index.key} {attempt}", standing.name, text, path)


def _operation_path(source: str, operation_id: str) -> str:
    """Links to an operation only if the SDK made its id, which is random. Any other id may hold a thread id."""
    if _SDK_ID.fullmatch(operation_id):
        return link("operation", source, operation_id)
    return link("ledger", source, state="unsettled")


def _proposals() -> Iterator[Occurrence]:
    unexpired = Q(expires_at__isnull=True) | Q(expires_at__gt=timezone.now())
    for model in (model for model in apps.get_models() if issubclass(model, Proposal)):
        alone = {"batch_id": None} if hasattr(model, "batch_id") else {}  # a batch is reviewed as one
        for proposal in model.objects.filter(unexpired, state="proposed", **alone):
            name = str(model._meta.verbose_name).capitalize()
            text = f"{name} {proposal.pk} in {proposal.source} is waiting for approval."
            key = f"{proposal.kind} {proposal.pk} {proposal.digest}"
            yield Occurrence(key, proposal.source, text, partial(link, proposal.kind, proposal.pk))


_FINDERS: dict[Event, Callable[[], Iterator[Occurrence]]] = {
    "new_group": _groups,
    "unknown_operation": _operations,
    "awaiting_review": _proposals,
}
