"""Defines the form with which a person approves or rejects a proposal."""

from django import forms

from agentdebug.web.forms import Action, ExactText, PageForm


class ReviewForm(PageForm):
    """Reads a review. `action` names the pressed button, and a page with more buttons adds to its choices."""

    action = Action("approve", "reject")
    digest = forms.CharField(required=False, widget=forms.HiddenInput)
    note = ExactText(required=False, strip=True)
