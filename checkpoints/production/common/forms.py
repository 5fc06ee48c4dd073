"""The queries and fields that several of this app's pages share."""

from collections.abc import Iterable
from typing import Any

from django import forms
from django.http import QueryDict

from agentdebug.approvals import review
from agentdebug.approvals.forms import ReviewForm
from agentdebug.web.forms import Action, ExactText, PageForm, WholeNumber, field_errors


def code_box(rows: int, **attributes: str) -> forms.Textarea:
    return forms.Textarea({"class": "mono", "rows": rows, **attributes})


class ReasonField(ExactText):
    """A person says here why they want a change."""

    def __init__(self, **options: Any) -> None:
        options.setdefault("help_text", "The approver and the audit log show it.")
        options.setdefault("widget", forms.Textarea({"rows": 2}))
        super().__init__(**options)

    def validate(self, value: str) -> None:
        if self.required:
            with field_errors():
                review.require_reason(value)


class ThreadQuery(PageForm):
    source = ExactText(required=False)
    id = ExactText(required=False)


class OffsetQuery(PageForm):
    offset = WholeNumber()


class ProposalListQuery(ThreadQuery, OffsetQuery):
    pass


class WaitingCountQuery(PageForm):
    """With `?zero`, a count of 0 is shown as 0. Otherwise it is left blank."""

    zero = ExactText(required=False)

    def clean_zero(self) -> bool:
        return "zero" in self.data


class WatchQuery(PageForm):
    """A proposal's page polls with what it has `seen`, and is reloaded once that is out of date."""

    seen = ExactText(required=False)


class ProposalForm(ReviewForm):
    """This form takes every button of a proposal's page."""

    def __init__(self, data: QueryDict | None, more_actions: Iterable[str]) -> None:
        super().__init__(data)
        self.fields["action"] = Action("approve", "reject", *more_actions)
