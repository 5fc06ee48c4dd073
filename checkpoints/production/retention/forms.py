"""The forms of the pages of retention."""

from django import forms

from agentdebug.approvals import review
from agentdebug.core.parsing import parse_age
from agentdebug.web.forms import Action, ExactText, PageForm, WholeNumber, field_errors
from checkpoints.production.common.forms import ReasonField
from checkpoints.production.retention import lifecycle as prunes


class PruneForm(PageForm):
    older_than = forms.CharField(label="Finished threads older than", initial="30d")
    keep_last = WholeNumber(
        label="Checkpoints to keep of each",
        min_value=1,
        max_value=prunes.MAX_KEPT,
        widget=forms.NumberInput({"placeholder": "None: delete the thread"}),
    )
    every = forms.CharField(
        label="Repeat every", required=False, widget=forms.TextInput({"placeholder": "Once only; or such as 1d"})
    )
    reason = ReasonField(help_text="", widget=forms.TextInput)

    def clean_older_than(self) -> str:
        text: str = self.cleaned_data["older_than"]
        with field_errors():
            parse_age(text, "The age")
        return text

    def clean_every(self) -> str:
        text: str = self.cleaned_data["every"]
        with field_errors():
            prunes.check_interval(text)
        return text


class HoldOrEraseForm(PageForm):
    """`release` needs the id of the `hold`. The other actions need a reason."""

    action = Action("hold", "erase", "release")
    hold = ExactText(required=False, widget=forms.HiddenInput)
    reason = ReasonField(
        required=False,
        help_text="The audit log keeps it, so leave personal details out.",
        widget=forms.TextInput({"required": True}),
    )

    def clean_reason(self) -> str:
        reason: str = self.cleaned_data["reason"]
        if self.cleaned_data.get("action") in ("hold", "erase"):
            with field_errors():
                review.require_reason(reason)
        return reason
