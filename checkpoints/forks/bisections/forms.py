"""The forms of the pages that start and show a bisection."""

from typing import Any

from django import forms

from agentdebug.core.parsing import parse_json
from agentdebug.web.forms import Action, ExactText, PageForm, field_errors
from checkpoints.forks.bisections.lifecycle import MAX_SAMPLES, SAMPLES, Question
from checkpoints.forks.inputs import bases
from checkpoints.forks.models import Method


class NewBisectionQuery(PageForm):
    source = ExactText(required=False)
    id = ExactText(required=False)
    like = ExactText(required=False)


def _text(label: str, hint: str, **attributes: str) -> ExactText:
    return ExactText(label=label, help_text=hint, required=False, strip=True, widget=forms.TextInput(attributes))


class BisectionForm(PageForm):
    check = ExactText(
        label="The check",
        help_text="A function of the final state, in a file of the project."
        " It objects by returning a text or False, or by raising.",
        strip=True,
        widget=forms.TextInput({"placeholder": "./checks.py:refund_is_right", "list": "invariants"}),
    )
    method = forms.ChoiceField(choices=Method.choices, error_messages={"required": "Choose what to search."})
    like = _text("The good thread", "Its id")
    commits = _text("The commits", "The outcome must differ between the two ends.", placeholder="v1.4..main")
    samples = forms.IntegerField(
        label="Samples of each step", initial=SAMPLES, min_value=1, max_value=MAX_SAMPLES, required=False
    )
    at = _text("From step", "Optional. By default, forks start as early as they can.")
    fakes = ExactText(
        label="Fake tools",
        help_text="Optional. A result for each tool that a fork may call with new arguments.",
        required=False,
        strip=True,
        widget=forms.Textarea({"rows": 2, "class": "code", "placeholder": '{"issue_refund": "Refunded."}'}),
    )
    base = _text("Base", "Optional. A git ref for the code that the thread ran under.")
    live = forms.BooleanField(label="Send every model request to the live model", required=False)
    any_wording = forms.BooleanField(label="Any wording: give the later turns whatever the agent says", required=False)
    max_calls = forms.IntegerField(label="Live calls in all", min_value=1, max_value=10**6, required=False)

    def clean_fakes(self) -> dict[str, Any]:
        with field_errors():
            found = parse_json(self.cleaned_data["fakes"] or "{}", "The text of the fakes")
        if type(found) is not dict:
            raise forms.ValidationError('Write the fakes as one JSON object, such as {"issue_refund": "Refunded."}.')
        return found

    def clean_base(self) -> str:
        with field_errors():
            return bases.ref(self.cleaned_data["base"])

    def clean(self) -> None:
        if (method := self.cleaned_data.get("method")) in ("like", "commits") and not self.cleaned_data.get(method):
            self.add_error(method, "Name the good thread." if method == "like" else "Name the commits, as OLD..NEW.")

    def question(self) -> Question:
        given, method = self.cleaned_data, self.cleaned_data["method"]
        shared = {name: given[name] for name in ("check", "at", "fakes", "base", "live", "any_wording", "max_calls")}
        return Question(**shared, **{method: given.get(method, True)}, samples=given["samples"] or SAMPLES)


class BisectionActionForm(PageForm):
    action = Action("cancel", "export")
