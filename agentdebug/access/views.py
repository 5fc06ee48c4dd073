"""The pages for one's own account: the sign-in link, the password, and the demo's switch of user."""

from typing import Any

from django.conf import settings
from django.contrib.auth import login, update_session_auth_hash
from django.contrib.auth.forms import PasswordChangeForm, SetPasswordForm
from django.contrib.auth.signals import user_logged_in, user_login_failed
from django.db import transaction
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.http import require_GET, require_POST

from agentdebug.access import accounts, audit, forms
from agentdebug.access.models import NO_ROLE, Credential, User
from agentdebug.access.roles import has_access, public, requires, user_of
from agentdebug.access.user_views import holdings
from agentdebug.core.errors import Denied, NotFound
from agentdebug.web.shortcuts import link

_DEAD_LINK = "This sign-in link has been used or has expired. Or its user may be locked out."
_NEW_LINK = "`agentdebug user link NAME` prints a new one."


@receiver(user_logged_in)
def _signed_in(user: User, **_: Any) -> None:
    audit.record(user, "user.signed_in")


@receiver(user_login_failed)
def _not_signed_in(credentials: dict[str, Any], **_: Any) -> None:
    # An unknown name is not logged: it may be a password in the wrong box.
    known = User.objects.filter(name=credentials.get("username")).first()
    audit.record("anonymous", "user.sign_in_failed", user=known and known.name)


@public
@require_GET
def enter(request: HttpRequest, secret: str) -> HttpResponse:
    if user := accounts.redeem_link(secret):
        login(request, user)
        request.session["link"] = accounts.digest_of(secret)
    elif not request.user.is_authenticated:
        raise Denied(f"{_DEAD_LINK} {_NEW_LINK}")
    elif request.session.get("link") != accounts.digest_of(secret):  # a second click on one's own link misleads nobody
        raise Denied(f"{_DEAD_LINK} You are still signed in as {user_of(request).name}. {_NEW_LINK}")
    return redirect("/" if has_access(user_of(request)) else "account")


@requires(NO_ROLE)
def account(request: HttpRequest) -> HttpResponse:
    user = user_of(request)
    action = request.method == "POST" and forms.AccountActionForm(request.POST).checked()["action"]
    if action == "revoke_token":
        accounts.revoke_token(forms.RevocationForm(request.POST).checked()["id"], by=user)
        return redirect("account")
    form_class = PasswordChangeForm if user.has_usable_password() else SetPasswordForm
    form = form_class(user, request.POST if action == "set_password" else None)
    if form.is_valid():
        with transaction.atomic():
            form.save()
            audit.record(user, "user.password_set")
        update_session_auth_hash(request, user)
        return redirect(link("account", saved=1))
    # In the demo, whoever is signed in can become any of its users anyway.
    issuer = accounts.shell_user() if user.demo else user
    context = {
        "form": form,
        "saved": forms.AccountQuery(request.GET).checked()["saved"],
        "mcp_url": request.build_absolute_uri(link("mcp")),
        "may_issue": issuer.has_role("admin"),
        "token": action == "token" and accounts.issue(Credential.Kind.TOKEN, user, by=issuer),
    }
    return render(request, "access/account.html", {**context, **holdings(user)})


@requires("viewer")
@require_POST
def switch_demo_user(request: HttpRequest) -> HttpResponse:
    if not settings.DEMO:
        raise NotFound("Users can be switched in the demo only.")
    login(request, accounts.demo_user("operator" if user_of(request).role == "approver" else "approver"))
    back = forms.DemoSwitchForm(request.POST).checked()["next"] or request.headers.get("Referer", "")
    return redirect(back if url_has_allowed_host_and_scheme(back, request.get_host()) else "/")
