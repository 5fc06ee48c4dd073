"""Lets people say that a thread went well or wrong. The latest mark is the one that counts."""

from collections.abc import Sequence
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from agentdebug.access import audit, places
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import require
from agentdebug.core import encryption
from agentdebug.core.errors import BadInput
from agentdebug.core.fields import key_of
from agentdebug.masking import mask_text
from checkpoints.doctor.case import VALUE_BYTES
from checkpoints.doctor.findings import Finding
from checkpoints.history.queries.summaries import shortened
from checkpoints.history.storage.rows import Header
from checkpoints.sources.stores import Store
from checkpoints.threads.index import heads
from checkpoints.threads.models import IndexedThread, Mark, MarkVerdict
from checkpoints.threads.registry import store_named

MAX_COMMENT = 2000
SHOWN = 20


def add(source: str, thread_id: str, verdict: str, comment: str, *, by: User) -> Mark:
    """Stores a mark, and has the index look at the thread again, so that a wrong one reaches the inbox."""
    require(by, "operator", "mark a thread", Place(source, thread_id))
    if verdict not in MarkVerdict.values:
        raise BadInput(f"The verdict must be one of: {', '.join(MarkVerdict.values)}.")
    if len(comment) > MAX_COMMENT:
        raise BadInput(f"A comment can have {MAX_COMMENT:,} characters, and this one has {len(comment):,}.")
    store = store_named(source)
    with store.read() as reader:
        head = reader.head(thread_id)
        reader.states.at(head.header.ref, max_bytes=VALUE_BYTES)
        key = encryption.key_id() if reader.decoder.met_encryption else ""
    with places.hiding(Place(source, thread_id)):
        comment = mask_text(comment.strip())
    index, thread = heads.index_of(store), key_of(thread_id)
    with transaction.atomic():
        mark = Mark.objects.create(
            store=index.key, thread=thread, verdict=verdict, comment=comment, encrypted_with=key, created_by=by
        )
        audit.record(by, "thread.marked", source=source, thread_id=thread_id, verdict=verdict)
        IndexedThread.objects.filter(index=index, key=thread).update(examine_at=heads.AT_ONCE)
    return mark


def of_threads(store: Store, thread_ids: Sequence[str]) -> QuerySet[Mark]:
    """Returns the marks of these threads, newest first."""
    keys = [key_of(thread_id) for thread_id in thread_ids]
    return (
        Mark.objects.filter(store=key_of(store.identity), thread__in=keys).select_related("created_by").order_by("-pk")
    )


def latest(store: Store, thread_ids: Sequence[str]) -> dict[str, Mark]:
    """Returns the mark that counts, for each of these threads that has one."""
    marks = {mark.thread: mark for mark in of_threads(store, thread_ids).reverse()}
    found = ((thread_id, marks.get(key_of(thread_id))) for thread_id in thread_ids if marks)
    return {thread_id: mark for thread_id, mark in found if mark and mark.verdict != MarkVerdict.NONE}


def as_finding(mark: Mark, head: Header) -> Finding:
    """Returns the problem under which the inbox lists a thread that is marked wrong."""
    plain = "Someone marked the thread as wrong."
    comment = "" if mark.encrypted_with else shortened(mask_text(mark.comment), 200).replace("`", "'")
    message = f"Someone marked the thread as wrong: “{comment}”" if comment else plain
    return Finding("marked-wrong", "problem", head.ref, message, "", group=plain, step=head.step)


def describe(mark: Mark) -> dict[str, Any]:
    comment = mask_text(mark.comment)
    return {"verdict": mark.verdict, "comment": comment, "by": mark.created_by.name, "created_at": mark.created_at}
