"""Single sign-on against a loopback provider, and the throttle on passwords."""

import json
import time
from datetime import timedelta
from unittest.mock import patch
from urllib.parse import urlsplit

import pytest
import requests
from axes.models import AccessAttempt
from django.contrib.auth import get_user
from django.contrib.sessions.models import Session
from django.test import Client
from django.utils import timezone

from agentdebug import config
from agentdebug.access import accounts, audit, grants
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import allowed
from agentdebug.core.errors import BadInput, Conflict
from tests.support import provider as providers
from tests.support.site import text_of

SOURCES = '[sources.shop]\nurl = "shop.sqlite"\n[sources.bank]\nurl = "bank.sqlite"\n'
PASSWORD = "correct horse"


@pytest.fixture(scope="module")
def running():
    with providers.provider() as made:
        yield made


@pytest.fixture
def configure(tmp_path, use_config):
    def write(text):
        file = tmp_path / f"{time.monotonic_ns()}.toml"
        file.write_text(SOURCES + text)
        use_config(file)

    return write


@pytest.fixture
def provider(running, configure, db, monkeypatch):
    running.reset()
    monkeypatch.setenv("OIDC_SECRET", providers.CLIENT_SECRET)
    configure(running.table())
    return running


def callback_for(client, **query):
    return requests.get(client.get("/sign-in/oidc", query)["Location"], allow_redirects=False).headers["Location"]


def sign_on(client=None, **query):
    client = client or Client()
    return client.get(callback_for(client, **query))


def user_of(client):
    user = get_user(client)
    return user if user.is_authenticated else None


def test_groups_give_roles_everywhere_and_on_one_source(provider, client):
    assert "Sign in with Acme" in text_of(client.get("/sign-in"))
    provider.claims["groups"] = ["staff", "on-call", "shop-leads", "privacy", "chess"]
    assert sign_on(client, next="/audit?q=x")["Location"] == "/audit?q=x"
    ana = user_of(client)
    assert (ana.name, ana.role) == ("ana", "operator")
    for right in ("approver", "memory"):
        assert [allowed(ana, right, Place(source)) for source in ("shop", "bank")] == [True, False]
    assert timedelta(hours=11) < Session.objects.get().expire_date - timezone.now() <= timedelta(hours=12)
    assert providers.CLIENT_SECRET not in json.dumps(audit.entries())


def test_a_role_lost_at_the_provider_is_lost_here_for_sessions_and_tokens_too(provider, client):
    provider.claims["groups"] = ["on-call", "shop-leads"]
    sign_on(client)
    token = {"Authorization": f"Bearer {accounts.issue('token', user_of(client), by=accounts.shell_user())}"}
    provider.claims["groups"] = ["staff"]
    sign_on()
    assert not allowed(user_of(client), "operator", Place("shop"))
    assert Client().get("/api/v1/forks", headers=token).status_code == 200
    provider.claims["groups"] = []
    assert "None of your groups" in text_of(sign_on())
    assert [client.get("/replays").status_code, Client().get("/api/v1/forks", headers=token).status_code] == [403, 403]

    grants.grant(user_of(client), "viewer", "bank", by=accounts.shell_user())
    assert sign_on().status_code == 302
    assert allowed(user_of(client), "viewer", Place("bank"))


def status_with(token):
    return Client().get("/api/v1/forks", headers={"Authorization": f"Bearer {token}"}).status_code


def test_a_token_works_only_while_the_provider_has_lately_vouched_for_its_owner(provider, client, bo):
    sign_on(client)
    theirs, local = (accounts.issue("token", user, by=accounts.shell_user()) for user in (user_of(client), bo))
    with patch("django.utils.timezone.now", return_value=timezone.now() + timedelta(hours=13)):
        assert [status_with(theirs), status_with(local)] == [401, 200]
        Client().get(urlsplit(accounts.sign_in_link(accounts.find_user("ana"), by=accounts.shell_user())).path)
        assert status_with(theirs) == 401
        sign_on()
        assert status_with(theirs) == 200
    with patch("django.utils.timezone.now", return_value=timezone.now() + timedelta(days=91)):
        sign_on()
        assert [status_with(theirs), status_with(local)] == [401, 401]


@pytest.mark.parametrize("note", [{"_claim_names": {"groups": "src1"}}, {"hasgroups": True}])
def test_groups_that_were_too_many_to_send_strip_no_role(provider, client, note):
    sign_on(client)
    provider.claims |= {"groups": None, **note}
    assert "too many groups" in text_of(sign_on(other := Client()))
    assert (user_of(other), user_of(client).role) == (None, "operator")


