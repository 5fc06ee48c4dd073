"""Makes an operator's edits in a history's events, and builds the signals that they add."""

from collections.abc import Iterator, Sequence
from typing import Any

from temporalio.api.history.v1 import HistoryEvent

from ..errors import Refusal
from ..protocol.rows import Edit
from .histories import History, details_of, kind_of, payloads_of, value_of
from .records import SIGNAL, UPDATE
from .workers import Workflow


def make(history: History, edits: Sequence[Edit]) -> tuple[set[int], set[int]]:
    """Changes payloads in place. Returns the ids of the changed events, and of the signals that are taken out."""
    # The server has noted at each event where its value stands in the state, such as ["results", 0, "refund"].
    places = {tuple(note["value"]): id_ for id_, note in history.notes.items() if "value" in note}
    changed, removed = set(), set()
    for edit in (edit for edit in edits if not adds_signals(edit)):
        path = tuple(edit["path"])
        for place, id_ in places.items():
            if edit["kind"] == "removed" and len(path) < len(place) and place[: len(path)] == path:
                removed.add(id_)
            elif path[: len(place)] == place:
                payloads = payloads_in(history.events[id_ - 1])
                value = _edited(value_of(payloads), path[len(place) :], edit)
                new = payloads_of(value, len(payloads) or value is not None, edit["label"], payloads)
                del payloads[:]
                payloads.extend(new)
                changed.add(id_)
    return changed, removed


def adds_signals(edit: Edit) -> bool:
    return edit["kind"] == "added" and edit["path"][0] == "signals" and len(edit["path"]) < 3


def added_signals(workflow: Workflow, edits: Sequence[Edit]) -> Iterator[HistoryEvent]:
    for edit in filter(adds_signals, edits):
        yield from (signal(workflow, item) for item in (edit["new"] if len(edit["path"]) == 1 else [edit["new"]]))


def signal(workflow: Workflow, item: Any) -> HistoryEvent:
    """Returns the event for a signal that is written as the state shows one. It refuses a name that has no handler."""
    known = workflow.signals
    if not isinstance(item, dict) or len(item) != 1:
        raise Refusal('Write a signal as its name and its value, such as {"approve": "A-1"}.')
    ((name, value),) = item.items()
    if name not in known and None not in known:
        raise Refusal(f"The workflow has no signal {name!r}. Its signals are: {', '.join(map(str, known)) or 'none'}.")
    payloads = payloads_of(value, known.get(name, 1), name)
    fields: dict[str, Any] = {f"{SIGNAL}_event_attributes": {"signal_name": name, "input": {"payloads": payloads}}}
    return HistoryEvent(**fields)


def payloads_in(event: HistoryEvent) -> Any:
    kind, details = kind_of(event), details_of(event)
    if kind == UPDATE:
        return details.accepted_request.input.args.payloads
    if kind == "marker_recorded":
        return details.details["result"].payloads
    return (details.result if kind.endswith("completed") else details.input).payloads


def _edited(value: Any, path: tuple[Any, ...], edit: Edit) -> Any:
    if not path:
        return edit["new"]
    key, rest = path[0], path[1:]
    if rest:
        value[key] = _edited(value[key], rest, edit)
    elif edit["kind"] == "removed":
        del value[key]
    elif edit["kind"] == "added" and isinstance(value, list):
        value.insert(key, edit["new"])
    else:
        value[key] = edit["new"]
    return value
