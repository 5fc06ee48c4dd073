"""Decides whether a call is sent, gets an earlier result, or is held. Each decision is made in one transaction."""

import dataclasses
import json
import os
from typing import Any

from . import holds, identities, tables
from .errors import Held
from .places import CallPlace, GraphRun
from .tables import Operation, Session, Site
from .values import digest

LEASE = "AGENTDEBUG_LEASE"


@dataclasses.dataclass
class Call:
    """One call of a guarded function, with all that is needed to decide on it."""

    tool: str
    arguments: dict[str, Any]
    text: str  # the arguments as JSON
    identity: str
    idempotent: bool
    abilities: str
    timeout: float
    run: "GraphRun | None"
    key: "str | None" = None
    place: "CallPlace | None" = None
    slot: str = ""
    objection: "str | None" = None  # why its approval does not cover it
    strictly: bool = False  # the ledger itself asked for the approval
    compensates: "str | None" = None
    thread_id: "str | None" = None  # for a call that is made outside its thread
    first_identity: str = ""  # under which version 1 would have stored it
    in_crewai: "Site | None" = None  # where it is made, if in a run of CrewAI

    @property
    def identities(self) -> tuple[str, str]:
        """Returns the call's identity, and the one that version 1 of the ledger would have stored.

        An operation that has the first has this call's arguments. One that has the second only may have them.
        """
        return self.identity, self.first_identity

    @property
    def site(self) -> Site:
        return self.run.site if self.run else self.in_crewai or Site(self.thread_id)

    @property
    def scope(self) -> str:
        """Returns a digest of the tool and its thread, task or key. Calls of one scope are decided one at a time."""
        within = self.run.scope(self.place) if self.run and self.place else f"key {self.key}"
        return digest(self.tool, within)


@dataclasses.dataclass
class Decision:
    """What to do with a call: send it as a new attempt, answer it from its operation, or hold it."""

    operation: "Operation | None" = None
    attempt_id: "str | None" = None  # set if the call is to be sent
    held: "Held | None" = None
    may_clear: bool = False  # a parallel call of the same task could lift the hold


def decide(session: Session, call: Call, *, patient: bool, resend: bool) -> Decision:
    """Finds or creates the call's operation, and starts an attempt if the call is to be sent.

    An unsettled operation comes back without an attempt, unless the call is idempotent and `resend` is set. While
    `patient` is set, a hold that a parallel call could still lift is not stored, so the caller can ask again.
    """
    _check_fence(session, call.site.thread_id if call.run or call.in_crewai else None)
    if call.key is not None:
        decision, found = _by_key(session, call), None
    elif call.place and call.run:
        found = identities.find(session, call.scope, call.slot, call.identities, call.place, call.run)
        decision = _by_place(session, call, found, patient)
    else:
        decision, found = _by_arguments(session, call), None
    if decision.held:
        return decision

    operation = decision.operation
    fresh = operation is None or operation.state == "failed"
    if fresh and call.objection and (found is None or found.first_of_its_try or call.strictly):
        subject = digest("approval", call.site.thread_id, call.tool, call.identity)
        if not holds.take_decision(session, subject, once=True):
            return _held(session, call, subject, "approval", call.objection, [])
    if operation is None:
        operation = tables.create(session, **_new(call))
    elif operation.state == "failed":
        tables.replace_arguments(session, operation.id, call.text, call.identity, call.scope)
    elif operation.state == "confirmed":
        tables.delivered(session, operation.id)
    if decision.operation and operation.thread_id == call.site.thread_id:
        tables.move_to(session, operation.id, call.site)
    if found and call.place:
        identities.bind(session, call.scope, call.slot, call.place, found, operation.id, fresh=fresh)
    if fresh or (resend and call.idempotent and not operation.settled):
        first = decision.operation is None
        return Decision(
            operation,
            tables.start_attempt(session, operation.id, call.site, call.timeout, first=first, resend=not fresh),
        )
    return Decision(operation)


def refuse_if_quarantined(reason: "str | None") -> None:
    if reason is not None:
        raise Held(f"The thread is quarantined: {reason}")