def test_a_provider_without_groups_gives_roles_by_domain_and_address(provider, configure):
    def role(issuer=provider.url, **claims):
        provider.claims = {"sub": str(claims) + issuer, **claims}
        with patch("agentdebug.sign_on.identities._GOOGLE", issuer):
            sign_on(client := Client())
        return user_of(client) and user_of(client).role

    table = provider.table().replace('group = "staff"', 'domain = "Example.com"')
    configure(table.replace('group = "on-call"', 'email = "lead@example.com"'))
    lead = {"email": "Lead@example.com", "email_verified": True}
    assert role(hd="example.com", **lead) == role("another", **lead) == "operator"
    assert role(hd="example.com", email="lead@example.com", email_verified=False) == "viewer"
    assert role(**lead) is role(hd="example.org") is role(groups=[""]) is None


def test_a_session_lasts_its_hours_even_after_a_one_time_link(provider, client):
    sign_on(client)
    (other := Client()).get(urlsplit(accounts.sign_in_link(user_of(client), by=accounts.shell_user())).path)
    assert user_of(other) == user_of(client)
    with pytest.raises(Conflict, match="through the provider"):
        accounts.sign_in_link(user_of(client), by=accounts.add_user("boss", "admin", None, by=accounts.shell_user()))
    assert max(browser.session.get_expiry_age() for browser in (client, other)) <= 12 * 3600


@pytest.mark.parametrize(("local", "offered"), [("Ana", "ana"), ("émile", "Émile"), ("boss", "Worker")])
def test_a_name_from_the_provider_never_passes_for_another_in_a_different_case(provider, client, local, offered):
    accounts.add_user(local, "admin", None, by=accounts.shell_user())
    provider.claims["preferred_username"] = offered
    sign_on(client)
    assert user_of(client).name == f"{offered}-2"
    with pytest.raises(BadInput, match="already a user"):
        accounts.add_user(f"{offered}-2".upper(), "viewer", None, by=accounts.shell_user())


def test_a_stranger_gets_no_account_and_a_disabled_user_no_session(provider, client):
    provider.claims["groups"] = ["chess"]
    assert (sign_on(client).status_code, User.objects.count()) == (403, 0)
    provider.claims["groups"] = None
    assert "did not send your groups" in text_of(sign_on(client))
    provider.claims["groups"] = ["staff"]
    sign_on()
    User.objects.update(is_active=False)
    assert ("disabled" in text_of(sign_on(client)), user_of(client)) == (True, None)


def test_users_are_told_apart_by_issuer_and_subject_alone(provider, configure):
    def signed_on(by, **claims):
        by.claims |= claims
        sign_on(client := Client())
        return user_of(client).name

    accounts.add_user("ana", "admin", None, by=accounts.shell_user())
    assert signed_on(provider) == "ana-2"
    assert signed_on(provider, preferred_username="married-name") == "ana-2"
    assert signed_on(provider, sub="u-2", preferred_username="ana-2") == "ana-2-2"
    assert signed_on(provider, sub="u-3", preferred_username="worker") == "worker-2"
    assert signed_on(provider, sub="u-4", preferred_username="root (shell)\0") == "root--shell--"
    with providers.provider() as other:
        configure(other.table())
        assert signed_on(other, sub="u-1") == "ana-3"
    assert User.objects.get(name="ana").role == "admin"


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"aud": "another-app"}, "aud"),
        ({"aud": ["dashboard", "another-app"], "azp": "another-app"}, "azp"),
        ({"iss": "https://other.example"}, "iss"),
        ({"nonce": "of another attempt"}, "nonce"),
        ({"nonce": None}, "nonce"),
        ({"exp": int(time.time()) - 600}, "expired"),
        ({"exp": None}, "exp"),
        ({"sub": ""}, "who you are"),
    ],
)
def test_a_wrong_claim_is_refused(provider, client, fault, named):
    provider.claims |= fault
    response = sign_on(client)
    assert (response.status_code, user_of(client), User.objects.count()) == (403, None, 0)
    assert named in text_of(response)
    assert named in audit.entries("user.sign_in_failed")[0]["reason"]


@pytest.mark.parametrize(
    "fault",
    [{"signing_key": providers.new_key()}, {"signing_key": None}, {"token": {"id_token": None}}, {"secret": "rotated"}],
    ids=["another key", "unsigned", "no token", "wrong client secret"],
)
def test_an_unproven_token_is_refused(provider, client, fault):
    vars(provider).update(fault)
    assert (sign_on(client).status_code, user_of(client)) == (403, None)


