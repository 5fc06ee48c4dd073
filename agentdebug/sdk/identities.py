"""Finds the operation that a call without a business key is a repeat of.

Each call leaves a binding: the operation, and the place it was called from. A call that finds no binding for its own
slot looks for orphans, which are operations that its state does not know of. It adopts one that has its arguments and
its node, and is held if there is any other.
"""

import dataclasses
import json
from collections.abc import Iterator
from typing import NamedTuple

from . import tables
from .places import CallPlace, GraphRun, Level
from .relations import Relation, relation
from .tables import BINDINGS, OPERATIONS, Session

_AT_FIRST = 4


class Binding(NamedTuple):
    """A record that an operation was called for from one place, joined with the operation's present state."""

    seq: int
    operation_id: str
    born: int  # the `seq` at which its operation was last sent as a new one
    settled_up: int  # it left no orphan, so a later call that it precedes need look no further back
    place: CallPlace
    slot: str
    identity: str
    state: str
    owed: "str | None"


@dataclasses.dataclass
class Match:
    """What the search found for a call: the operation that it repeats, if any, and the orphans that it may repeat."""

    seq: int  # for the next binding
    operation_id: "str | None" = None
    born: int = 0
    orphans: list[str] = dataclasses.field(default_factory=list)  # apart from that operation
    absorbed: list[str] = dataclasses.field(default_factory=list)
    searched: bool = True
    in_own_task: bool = False  # a call that runs beside this one may yet claim the orphans
    first_of_its_try: bool = True
    all_clear: bool = True  # no operation was let pass only for having other arguments


def _bindings(session: Session, picks: list[str], params: list[object]) -> list[Binding]:
    columns = "b.seq, b.operation_id, b.born, b.settled_up, b.place, b.slot, o.identity, o.state, o.owed_in"
    select = f"SELECT {columns} FROM {BINDINGS} b JOIN {OPERATIONS} o ON o.id = b.operation_id"
    sql = " UNION ALL ".join(f"SELECT * FROM ({select} WHERE {pick}) pick" for pick in picks)
    return [Binding(*row[:4], _place(row[4]), *row[5:]) for row in session.rows(sql, params)]  # type: ignore[call-arg]


def _place(text: str) -> CallPlace:
    levels, *rest = json.loads(text)
    return CallPlace([Level(*level) for level in levels], *rest)


def find(
    session: Session, scope: str, slot: str, identities: tuple[str, str], place: CallPlace, run: GraphRun
) -> Match:
    """Searches the earlier calls of a scope for the operation that this call repeats.

    `scope` names the thread and the tool. The call's own identity is the first of the `identities`.
    """
    picks = [
        f"b.scope = ? ORDER BY b.seq DESC LIMIT {_AT_FIRST}",
        "b.slot = ? ORDER BY b.seq DESC LIMIT 1",
        "o.owed_in = ?",
    ]
    first = sorted({b.seq: b for b in _bindings(session, picks, [scope, slot, scope])}.values(), key=lambda b: -b.seq)
    found = Match(first[0].seq + 1 if first else 1)
    for binding in first:
        if binding.slot == slot:
            return dataclasses.replace(found, operation_id=binding.operation_id, born=binding.born, searched=False)

    seen: dict[str, list[tuple[Relation, Binding]]] = {}
    horizon = 0
    for binding in _newest_first(session, scope, first):
        later = seen.get(binding.operation_id, ())
        if binding.place.base is not None and any(other.place.base == binding.place.base for _, other in later):
            continue  # its unsaved run was lost, and has been made again
        seen.setdefault(binding.operation_id, []).append((how := relation(binding.place, place, run), binding))
        found.first_of_its_try &= binding.place.execution != place.execution
        if binding.settled_up and how >= Relation.BEFORE:
            horizon = binding.seq
            break
    for binding in (binding for binding in first if binding.owed and binding.seq < horizon):
        seen.setdefault(binding.operation_id, []).append((relation(binding.place, place, run), binding))

    orphans = []
    for operation_id, relations in seen.items():
        how, latest = max(how for how, _ in relations), relations[0][1]
        if how == Relation.ABSORBED and latest.owed and latest.state == "confirmed":
            found.absorbed.append(operation_id)
        elif _is_orphan(how, latest, horizon, identities, place):
            orphans.append((latest.born, how, latest))
        elif how == Relation.UNCLEAR_IF_EQUAL:
            found.all_clear = False
    orphans.sort(key=lambda orphan: orphan[0])
    for born, how, binding in orphans:
        if (binding.identity, binding.place.path) == (identities[0], place.path) and (
            how == Relation.FORGOTTEN or (binding.owed and how >= Relation.BEFORE)
        ):
            found.operation_id, found.born = binding.operation_id, born
            break
    found.orphans = [binding.operation_id for _, _, binding in orphans if binding.operation_id != found.operation_id]
    found.in_own_task = all(binding.place.levels[-1].task_id == place.levels[-1].task_id for _, _, binding in orphans)
    return found


def _is_orphan(how: Relation, binding: Binding, horizon: int, identities: tuple[str, str], place: CallPlace) -> bool:
    """Returns whether an earlier operation may have had an effect that the calling task does not know of."""
    if binding.state == "failed" or how == Relation.BESIDE:
        return False
    if binding.owed and how >= Relation.BEFORE:  # the agent got an error, and may be trying again in other words
        return not (binding.place.execution == place.execution and binding.state == "prepared")
    if binding.born <= horizon and not binding.owed:
        return False
    return how <= Relation.UNCLEAR or (how == Relation.UNCLEAR_IF_EQUAL and binding.identity in identities)


def _newest_first(session: Session, scope: str, known: list[Binding]) -> Iterator[Binding]:
    batch = known[:_AT_FIRST]
    while batch:
        yield from batch
        pick = "b.scope = ? AND b.seq < ? ORDER BY b.seq DESC LIMIT 200"
        batch = (
            sorted(_bindings(session, [pick], [scope, batch[-1].seq]), key=lambda b: -b.seq)
            if batch[-1].seq > 1
            else []
        )


def bind(
    session: Session, scope: str, slot: str, place: CallPlace, found: Match, operation_id: str, *, fresh: bool
) -> None:
    """Records that the operation was called for from this place, so that a repeat of the call finds it."""
    settled_up = found.searched and not found.orphans and found.all_clear
    text = json.dumps([place.levels, place.path, place.execution, place.process, place.base])
    session.rows(
        f"INSERT INTO {BINDINGS} (scope, seq, slot, operation_id, born, settled_up, place)"
        " VALUES (?, ?, ?, ?, ?, ?, ?)",
        [scope, found.seq, slot, operation_id, found.seq if fresh else found.born, int(settled_up), text],
    )
    for absorbed in found.absorbed:
        tables.delivered(session, absorbed)
