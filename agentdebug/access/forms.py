"""The forms of the audit log, and of the pages for users, grants and tokens."""

from dataclasses import fields
from typing import Any, cast

from django import forms

from agentdebug import config
from agentdebug.access import audit
from agentdebug.access.models import ROLES, Role
from agentdebug.core.parsing import parse_age, parse_labels
from agentdebug.web.forms import Action, ExactText, Filter, PageForm, TimeFilter, WholeNumber, field_errors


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
    until = TimeFilter("Until", placeholder="1h, or a date")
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
    action = Action("add")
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

    action = Action("token", "set_password", "revoke_token")


class DemoSwitchForm(PageForm):
    next = ExactText(required=False)
