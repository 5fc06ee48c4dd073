"""Lays out the difference between two states for a page."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from agentdebug.masking import mask, under_secret
from agentdebug.web.filters import as_json
from checkpoints.history.diffs import Change, diff
from checkpoints.history.states import Difference, State
from checkpoints.history.values import is_message, walk, without_message_ids
from checkpoints.threads.debugger.conversation import bubble
from checkpoints.threads.debugger.pointers import pointers
from checkpoints.threads.debugger.values import SHORT_CHARACTERS, as_text, marked
from checkpoints.threads.debugger.view import VALUE_TABS, View
from checkpoints.threads.documents import label_of

CHANGES_SHOWN = 60


def cards(
    changes: Sequence[Change], view: View | None, lengths: dict[str, int], *, whole: bool = False
) -> list[dict[str, Any]]:
    """Returns a card for each changed value. Items that came to or left one list share a card.

    With `whole` nothing is cut or left out, because a reviewer must see all that they approve.
    """
    found: list[dict[str, Any]] = []
    for change in changes:
        item = change.kind != "changed" and bool(change.path) and isinstance(change.path[-1], int)
        path = change.path[:-1] if item else change.path
        if not (item and found and found[-1]["path"] == path):
            label = label_of(path) or "the whole state"
            tabs = {tab: view.url(tab=tab, path=label, offset="") for tab in VALUE_TABS} if view and path else {}
            found.append({"path": path, "label": label, **tabs, "lines": [], "items": Counter()})
        found[-1]["lines"] += _whole_lines(change) if whole else lines(change, view)
        found[-1]["items"][change.kind] += item
        if view and change.kind != "removed":
            found[-1].setdefault("pointers", []).extend(pointers(change.new, change.path, view, budget=100))
    for card in found:
        counts = [f"{count} {kind}" for kind, count in card["items"].items() if count]
        length = lengths.get(card["label"])
        card["counts"] = " · ".join([*counts, f"{length:,} in all"] if counts and length else counts)
    return found


def _sides(change: Change) -> list[tuple[str, Any]]:
    return [("old", change.old)] * (change.kind != "added") + [("new", change.new)] * (change.kind != "removed")


def _whole_lines(change: Change) -> list[dict[str, Any]]:
    texts = [(side, as_json(mask(value, change.path))) for side, value in _sides(change)]
    if len(texts) == 2 and max(len(text) for _, text in texts) < SHORT_CHARACTERS:
        return [
            {"side": side, "text": text}
            for side, text in zip(("old", "new"), marked(texts[0][1], texts[1][1]), strict=True)
        ]
    return [{"side": side, "text": text} for side, text in texts]


def lines(change: Change, view: View | None) -> list[dict[str, Any]]:
    label = label_of(change.path) if view else ""
    edit = {"edit": view.edit(label), "label": label} if view and label else {}
    if change.kind == "changed" and type(change.old) is type(change.new) is str:
        old, new = mask(change.old, change.path), mask(change.new, change.path)
        if type(old) is type(new) is str:
            hidden = " (the difference is masked)" if old == new else ""
            left, right = marked(f'"{old}"', f'"{new}"')
            return [{"side": "old", "text": left}, {"side": "new", "text": right, "note": hidden, **edit}]
    found: list[dict[str, Any]] = []
    for side, value in _sides(change):
        if is_message(value) and not under_secret(change.path):
            found.append({"side": side, "message": bubble(value, change.path, view if side == "new" else None)})
            continue
        text, cut = as_text(value, change.path)
        whole = view.url(tab="state", path=label, offset="") if cut and view and side == "new" else None
        found.append({"side": side, "text": text, "whole": whole, **(edit if side == "new" else {})})
    return found


def across_threads(old: State, new: State) -> Difference:
    """Compares the states of two threads. Messages that share no id are matched by content and place."""
    before, after = old.channels, new.channels
    ids = [
        {item.get("id") for item in walk(side) if is_message(item) and type(item.get("id")) is str}
        for side in (before, after)
    ]
    shared = ids[0] & ids[1]
    changes = list(diff(without_message_ids(before, shared), without_message_ids(after, shared)))
    changed = {change.path[0] for change in changes if change.path}
    return Difference(changes, [key for key in after if key not in changed], caveats={**old.caveats, **new.caveats})
