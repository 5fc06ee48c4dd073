"""The forms of the ledger's pages."""

from typing import Any

from django import forms

from agentdebug.access.models import User
from agentdebug.approvals import review
from agentdebug.approvals.forms import ReviewForm
from agentdebug.core.errors import BadInput
from agentdebug.core.parsing import json_or_text
from agentdebug.web.forms import Action, ExactText, PageForm, WholeNumber
from ledger import compensations, settlements
from ledger.models import Compensation, Settlement


def _text_box(label: str, hint: str, if_empty: str = "") -> ExactText:
    """Returns a field of two lines. It is required if it has a message for being left empty."""
    return ExactText(
        label=label,
        help_text=hint,
        strip=True,
        required=bool(if_empty),
        error_messages={"required": if_empty},
        widget=forms.Textarea({"rows": 2}),
    )


class LedgerQuery(PageForm):
    state = forms.CharField(required=False)
    q = ExactText(required=False, strip=True)
    offset = WholeNumber()


class CallForm(PageForm):
    """The base of the forms on the page of an operation or a held call."""

    def submit(self, source: str, call_id: str, by: User) -> None:
        """Does what the valid form asks for."""
        raise NotImplementedError


class SettleForm(CallForm):
    outcome = forms.ChoiceField(
        choices=[(outcome, outcome) for outcome in ("confirmed", "failed", "unknown")],
        error_messages={"required": "Say whether the operation happened."},
    )
    result = _text_box("Result", "What the agent gets in place of the lost answer. Text or JSON.")
    evidence = _text_box("Evidence", "How you know. It goes into the audit log.", settlements.NO_EVIDENCE)

    def submit(self, source: str, call_id: str, by: User) -> None:
        outcome, text, evidence = (self.cleaned_data[name] for name in ("outcome", "result", "evidence"))
        try:
            result = json_or_text(text, "The result") if text and outcome == "confirmed" else settlements.NO_RESULT
            settlements.settle(source, call_id, outcome, result, evidence, by=by)
        except BadInput as problem:
            self.add_error("result" if outcome == "confirmed" else None, str(problem))


class LookupForm(CallForm):
    def submit(self, source: str, call_id: str, by: User) -> None:
        settlements.look_up(source, call_id, by=by)


class CompensateForm(CallForm):
    reason = _text_box(
        "Reason", "Another person has to approve.", "Give a reason. The approver and the audit log will show it."
    )

    def submit(self, source: str, call_id: str, by: User) -> None:
        compensations.propose(source, call_id, self.cleaned_data["reason"], by=by)


class DecideForm(CallForm):
    """Decides a held call. The `decision` is `new`, `dismissed`, or `same` with a space and an operation's id."""

    decision = forms.CharField(error_messages={"required": "Say what this call is."})
    evidence = _text_box("Why", "It goes into the audit log.", settlements.NO_REASON)

    def submit(self, source: str, call_id: str, by: User) -> None:
        decision, _, operation_id = self.cleaned_data["decision"].partition(" ")
        settlements.decide(source, call_id, decision, operation_id, self.cleaned_data["evidence"], by=by)


class CallReviewForm(ReviewForm, CallForm):
    """Approves or rejects the settlement or the compensation that it names."""

    settlement = WholeNumber(widget=forms.HiddenInput)
    compensation = WholeNumber(widget=forms.HiddenInput)

    def clean(self) -> dict[str, Any]:
        if bool(self.cleaned_data.get("settlement")) == bool(self.cleaned_data.get("compensation")):
            raise forms.ValidationError("The form must name one settlement or one compensation. Reload the page.")
        return self.cleaned_data

    def submit(self, source: str, call_id: str, by: User) -> None:
        asked = self.cleaned_data
        proposal = (
            Settlement.find(asked["settlement"]) if asked["settlement"] else Compensation.find(asked["compensation"])
        )
        if asked["action"] == "reject":
            review.reject(proposal, asked["note"], by)
        elif isinstance(proposal, Settlement):
            settlements.approve(proposal, asked["digest"], by=by)
        else:
            compensations.approve(proposal, asked["digest"], by=by)


BY_ACTION: dict[str, type[CallForm]] = {
    "settle": SettleForm,
    "lookup": LookupForm,
    "compensate": CompensateForm,
    "decide": DecideForm,
    "approve": CallReviewForm,
    "reject": CallReviewForm,
}


class ActionForm(PageForm):
    """Reads which button was pressed, and so which of the page's forms was sent."""

    action = Action(*BY_ACTION)
