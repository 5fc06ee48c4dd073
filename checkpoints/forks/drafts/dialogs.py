"""The dialogs that add to a draft: one edits a value, one fakes a tool, and one writes a model's reply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from agentdebug.core.errors import BadInput
from agentdebug.masking import mask, mask_text
from checkpoints.forks.drafts.boxes import Box, boxes_of, filled
from checkpoints.forks.drafts.editing import Editing
from checkpoints.forks.drafts.masked_text import restored
from checkpoints.history.messages import text_of
from checkpoints.history.paths import lookup
from checkpoints.history.storage.rows import Ref
from checkpoints.history.values import Path, Value
from checkpoints.threads import edits
from checkpoints.threads.debugger.timeline import one_line
from checkpoints.threads.documents import label_of


@dataclass
class Dialog:
    title: str
    about: str
    boxes: list[Box]
    submit: Callable[[Mapping[str, Any]], None]  # takes the cleaned values of an `EditForm`
    choices: Mapping[str, bool]  # the checkboxes that it shows, and whether each starts ticked
    can_remove: bool = False


def for_value(editing: Editing, ref: Ref, shown_path: Path, *, as_json: bool) -> Dialog:
    if reason := editing.why_fixed(shown_path):
        raise BadInput(reason)
    path = editing.reach(ref, shown_path)
    value, label = editing.shown(path), label_of(shown_path)
    boxes = boxes_of(value, label, is_call=path[-2:-1] == ("tool_calls",), as_json=as_json)

    def submit(typed: Mapping[str, Any]) -> None:
        if typed["action"] == "remove":
            editing.remove(path)
        else:
            editing.set(path, filled(value, boxes, typed["box"]), new_names=typed["new_names"])

    choices = {"new_names": False} if any(box.kind in ("json", "empty") for box in boxes) else {}
    return Dialog(f"Edit `{label}`", "", boxes, submit, choices, can_remove=True)


def for_fake(editing: Editing, ref: Ref, path: Path, *, as_json: bool) -> Dialog:
    call, result = editing.call_at(ref, path)
    recorded: Value = text_of(result) if result else ""
    boxes = boxes_of(mask(recorded), "Its result", as_json=as_json)

    def submit(typed: Mapping[str, Any]) -> None:
        gives = _real(recorded, boxes, typed, "result")
        editing.fake(call, {"$raise": gives} if typed["fails"] else gives, only_these_arguments=typed["only_these"])

    about = f"It was called with `{one_line(call['args'])}`." + " No result is recorded." * (result is None)
    choices = {"only_these": editing.has_other_calls(ref, path, call["name"]), "fails": False}
    return Dialog(f"Fake `{mask_text(str(call['name']))}`", about, boxes, submit, choices)


def for_reply(editing: Editing, ref: Ref, path: Path, *, as_json: bool) -> Dialog:
    said, reply = editing.reply_at(ref, path)
    boxes = boxes_of(mask(reply), "The reply", as_json=as_json)

    def submit(typed: Mapping[str, Any]) -> None:
        written = _real(reply, boxes, typed, "reply")
        editing.answer(said, {**written, "tool_calls": []} if typed["no_calls"] and type(written) is dict else written)

    about = f"Step {said['step']} runs again, and its node gets this from the model."
    return Dialog(
        "Answer differently", about, boxes, submit, {"no_calls": False} if lookup(reply, ("tool_calls",)) else {}
    )


def _real(value: Value, boxes: list[Box], typed: Mapping[str, Any], what: str) -> Value:
    """Returns what was typed over a value that is not in the state, with the parts that were masked put back."""
    return edits.unmasked(value, restored(value, filled(mask(value), boxes, typed["box"]), ()), what)


DIALOGS = {"value": for_value, "fake": for_fake, "reply": for_reply}
