"""Stops a thread from being run, by every means that its source has."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from django.db import IntegrityError, transaction

from agentdebug import config
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import require
from agentdebug.approvals import review
from agentdebug.core.errors import Conflict, Problem
from agentdebug.core.fields import key_of
from agentdebug.masking import mask_text
from agentdebug.runs.leases import Claim
from agentdebug.runs.models import Run
from agentdebug.runs.queue import enqueue
from checkpoints.production.common import source_writes
from checkpoints.production.models import (
    FenceChange,
    FenceChangeState,
    Intervention,
    Quarantine,
    QuarantineState,
    Resume,
    ResumeState,
    lock_of,
)
from checkpoints.production.quarantine import fence
from checkpoints.sources.stores import Store
from checkpoints.threads.registry import store_named
from ledger import fences


def current(store: Store, thread_id: str) -> Quarantine | None:
    """Returns the quarantine that was set in agentdebug and has not been released, if there is one."""
    found = Quarantine.objects.filter(key=lock_of(source_writes.store_key(store), thread_id)).exclude(
        state=QuarantineState.RELEASED
    )
    return found.select_related("created_by").first()


def reason_for(store: Store, thread_id: str) -> str | None:
    """Returns why the thread is quarantined, or None. The application can set a quarantine too, through the SDK."""
    ours = current(store, thread_id)
    return ours.reason if ours else fences.quarantine_of(store.config, thread_id)


def quarantine(source: str, thread_id: str, reason: str, *, by: User) -> Quarantine:
    require(by, "operator", "quarantine a thread", Place(source, thread_id))
    review.require_reason(reason)
    store = store_named(source)
    with store.read() as reader:
        reader.extent(thread_id)
    with transaction.atomic():
        running = Resume.objects.filter(
            store=source_writes.store_key(store), thread_id=thread_id, state=ResumeState.RUNNING
        )
        for resume in running:
            resume.move(
                [ResumeState.RUNNING], ResumeState.CANCELLING, by, stopped_by=by, message="The thread was quarantined."
            )
        return _create(store, thread_id, QuarantineState.ACTIVE, mask_text(reason.strip()), by)


def _create(store: Store, thread_id: str, state: QuarantineState, reason: str, by: User) -> Quarantine:
    place = {"source": store.name, "thread_id": thread_id, "key": lock_of(source_writes.store_key(store), thread_id)}
    try:
        with transaction.atomic():
            mark = Quarantine.objects.create(**place, state=state, reason=reason, created_by=by)
    except IntegrityError:
        raise Conflict("This thread is quarantined already, or is just being released.") from None
    mark.audit(by, "set" if state == QuarantineState.ACTIVE else state, reason=reason)
    if store.config.allow_writes:
        _ask_worker(mark)
    return mark


def release(source: str, thread_id: str, reason: str = "", *, by: User) -> Quarantine:
    require(by, "operator", "release a thread", Place(source, thread_id))
    store = store_named(source)
    mark, theirs = current(store, thread_id), fences.quarantine_of(store.config, thread_id)
    if mark is None and theirs is None:
        raise Conflict("This thread is not quarantined.")
    if not store.config.allow_writes and (theirs is not None or (mark and mark.reaches)):
        raise Conflict("The quarantine is written in the source, which is read-only here. Enable --allow-writes.")
    with transaction.atomic():
        if mark is None:
            return _create(store, thread_id, QuarantineState.RELEASING, mask_text(reason.strip() or theirs or ""), by)
        mark.move(
            [QuarantineState.ACTIVE],
            QuarantineState.RELEASING if store.config.allow_writes else QuarantineState.RELEASED,
            by,
            message=reason.strip(),
        )
        if mark.state == QuarantineState.RELEASING:
            _ask_worker(mark)
    return mark


def _ask_worker(mark: Quarantine) -> None:
    with suppress(Conflict):  # the run that is under way looks again before it ends
        enqueue("quarantine", mark.pk, key_of("quarantine", mark.key), "", mark.source)


def tell_source(subject: str, claim: Claim) -> None:
    """Tells the fence and the ledger of a quarantine or its release. It starts over if the state changes meanwhile."""
    while (mark := Quarantine.find(subject)).state != QuarantineState.RELEASED:
        store, active = store_named(mark.source), mark.state == QuarantineState.ACTIVE
        told = {
            "fence": fence.set_quarantine(store, mark.thread_id, active),
            "sdk": fences.set_quarantine(store.config, mark.thread_id, mark.reason if active else None),
        }
        reaches = [name for name, there in told.items() if there and active]
        with claim.transaction():
            if Quarantine.objects.filter(pk=mark.pk, state=mark.state).update(reaches=reaches, message=""):
                mark.move([QuarantineState.RELEASING], QuarantineState.RELEASED)
                claim.mine().update(state="succeeded")
                return


def give_up(subject: str, problem: Problem) -> None:
    mark = Quarantine.find(subject)
    if mark.message != (message := mask_text(f"The source could not be told. {problem}")):
        mark.move([QuarantineState.ACTIVE, QuarantineState.RELEASING], QuarantineState.ACTIVE, message=message)


def catch_up() -> None:
    """Tells a ledger or a fence of the quarantines that were set before it existed."""
    marks = [
        mark for mark in Quarantine.objects.filter(state=QuarantineState.ACTIVE) if mark.source in config.sources()
    ]
    for name in {mark.source for mark in marks if config.source(mark.source).allow_writes}:
        with suppress(Problem):
            there = {layer for layer in ("sdk", "fence") if protection(store_named(name))[layer]}
            for mark in (mark for mark in marks if mark.source == name and there - set(mark.reaches)):
                _ask_worker(mark)


def protection(store: Store) -> dict[str, Any]:
    """Returns what keeps others from running a quarantined thread, or from writing over a repair."""
    marked = fences.quarantined(store.config)
    layers = {"sdk": marked is not None, "fence": fence.is_installed(store), "lock": not store.capabilities.lock}
    told = [name for name in ("fence", "sdk") if layers[name] and store.config.allow_writes]
    level = next(iter(told), "detection")
    reasons = {"why_no_lock": store.capabilities.lock, "why_no_fence": store.capabilities.fence}
    return {"source": store.name, "level": level, **layers, **reasons, "writes": store.config.allow_writes}


def change_fence(source: str, install: bool, *, by: User, wake_worker: bool = True) -> tuple[FenceChange, Run]:
    """Asks for the fence to be installed or removed. Returns the change, and the run that makes it."""
    require(by, "admin", "change the database fence", Place(source))
    store = store_named(source)
    if store.capabilities.fence:
        raise Conflict(store.capabilities.fence)
    with transaction.atomic():
        change = FenceChange.objects.create(
            source=source, thread_id="", state=FenceChangeState.QUEUED, install=install, created_by=by
        )
        change.audit(by, "requested", install=install)
        lock = key_of("fence", source_writes.store_key(store))
        return change, enqueue(
            "fence",
            change.pk,
            lock,
            "The fence is being changed. Wait for that to end.",
            change.source,
            wake_worker=wake_worker,
        )


def apply_fence_change(subject: str, claim: Claim) -> None:
    change = FenceChange.find(subject)
    store = store_named(change.source)
    if store.capabilities.fence:
        raise Conflict(store.capabilities.fence)
    (fence.install if change.install else fence.remove)(store)
    for mark in Quarantine.objects.filter(source=change.source, state=QuarantineState.ACTIVE):
        there = fence.set_quarantine(store, mark.thread_id, True)
        reaches = sorted({*mark.reaches, "fence"} if there else {*mark.reaches} - {"fence"})
        if not Quarantine.objects.filter(pk=mark.pk, state=QuarantineState.ACTIVE).update(reaches=reaches):
            fence.set_quarantine(store, mark.thread_id, False)
    with claim.finishing():
        change.move([FenceChangeState.QUEUED], FenceChangeState.APPLIED)


def give_up_fence_change(subject: str, problem: Problem) -> None:
    FenceChange.find(subject).move([FenceChangeState.QUEUED], FenceChangeState.REFUSED, message=str(problem))


def describe(mark: Quarantine) -> dict[str, Any]:
    plain = ("id", "state", "source", "thread_id", "reaches", "message", "created_at")
    return {
        **{name: getattr(mark, name) for name in plain},
        "reason": mask_text(mark.reason),
        "by": mark.created_by.name,
    }


def _theirs(store: Store, thread_id: str, reason: str) -> dict[str, Any]:
    """Describes a quarantine that the application set through the SDK."""
    place = {"source": store.name, "thread_id": thread_id}
    return {
        **place,
        "state": QuarantineState.ACTIVE,
        "reason": mask_text(reason),
        "reaches": ["sdk"],
        "by": "the application",
    }


def of_thread(store: Store, thread_id: str) -> dict[str, Any] | None:
    if ours := current(store, thread_id):
        return describe(ours)
    reason = fences.quarantine_of(store.config, thread_id)
    return None if reason is None else _theirs(store, thread_id, reason)


def of_source(store: Store) -> list[dict[str, Any]]:
    marks = Quarantine.latest(store.name).exclude(state=QuarantineState.RELEASED)
    ours = {m.thread_id: describe(m) for m in marks if m.key == lock_of(source_writes.store_key(store), m.thread_id)}
    theirs = {id_: _theirs(store, id_, reason) for id_, reason in (fences.quarantined(store.config) or {}).items()}
    return list((theirs | ours).values())


def among(source: str, thread_ids: Collection[str]) -> dict[str, dict[str, Any]]:
    """Returns the quarantines of these threads by thread id. If the ledger is down, only ours are known."""
    found: dict[str, dict[str, Any]] = {}
    with suppress(Problem):
        store = store_named(source)
        key = source_writes.store_key(store)  # another source may stand for the same database
        marks = Quarantine.latest().exclude(state=QuarantineState.RELEASED).filter(thread_id__in=thread_ids)
        found = {mark.thread_id: describe(mark) for mark in marks if mark.key == lock_of(key, mark.thread_id)}
        theirs = fences.quarantined(store.config) or {}
        found = {id_: _theirs(store, id_, theirs[id_]) for id_ in theirs.keys() & thread_ids} | found
    return found


def to_weigh(proposal: Intervention) -> dict[str, Any] | None:
    """Returns the quarantine that a waiting proposal's approver should know of. It may be newer than the proposal."""
    waiting = proposal.state == proposal.states.PROPOSED
    return among(proposal.source, [proposal.thread_id]).get(proposal.thread_id) if waiting else None
