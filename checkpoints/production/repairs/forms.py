"""The forms of the page on which a repair is proposed. `threads.debugger.editor` reads its rows of values."""

from typing import Any

from django import forms

from agentdebug.core.parsing import json_or_text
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


class ResetForm(PageForm):
    head = ExactText(required=False, strip=True, widget=forms.HiddenInput)
    at = forms.ChoiceField(label="Go on from")
    reason = ReasonField()

    def __init__(self, steps: list[tuple[str, str]], *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.fields["at"].choices = steps  # type: ignore[attr-defined]

    def request(self) -> dict[str, Any]:
        return dict(self.cleaned_data)


class SignalForm(PageForm):
    head = ExactText(required=False, strip=True, widget=forms.HiddenInput)
    name = ExactText(label="Signal", strip=True, widget=forms.TextInput({"list": "signals", "autocomplete": "off"}))
    value = ExactText(
        help_text="Text or JSON. Give several arguments as a list, and none as an empty box.",
        required=False,
        widget=code_box(2),
    )
    reason = ReasonField()

    def request(self) -> dict[str, Any]:
        typed = dict(self.cleaned_data)
        text = typed.pop("value")
        return {"signal": {typed.pop("name"): json_or_text(text, "The value") if text.strip() else None}, **typed}
