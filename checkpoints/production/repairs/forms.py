"""The forms of the page on which a repair is proposed. `threads.debugger.editor` reads its rows of values."""

from typing import Any

from django import forms

from agentdebug.web.forms import ExactText, PageForm
from checkpoints.production.common.forms import ReasonField, ThreadQuery, code_box
from checkpoints.threads.forms import NewNames


class NewRepairQuery(ThreadQuery):
    """The form can start from a suggested `fix`, from a `fork`'s edits, or `like` an earlier repair."""

    at = ExactText(required=False)
    fix = ExactText(required=False)
    fork = ExactText(required=False)
    like = ExactText(required=False)
    draft = ExactText(required=False)  # the revision of the draft that the repair takes its edits from


class _Lines(ExactText):
    def clean(self, value: Any) -> list[str]:
        return [line.strip() for line in super().clean(value).splitlines() if line.strip()]


class RepairForm(PageForm):
    """`fork` is sent only by the button that repeats a fork exactly."""

    head = ExactText(required=False, strip=True, widget=forms.HiddenInput)
    fix = ExactText(required=False, strip=True, widget=forms.HiddenInput)
    fork = ExactText(required=False, strip=True, widget=forms.HiddenInput)
    as_node = ExactText(required=False, strip=True)
    remove = _Lines(
        label="Paths to remove",
        help_text="One a line",
        required=False,
        widget=code_box(1, placeholder="messages[4]"),
    )
    goto = _Lines(
        label="Go to",
        help_text="For a node that routes by Command. One a line",
        required=False,
        widget=code_box(1),
    )
    new_names = NewNames()
    reason = ReasonField()