def test_a_callback_works_once_and_in_the_browser_that_started_it(provider, client):
    callback = callback_for(client, next="//elsewhere.example/")
    assert Client().get(callback).status_code == 403
    assert "Call us" not in text_of(client.get("/sign-in/oidc/callback?error=x&error_description=Call+us"))
    assert client.get(callback)["Location"] == "/"
    assert client.get(callback).status_code == 403


def test_a_provider_that_is_down_or_misnamed_is_explained(provider, client):
    callback = callback_for(client)
    provider.down = True
    assert [client.get(url).status_code for url in ("/sign-in/oidc", callback)] == [503, 503]
    provider.down, provider.metadata = False, {"issuer": "https://other.example"}
    assert client.get("/sign-in/oidc").status_code == 403


def test_the_ways_in_which_providers_differ(provider, configure):
    def role():
        User.objects.update(role="none")
        sign_on(client := Client())
        return user_of(client).role

    provider.claims["groups"] = "staff"
    assert role() == "viewer"
    provider.key = provider.signing_key = providers.new_key("second")
    provider.metadata = {"token_endpoint_auth_methods_supported": ["client_secret_post"]}
    provider.claims["groups"], provider.userinfo = None, {"groups": ["on-call"]}
    assert role() == "operator"
    provider.userinfo["sub"] = "someone else"
    assert sign_on().status_code == 403
    provider.claims |= {"realm": {"roles": ["staff"]}, "https://acme.example/groups": ["on-call"]}
    for name, expected in (("realm.roles", "viewer"), ("https://acme.example/groups", "operator")):
        configure(provider.table(f'groups_claim = "{name}"'))
        assert role() == expected
    provider.metadata, provider.secret = {}, ""
    configure(provider.table().replace('"${OIDC_SECRET}"', '""'))
    provider.claims["groups"] = ["staff"]
    assert role() == "viewer"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("http://127.0.0.1", "http://idp.example", "https://"),
        ('"viewer"', '"reader"', "reader"),
        ("group =", "grop =", "group"),
    ],
)
def test_a_wrong_table_is_named(provider, configure, old, new, message):
    configure(provider.table().replace(old, new))
    with pytest.raises(BadInput, match=message):
        config.config()


@pytest.fixture
def bo(db, settings):
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
    return accounts.add_user("bo", "viewer", PASSWORD, by=accounts.shell_user())


def attempt(password, name="bo", **meta):
    return Client().post("/sign-in", {"username": name, "password": password}, **meta).status_code


def test_no_password_gets_round_the_provider(provider, client, bo, configure):
    sign_on(client)
    assert "signs in through Acme" in text_of(
        client.post("/account", {"action": "set_password", "new_password1": PASSWORD, "new_password2": PASSWORD})
    )
    User.objects.filter(name="ana").update(password=bo.password)
    assert [attempt(PASSWORD, name) for name in ("ana", "bo")] == [200, 302]
    configure(provider.table("passwords = false"))
    assert (attempt(PASSWORD), "Password" in text_of(Client().get("/sign-in"))) == (200, False)


def test_guessing_is_throttled_by_name_and_address(bo):
    ours = {"HTTP_X_FORWARDED_FOR": "192.0.2.1"}
    assert [attempt("guess", **ours) for _ in range(4)] + [attempt(PASSWORD, **ours)] == [200] * 4 + [302]
    assert [attempt("guess", **ours) for _ in range(5)] + [attempt(PASSWORD, **ours)] == [200] * 4 + [429, 429]
    assert attempt(PASSWORD, HTTP_X_FORWARDED_FOR="192.0.2.99, 192.0.2.1") == 429
    assert attempt(PASSWORD, REMOTE_ADDR="192.0.2.1", HTTP_X_FORWARDED_FOR="192.0.2.99") == 429
    assert attempt(PASSWORD, HTTP_X_FORWARDED_FOR="192.0.2.2") == 302
    assert attempt("guess", "my-password-in-the-wrong-box", **ours) == 200
    assert "wrong-box" not in str(list(AccessAttempt.objects.values()))
    AccessAttempt.objects.update(attempt_time=timezone.now() - timedelta(minutes=16))
    assert attempt(PASSWORD, **ours) == 302


def test_one_ipv6_network_is_one_client(bo):
    assert [attempt("guess", REMOTE_ADDR=f"2001:db8::{n}") for n in range(1, 6)] == [200] * 4 + [429]
