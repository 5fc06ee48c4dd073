"""The pages on which an administrator manages users, grants and tokens."""

from typing import Any

from django.db.models import Count, Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone

from agentdebug.access import accounts, forms, grants
from agentdebug.access.models import Credential, User
from agentdebug.access.roles import requires, user_of
from agentdebug.web.forms import PageForm, posted
from agentdebug.web.shortcuts import link

_FORMS: dict[str, type[PageForm]] = {
    "change": forms.UserChangeForm,
    "grant": forms.GrantForm,
    "token": forms.TokenForm,
    "link": PageForm,
    "revoke_grant": forms.RevocationForm,
    "revoke_token": forms.RevocationForm,
}


@requires("admin")
def user_list(request: HttpRequest) -> HttpResponse:
    form = forms.NewUserForm(posted(request))
    if form.is_valid():
        with form.refusals("name"):
            added = accounts.add_user(form.cleaned_data["name"], form.cleaned_data["role"], None, by=user_of(request))
            return redirect(link("user", person=added.name))
    live = Q(grants__expires_at=None) | Q(grants__expires_at__gt=timezone.now())
    users = User.objects.annotate(granted=Count("grants", filter=live)).order_by("-is_active", "name")
    return render(request, "access/users.html", {"users": users, "form": form}, status=form.http_status)


@requires("admin")
def user_page(request: HttpRequest) -> HttpResponse:
    person = accounts.find_user(forms.UserQuery(request.GET).checked()["person"])
    context: dict[str, Any] = {
        "change_form": forms.UserChangeForm(initial={"role": person.role, "active": person.is_active}),
        "grant_form": forms.GrantForm(),
        "token_form": forms.TokenForm(),
    }
    status = 200
    if request.method == "POST":
        action = forms.UserActionForm(request.POST).checked()["action"]
        form = context["form"] = context[f"{action}_form"] = _FORMS[action](request.POST)
        if form.is_valid():
            with form.refusals():
                context["secret"] = _act(action, form.cleaned_data, person, by=user_of(request))
                if not context["secret"]:
                    return redirect(request.get_full_path())
        status = form.http_status
    return render(request, "access/user.html", {**context, **holdings(person)}, status=status)


def holdings(person: User) -> dict[str, Any]:
    """Returns the context for the tables of a user's grants and tokens."""
    held = person.grants.order_by("-pk")
    return {"person": person, "grants": held, "tokens": accounts.tokens_of(person), "now": timezone.now()}


def _act(action: str, given: dict[str, Any], person: User, *, by: User) -> str | None:
    """Does what the button asked for. Returns the secret to show once, if the action made one."""
    match action:
        case "change":
            accounts.change_user(person, role=given["role"], active=given["active"], by=by)
        case "grant":
            limits = {name: given[name] for name in ("thread_id", "metadata", "permissions", "lasts")}
            grants.grant(person, given["granted"], given["source"], **limits, by=by)
        case "token":
            return accounts.issue(Credential.Kind.TOKEN, person, by=by, lasts=given["token_lasts"])
        case "link":
            return accounts.sign_in_link(person, by=by)
        case "revoke_grant":
            grants.revoke(given["id"], by=by)
        case "revoke_token":
            accounts.revoke_token(given["id"], by=by)
    return None
