"""The audit log: a chain in which each entry's MAC covers the one before."""

import hashlib
import hmac
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import Q, QuerySet
from django.db.models.functions import Substr
from django.utils import timezone

from agentdebug.access import visibility
from agentdebug.access.models import AuditEntry, AuditHead, User
from agentdebug.core.fields import escaped
from agentdebug.core.parsing import parse_end, parse_time
from agentdebug.masking import MASKED_TEXT, mask

WORKER = "worker"
_PAGE = 2_000
_NEVER_MASKED = ("time", "actor", "action", "source", "thread_id", "user", "id", "digest", "expires_at")
_NEVER_ERASED = (
    *_NEVER_MASKED,
    "operation",
    "outcome",
    "checkpoint_id",
    "verdict",
    "revision",
    "role",
    "threads",
    "of",
)
_MEMORY_NAMES = ("namespace", "namespaces", "key", "memory")
_NAMING_MEMORY = (
    Q(action__startswith="memory.")
    | Q(action="fork.created", body__contains='"memory": [')
    | Q(action="audit.exported", body__contains='"q": ')
)


def record(actor: User | str, action: str, **details: Any) -> None:
    """Appends an entry to the log. Call it inside the transaction of the change that it describes."""
    name = actor if isinstance(actor, str) else actor.name
    entry = {"time": timezone.now().isoformat(), "actor": name, "action": action}
    entry |= {key: value for key, value in details.items() if value not in (None, "")}
    body = json.dumps(_masked(entry))
    with transaction.atomic():
        head = AuditHead.objects.select_for_update().get(pk=1)  # on SQLite, the transaction is the lock
        head.seq += 1
        head.mac = _mac(head.seq, head.mac, body)
        head.save()
        AuditEntry.objects.create(
            seq=head.seq,
            body=body,
            mac=head.mac,
            key_id=_key_id(),
            actor=name,
            action=action,
            thread_id=entry.get("thread_id", ""),
        )


def _masked(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value if key in _NEVER_MASKED else mask(value) for key, value in entry.items()}


def details_of(entry: AuditEntry) -> dict[str, Any]:
    details: dict[str, Any] = json.loads(entry.body)
    return details


def erase(entries: Iterable[AuditEntry]) -> None:
    """Removes all text from these entries, except who did what. An entry that did not verify still does not."""
    for entry in entries:
        body = details_of(entry)
        if gone := [key for key, value in body.items() if key not in _NEVER_ERASED and type(value) not in (bool, int)]:
            previous = AuditEntry.objects.filter(seq=entry.seq - 1).values_list("mac", flat=True).first() or ""
            was_sound = not _fault(entry, previous)
            entry.body = json.dumps({**{key: body[key] for key in body if key not in gone}, "erased": gone})
            entry.seal = _seal(entry, previous) if was_sound else "unsound"
            entry.save(update_fields=["body", "seal"])


def _memory_sources(reader: User | None) -> set[str]:
    return visibility.whole_sources(reader, "memory") if reader else {""}


def _shown(entry: AuditEntry, memory_sources: set[str]) -> dict[str, Any]:
    """Returns an entry masked by today's rules.

    Names in long-term memory are hidden from a reader who may not see that memory, as they can tell much.
    """
    body = _masked(json.loads(entry.body))
    if entry.action.startswith(("memory.", "fork.created")) and not memory_sources & {"", body.get("source")}:
        for key in body.keys() & _MEMORY_NAMES:
            body[key] = [MASKED_TEXT] if type(body[key]) is list else MASKED_TEXT
    if entry.action == "audit.exported" and "" not in memory_sources and "q" in body.get("search", ()):
        body["search"]["q"] = MASKED_TEXT
    return body


def anchor() -> str:
    """Returns the head of the log. Keep it out of reach of whoever could cut the log short."""
    head = AuditHead.objects.get(pk=1)
    return f"{head.seq}:{head.mac}"


@dataclass(frozen=True)
class Search:
    q: str = ""  # a user, a thread id, the start of an action, or any text of the details
    actor: str = ""
    action: str = ""
    source: str = ""
    thread_id: str = ""
    since: str = ""
    until: str = ""

    def found(self, reader: User | None = None) -> QuerySet[AuditEntry]:
        found = AuditEntry.objects.all()
        if self.q:
            text = Q(actor=escaped(self.q)) | Q(action__startswith=escaped(self.q)) | Q(thread_id=self.q)
            # Searching for what is masked today must not tell which older entries hold it.
            details = Q(body__icontains=json.dumps(mask(self.q))[1:-1])
            found = found.filter(text | (details if "" in _memory_sources(reader) else details & ~_NAMING_MEMORY))
        since, until = parse_time(self.since, "since"), parse_end(self.until, "until")
        conditions = {
            "actor": escaped(self.actor),
            "action__startswith": escaped(self.action),
            "body__contains": self.source and json.dumps({"source": self.source})[1:-1],
            "thread_id": self.thread_id,
            "time__gte": since and since.isoformat()[:19],
            "time__lt": until and until.isoformat()[:19],
        }
        timed = found.alias(time=Substr("body", len('{"time": "') + 1, 19))
        return timed.filter(**{name: value for name, value in conditions.items() if value})


