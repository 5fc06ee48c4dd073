"""The audit log: a chain in which each entry's MAC covers the one before."""

import hashlib
import hmac
import json
from dataclasses import dataclass
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import F, Q
from django.utils import timezone

from agentdebug.access.masking import mask
from agentdebug.access.models import AuditEntry, AuditHead, User

WORKER = "worker"


def record(actor: User | str, action: str, **details: Any) -> None:
    """Call it inside the transaction of the change that it describes."""
    name = actor if isinstance(actor, str) else actor.name
    entry = {"time": timezone.now().isoformat(), "actor": name, "action": action}
    entry |= {key: value for key, value in details.items() if value not in (None, "")}
    body = json.dumps({key: value if key == "thread_id" else mask(value) for key, value in entry.items()})
    with transaction.atomic():
        AuditHead.objects.filter(pk=1).update(seq=F("seq") + 1)
        head = AuditHead.objects.get(pk=1)
        head.mac = _mac(head.seq, head.mac, body)
        head.save()
        AuditEntry.objects.create(
            seq=head.seq,
            body=body,
            mac=head.mac,
            key_id=_key_id(),
            actor=name,
            action=action,
            thread_id=details.get("thread_id", ""),
        )


def entries(query: str = "", before: int = 0, limit: int = 50) -> list[dict[str, Any]]:
    found = AuditEntry.objects.order_by("-seq")
    if query:
        plain = query.replace("\0", "")
        found = found.filter(Q(actor=plain) | Q(action__startswith=plain) | Q(thread_id=query))
    if before:
        found = found.filter(seq__lt=before)
    return [{"seq": entry.seq, **json.loads(entry.body)} for entry in found[:limit]]


@dataclass(frozen=True)
class Verification:
    entries: int
    head: str  # seq:mac, to be kept elsewhere
    problem: str | None


def verify(anchor: str | None = None) -> Verification:
    """A cut tail verifies by itself. `anchor`, a head that was saved earlier, exposes it."""
    head = AuditHead.objects.get(pk=1)
    seq, mac, anchored = 0, "", anchor is None
    for entry in AuditEntry.objects.filter(seq__lte=head.seq).order_by("seq").iterator():
        if entry.seq != seq + 1:
            break
        if problem := _fault(entry, mac):
            return Verification(seq, f"{seq}:{mac}", f"Entry {entry.seq} {problem}.")
        seq, mac = entry.seq, entry.mac
        anchored = anchored or anchor == f"{seq}:{mac}"
    if (seq, mac) != (head.seq, head.mac):
        return Verification(seq, f"{seq}:{mac}", f"Entry {seq + 1} is missing.")
    return Verification(seq, f"{seq}:{mac}", None if anchored else "The log no longer holds the anchor's entry.")


def _fault(entry: AuditEntry, previous: str) -> str | None:
    if entry.key_id != _key_id():
        return "was signed with another key: set AGENTDEBUG_AUDIT_KEY"
    if not hmac.compare_digest(entry.mac.encode(), _mac(entry.seq, previous, entry.body).encode()):
        return "has been altered"
    body = json.loads(entry.body)
    if (entry.action, entry.thread_id) != (body["action"], body.get("thread_id", "")) or mask(entry.actor) != body[
        "actor"
    ]:
        return "has been altered"
    return None


def _mac(seq: int, previous: str, body: str) -> str:
    return hmac.new(settings.AUDIT_KEY.encode(), f"{seq}\n{previous}\n{body}".encode(), "sha256").hexdigest()


def _key_id() -> str:
    return hashlib.sha256(b"audit key id " + settings.AUDIT_KEY.encode()).hexdigest()[:16]
