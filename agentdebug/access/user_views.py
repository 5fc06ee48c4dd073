"""The pages on which an administrator manages users, grants and tokens."""

from typing import Any

from django.db.models import Count, Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone

from agentdebug import config
from agentdebug.access import accounts
from agentdebug.access import grants as access_grants
from agentdebug.access.models import NO_ROLE, PERMISSIONS, ROLES, User
from agentdebug.access.roles import requires, user_of
from agentdebug.core.errors import BadInput, Conflict, NotFound
from agentdebug.core.parsing import parse_labels
from agentdebug.web.shortcuts import link, whole_number


@requires("admin")
def user_list(request: HttpRequest) -> HttpResponse:
    problem = None
    if request.method == "POST":
        try:
            name, role = request.POST.get("name", "").strip(), request.POST.get("role", "")
            return redirect(link("user", person=accounts.add_user(name, role, None, by=user_of(request)).name))
        except BadInput as refusal:
            problem = refusal
    live = Q(grants__expires_at=None) | Q(grants__expires_at__gt=timezone.now())
    users = User.objects.annotate(granted=Count("grants", filter=live)).order_by("-is_active", "name")
    context = {"users": users, "roles": (NO_ROLE, *ROLES), "typed": request.POST, "problem": problem}
    return render(request, "access/users.html", context, status=problem.status if problem else 200)


@requires("admin")
def user_page(request: HttpRequest) -> HttpResponse:
    person, problem, secret = accounts.find_user(request.GET.get("person", "")), None, None
    if request.method == "POST":
        try:
            if not (secret := _act(request, person)):
                return redirect(request.get_full_path())
        except (BadInput, Conflict, NotFound) as refusal:
            problem = refusal
    context = {
        **holdings(person),
        "roles": (NO_ROLE, *ROLES),
        "permissions": PERMISSIONS,
        "sources": list(config.sources()),
        "typed": request.POST,
        "ticked": request.POST.getlist("permissions"),
        "secret": secret,
        "problem": problem,
    }
    return render(request, "access/user.html", context, status=problem.status if problem else 200)


def holdings(person: User) -> dict[str, Any]:
    grants = person.grants.order_by("-pk")
    return {"person": person, "grants": grants, "tokens": accounts.tokens_of(person), "now": timezone.now()}


def _act(request: HttpRequest, person: User) -> str | None:
    """The secret to show once, if one was made."""
    typed, by = request.POST, user_of(request)
    match typed.get("do"):
        case "change":
            accounts.change_user(person, role=typed.get("role", ""), active="active" in typed, by=by)
        case "grant":
            access_grants.grant(
                person,
                typed.get("granted", ""),
                typed.get("source", ""),
                thread_id=typed.get("thread_id") or None,
                metadata=parse_labels(typed.get("metadata", "").splitlines(), "metadata"),
                permissions=typed.getlist("permissions"),
                lasts=typed.get("lasts", ""),
                by=by,
            )
        case "token":
            return accounts.issue("token", person, by=by, lasts=typed.get("token_lasts", "").strip())
        case "link":
            return accounts.sign_in_link(person, by=by)
        case _ if "revoke_grant" in typed:
            access_grants.revoke(whole_number(request, "revoke_grant", typed), by=by)
        case _:
            accounts.revoke_token(whole_number(request, "revoke_token", typed), by=by)
    return None
