"""The form with which a person approves or rejects a proposal."""

from django import forms

from agentdebug.web.forms import ExactText, PageForm


class ReviewForm(PageForm):
    """The button that was pressed is the `action`. A page with more buttons adds to that field's choices."""

    action = forms.ChoiceField(choices=[("approve", "Approve"), ("reject", "Reject")])
    digest = forms.CharField(required=False, widget=forms.HiddenInput)
    note = ExactText(required=False, strip=True)
