"""The forms of a draft, and of the dialog that adds to it."""

from django import forms

from agentdebug.web.forms import Action, ExactText, Option, PageForm, TextList
from checkpoints.threads.forms import NewNames


class DraftQuery(PageForm):
    source = ExactText()
    id = ExactText(required=False)


class EditQuery(DraftQuery):
    at = ExactText(required=False)
    path = ExactText(error_messages={"required": "Name the value to edit, as in &path=refund.cents."})
    what = Option("kind of edit", ("value", "fake", "reply"))
    json = forms.BooleanField(required=False)


class EditForm(PageForm):
    """Reads the dialog. `box` has the text of each box, in the order in which they are shown."""

    action = Action("save", "remove")
    box = TextList()
    new_names = NewNames()
    fails = forms.BooleanField(required=False, label="Raise this as an error, such as TimeoutError: no answer")
    only_these = forms.BooleanField(required=False, label="Only for a call with these arguments")
    no_calls = forms.BooleanField(required=False, label="Call no tool")


class DraftForm(PageForm):
    """Reads a button of the draft. `action` may have a number after a space, which names one of the draft's rows."""

    action = forms.RegexField(
        r"^((run|discard|also-all|no-options)|(undo|also|no-fake|no-reply) [0-9]{1,6})$",
        widget=forms.HiddenInput,
        error_messages=dict.fromkeys(("required", "invalid"), "Press one of the draft's buttons."),
    )
    revision = ExactText(required=False)
    at = ExactText(required=False)
    follow = forms.BooleanField(required=False)