def entries(
    query: str | Search = "", before: int = 0, limit: int = 50, *, by: User | None = None
) -> list[dict[str, Any]]:
    """Returns the matching entries, newest first."""
    memory_sources = _memory_sources(by)
    found = (Search(query) if isinstance(query, str) else query).found(by).order_by("-seq")
    if before:
        found = found.filter(seq__lt=before)
    return [{"seq": entry.seq, **_shown(entry, memory_sources)} for entry in found[:limit]]


def _in_pages(entries: QuerySet[AuditEntry]) -> Iterator[AuditEntry]:
    """Yields entries oldest first, a page at a time. A server-side cursor would not last behind PgBouncer."""
    page = list(entries.order_by("seq")[:_PAGE])
    while page:
        yield from page
        page = list(entries.filter(seq__gt=page[-1].seq).order_by("seq")[:_PAGE])


def export(search: Search, *, by: User) -> Iterator[str]:
    """Returns the matching entries as JSON lines, oldest first.

    `signed` is the text that the MAC covers. It is null where some of the entry is hidden or erased.
    """
    memory_sources = _memory_sources(by)
    found = search.found(by).filter(seq__lte=AuditHead.objects.get(pk=1).seq)
    record(by, "audit.exported", search={name: value for name, value in asdict(search).items() if value})

    def lines() -> Iterator[str]:
        for entry in _in_pages(found):
            shown = _shown(entry, memory_sources)
            signed = entry.body if json.dumps(shown) == entry.body and not entry.seal else None
            yield json.dumps({"seq": entry.seq, **shown, "mac": entry.mac, "signed": signed}) + "\n"

    return lines()


@dataclass(frozen=True)
class Verification:
    entries: int
    head: str  # seq:mac, to be kept elsewhere
    problem: str | None


def verify(anchor: str | None = None) -> Verification:
    """Checks the chain. A log that was cut short still verifies, unless `anchor` gives a head saved earlier."""
    head = AuditHead.objects.get(pk=1)
    seq, mac, anchored = 0, "", anchor is None
    for entry in _in_pages(AuditEntry.objects.filter(seq__lte=head.seq)):
        if entry.seq != seq + 1:
            break
        if problem := _fault(entry, mac):
            return Verification(seq, f"{seq}:{mac}", f"Entry {entry.seq} {problem}.")
        seq, mac = entry.seq, entry.mac
        anchored = anchored or anchor == f"{seq}:{mac}"
    if (seq, mac) == (head.seq, head.mac) and AuditEntry.objects.filter(
        seq__gt=AuditHead.objects.values("seq")[:1]
    ).exists():
        return Verification(seq, f"{seq}:{mac}", f"Entry {seq + 1} lies beyond the head, which was set back.")
    if (seq, mac) != (head.seq, head.mac):
        return Verification(seq, f"{seq}:{mac}", f"Entry {seq + 1} is missing.")
    return Verification(seq, f"{seq}:{mac}", None if anchored else "The log no longer holds the anchor's entry.")


def _fault(entry: AuditEntry, previous: str) -> str | None:
    if entry.key_id != _key_id():
        return "was signed with another key: set AGENTDEBUG_AUDIT_KEY"
    stored, due = (
        (entry.seal, _seal(entry, previous)) if entry.seal else (entry.mac, _mac(entry.seq, previous, entry.body))
    )
    if not hmac.compare_digest(stored.encode(), due.encode()):
        return "has been altered"
    body = json.loads(entry.body)
    same_actor = entry.actor == body["actor"] or MASKED_TEXT in body["actor"]  # older entries masked names too
    if (entry.action, entry.thread_id) != (body["action"], body.get("thread_id", "")) or not same_actor:
        return "has been altered"
    return None


def _mac(seq: int, previous: str, body: str) -> str:
    return hmac.new(settings.AUDIT_KEY.encode(), f"{seq}\n{previous}\n{body}".encode(), "sha256").hexdigest()


def _seal(entry: AuditEntry, previous: str) -> str:
    return _mac(entry.seq, f"erased {previous} {entry.mac}", entry.body)


def _key_id() -> str:
    return hashlib.sha256(b"audit key id " + settings.AUDIT_KEY.encode()).hexdigest()[:16]
