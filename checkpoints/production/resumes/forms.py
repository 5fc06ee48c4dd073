"""The form with which a resume is proposed, and the query of its page."""

from collections.abc import Sequence
from typing import Any

from django import forms
from django.http import QueryDict

from agentdebug.approvals import review
from agentdebug.core.errors import BadInput, Conflict
from agentdebug.core.parsing import parse_context
from agentdebug.web.forms import ExactText, PageForm, WholeNumber, field_errors
from checkpoints.history.paths import MISSING
from checkpoints.history.steps import Question
from checkpoints.production.common.forms import ReasonField, ThreadQuery, code_box
from checkpoints.production.resumes import answer_forms, contexts


class NewResumeQuery(ThreadQuery):
    like = WholeNumber()  # an earlier resume, from which the form is filled in


class ResumeForm(PageForm):
    """This form has a box for each open question. The cleaned `answers` are keyed by interrupt id."""

    head = ExactText(required=False, widget=forms.HiddenInput)
    asked = ExactText(required=False, widget=forms.HiddenInput)  # a digest of the questions that the page showed
    context = ExactText(
        label="Runtime context",
        help_text="JSON, if the graph takes one. Give what this thread ran with.",
        required=False,
        widget=code_box(1),
    )
    reason = ReasonField(required=False, help_text="Optional. The approver and the audit log show it.")

    def __init__(self, data: QueryDict | None, questions: Sequence[Question], shown: list[dict[str, Any]]) -> None:
        """`shown` has the questions as the preflight describes them."""
        self.asks = review.digest_of(shown)
        # A node's next question has the same id, at the same head. What was typed for the old one is dropped.
        self._outdated = data is not None and data.get("asked", self.asks) != self.asks
        super().__init__({name: data.get(name) for name in self.base_fields} if data and self._outdated else data)
        self._questions = {question.id: answer_forms.form_for(question) for question in questions}
        for question in self._questions.values():
            self.fields[question.name] = ExactText(
                label="Or your own answer" if question.parts else "Your answer",
                help_text="Text or JSON",
                required=False,
                widget=code_box(1, id=question.name),
            )

    def inputs_for(self, question_id: str | None) -> dict[str, Any]:
        """Returns the question's box and the choices that it offers, for the template."""
        question, typed = self._questions[question_id], self.data if self.is_bound else self.initial
        return {"field": self[question.name], "parts": answer_forms.shown(question, typed)}

    def clean_context(self) -> dict[str, Any] | None:
        with field_errors():
            contexts.must_be_written_out(context := parse_context(self.cleaned_data["context"]))
            return context

    def clean(self) -> dict[str, Any]:
        if self._outdated:
            self.refused_with = Conflict.status
            raise forms.ValidationError("The thread now asks something else than this form showed. Look at it again.")
        answers = {}
        for question_id, question in self._questions.items():
            with self.refusals(question.name):
                if (answer := answer_forms.answer_from(question, self.data)) is not MISSING:
                    if answer_forms.holds_mask(answer):
                        raise BadInput(answer_forms.MASKED_ANSWER)
                    answers[str(question_id)] = answer
        return {**self.cleaned_data, "answers": answers}