def _check_fence(session: Session, thread_id: "str | None") -> None:
    """Raises `Held` if the thread is quarantined, or if another worker has taken over its resume."""
    quarantine, lease = tables.fence(session, thread_id) if thread_id is not None else (None, None)
    refuse_if_quarantined(quarantine)
    if lease is not None and os.environ.get(LEASE, lease) != lease:
        raise Held("This worker no longer holds the thread's lease.")


def _new(call: Call) -> dict[str, Any]:
    """Returns the columns of a new operation for this call."""
    given = {"tool": call.tool, "business_key": call.key, "arguments": call.text, "identity": call.identity}
    options = {"idempotent": int(call.idempotent), "abilities": call.abilities, "compensates": call.compensates}
    return {**given, **options, **dataclasses.asdict(call.site), "owed_in": call.scope, "timeout": call.timeout}


def _by_key(session: Session, call: Call) -> Decision:
    """Decides on a call that has a business key. It is held if the key was already used with other arguments."""
    # What a person declared to be another operation lives under a key of its own.
    keys = [call.key, f"{call.key}#{call.identity[:12]}"]
    found = tables.operations(
        session, "WHERE tool = ? AND business_key IN (?, ?) ORDER BY created_at DESC", [call.tool, *keys]
    )
    if not found or found[0].state == "failed" or found[0].identity == call.identity:
        return Decision(next(iter(found), None))
    subject = digest("key", call.tool, keys)
    if (hold := holds.take_decision(session, subject, once=False)) is None:
        return _held(
            session,
            call,
            subject,
            "key",
            f"{call.tool} was already sent for {call.key!r}, with other arguments.",
            [found[0].id],
        )
    if hold.state == "same":
        return _declared_the_same(found[0], call)
    call.key = keys[1]
    return Decision()


def _by_arguments(session: Session, call: Call) -> Decision:
    """Decides on a call that has no key and is made outside a graph.

    Such a call repeats only an equal operation whose outcome its caller has not been given.
    """
    clause = "WHERE owed_in = ? AND identity IN (?, ?) ORDER BY created_at"
    found = tables.operations(session, clause, [call.scope, *call.identities])
    own = next((operation for operation in found if operation.identity == call.identity), None)
    if own or not found:
        return Decision(own)
    subject = digest("place", call.scope, call.identity)
    if (hold := holds.take_decision(session, subject, once=True)) is None:
        reason = f"{call.tool} was already sent with arguments that look like these."
        return _held(session, call, subject, "place", reason, [found[0].id])
    return _declared_the_same(found[0], call) if hold.state == "same" else Decision()


def _by_place(session: Session, call: Call, found: identities.Match, patient: bool) -> Decision:
    """Decides on a call that has no key and is made in a graph. It is held if it may repeat an earlier operation."""
    assert call.place
    if found.operation_id is None and found.orphans:
        subject = digest("place", call.scope, call.place.path, call.identity)
        if (hold := holds.take_decision(session, subject, once=True)) is None:
            if patient and found.in_own_task:
                return Decision(held=Held(""), may_clear=True)
            reason = f"{call.tool} was already sent in this thread, and it is not clear whether this call repeats that."
            return _held(session, call, subject, "place", reason, found.orphans)
        if hold.state == "same":
            found.operation_id, found.born = hold.operation_id, found.seq
            found.orphans = [orphan for orphan in found.orphans if orphan != hold.operation_id]
        else:
            found.absorbed, found.orphans, found.all_clear = found.absorbed + found.orphans, [], True
    if found.operation_id is None:
        return Decision()
    (operation,) = tables.operations(session, "WHERE id = ?", [found.operation_id])
    return Decision(operation) if operation.identity == call.identity else _declared_the_same(operation, call)


def _declared_the_same(operation: Operation, call: Call) -> Decision:
    call.idempotent = False  # its id must not be sent again with other arguments
    return Decision(operation)


def _held(session: Session, call: Call, subject: str, kind: str, reason: str, candidates: list[str]) -> Decision:
    """Stores a hold for the call, and returns the decision not to send it."""
    hold_id = holds.ensure(session, subject, kind, reason, call.tool, call.text, json.dumps(candidates), call.site)
    return Decision(held=Held(f"{reason} A person has to decide {hold_id}.", next(iter(candidates), "")))
