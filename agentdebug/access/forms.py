"""The forms of the audit log, and of the pages for users, grants and tokens."""

from dataclasses import fields
from typing import Any, cast

from django import forms

from agentdebug import config
from agentdebug.access import audit
from agentdebug.access.models import ROLES, Role
from agentdebug.core.parsing import parse_age, parse_labels, parse_time
from agentdebug.web.forms import ExactText, PageForm, WholeNumber, field_errors


class Action(forms.ChoiceField):
    """Takes the name of the button that was pressed, and refuses any other."""

    def __init__(self, *names: str, **options: Any) -> None:
        unknown = "The request names no action that this page has. Reload the page and press one of its buttons."
        messages = dict.fromkeys(("required", "invalid_choice"), unknown)
        super().__init__(choices=[(name, name) for name in names], error_messages=messages, **options)


class Filter(ExactText):
    """A small, optional box in a row of filters."""

    def __init__(self, label: str, size: int = 10, **attributes: str) -> None:
        super().__init__(label=label, required=False, strip=True, widget=forms.TextInput({"size": size, **attributes}))


class TimeFilter(Filter):
    """Takes an age or a time. It stays text, so that an age in a link keeps counting back from the present."""

    def validate(self, value: str) -> None:
        with field_errors():
            parse_time(value, "The time")


class Lifetime(forms.CharField):
    """Takes an age such as 8h, or nothing."""

    def validate(self, value: str) -> None:
        if value:
            with field_errors():
                parse_age(value, "The time that it lasts")


class AuditQuery(PageForm):
    q = ExactText(
        label="Text",
        required=False,
        strip=True,
        widget=forms.SearchInput({"placeholder": "A user, an action, a thread id or any detail"}),
    )
    actor = Filter("Who")
    action = Filter("What", 14, list="actions")
    source = Filter("Source", 8)
    thread_id = Filter("Thread", 12)
    since = TimeFilter("Since", placeholder="6h, or a date")
    until = TimeFilter("Until")
    before = WholeNumber(
        widget=forms.HiddenInput,
        error_messages=dict.fromkeys(("invalid", "min_value", "max_value"), "`before` must be an entry's number."),
    )
    verify = ExactText(required=False)

    def clean_verify(self) -> bool:
        """A link asks with a bare `?verify`, which has no value."""
        return "verify" in self.data

    def search(self) -> audit.Search:
        given = self.checked()
        return audit.Search(**{field.name: given[field.name] for field in fields(audit.Search)})


class NewUserForm(PageForm):
    action = Action("add", widget=forms.HiddenInput)
    name = forms.CharField(widget=forms.TextInput({"autocomplete": "off"}))
    role = forms.ChoiceField(choices=Role.choices, initial=Role.VIEWER)


class UserQuery(PageForm):
    person = ExactText(required=False)


class UserActionForm(PageForm):
    """Reads which button was pressed on a user's page."""

    action = Action("change", "grant", "token", "link", "revoke_grant", "revoke_token")


class UserChangeForm(PageForm):
    role = forms.ChoiceField(label="Role on every source", choices=Role.choices)
    active = forms.BooleanField(label="May sign in and use tokens", required=False)


class GrantForm(PageForm):
    granted = forms.ChoiceField(label="Role", choices=[(role, role) for role in ROLES])
    source = forms.ChoiceField(required=False)
    thread_id = ExactText(
        label="Only this thread",
        required=False,
        empty_value=None,
        widget=forms.TextInput({"placeholder": "Its id", "autocomplete": "off"}),
    )
    metadata = ExactText(
        label="Or only threads with this metadata",
        required=False,
        widget=forms.Textarea({"class": "mono", "rows": 1, "placeholder": "tenant=acme"}),
    )
    permissions = forms.MultipleChoiceField(
        label="They may also",
        required=False,
        choices=[("reveal", "reveal masked values"), ("memory", "read long-term memory")],
        widget=forms.CheckboxSelectMultiple,
    )
    lasts = Lifetime(
        required=False,
        help_text="If empty: 8h on some threads, and no end on a whole source.",
        widget=forms.TextInput({"placeholder": "30m, 8h or 7d"}),
    )

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        source, names = cast(forms.ChoiceField, self.fields["source"]), list(config.sources())
        source.choices = [*((name, name) for name in names), ("", "every source")]
        source.initial = next(iter(names), "")  # the widest grant must never be the one that is preselected

    def clean_metadata(self) -> dict[str, str]:
        with field_errors():
            return parse_labels(self.cleaned_data["metadata"].splitlines(), "metadata")


class TokenForm(PageForm):
    token_lasts = Lifetime(label="A new token lasts", required=False, widget=forms.TextInput({"placeholder": "90d"}))


class RevocationForm(PageForm):
    """Names the grant or the token to revoke."""

    id = WholeNumber(required=True, widget=forms.HiddenInput)


class AccountQuery(PageForm):
    saved = forms.BooleanField(required=False)


class AccountActionForm(PageForm):
    """Reads which button was pressed on the page of one's own account."""

    action = Action("set_password", "revoke_token")


class DemoSwitchForm(PageForm):
    next = ExactText(required=False)
