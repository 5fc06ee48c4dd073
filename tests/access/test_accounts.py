"""Names that differ only in case, links that no longer work, and users who have no role."""

import re
import subprocess
import sys

import pytest
from django.contrib.auth import get_user
from django.test import Client

from agentdebug.access import accounts
from agentdebug.access.models import Grant
from agentdebug.core.errors import BadInput, NotFound
from tests.support.dashboard import Installation
from tests.support.site import text_of
from tests.support.stores import FIXTURES, copy_of

EARLIER_PAIR = """
import django; django.setup()
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
earlier = MigrationExecutor(connection).migrate([("access", "0006_choices")])
for name in ("vera", "Vera"):
    earlier.apps.get_model("access", "User").objects.create(name=name, role="viewer", password="!")
"""


def add(name, role="viewer"):
    return accounts.add_user(name, role, None, by=accounts.shell_user())


def link_for(user):
    return accounts.sign_in_link(user, by=accounts.shell_user())


@pytest.mark.parametrize(("first", "second"), [("vera", "Vera"), ("Émile", "éMILE"), ("vera", "\uff56era")])
def test_names_must_differ_in_more_than_case(db, first, second):
    add(first)
    with pytest.raises(BadInput, match=f"already a user '{first}', and names must differ"):
        add(second)
    with pytest.raises(NotFound, match=f"Did you mean '{first}'"):
        accounts.find_user(second)


@pytest.mark.parametrize("name", ["worker", "Worker", "anonymous"])
def test_nobody_takes_a_name_of_the_audit_log(db, name):
    with pytest.raises(BadInput, match="the audit log uses that name"):
        add(name)


@pytest.mark.full
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_pair_from_an_earlier_release_migrates_and_stays_two_users(database, request, tmp_path):
    own = {"AGENTDEBUG_DATABASE_URL": request.getfixturevalue("postgres").create()} if database == "postgres" else {}
    installation = Installation(tmp_path, **own)
    env = {**installation.env, "DJANGO_SETTINGS_MODULE": "agentdebug.settings"}
    subprocess.run([sys.executable, "-c", EARLIER_PAIR], env=env, check=True)
    installation.run("migrate")
    installation.run("user", "change", "Vera", "--role", "operator")
    assert "already a user 'vera'" in installation.run("user", "add", "VERA", "--role", "viewer", status=2).stderr
    with installation.serving("serve", copy_of(FIXTURES / "incidents/tool-loop", tmp_path)) as dashboard:
        for name, role in (("vera", "viewer"), ("Vera", "operator")):
            page = dashboard.session(name).get(f"{dashboard.url}/account")
            assert f"{name} {role}" in text_of(page)


def test_a_used_link_says_who_is_still_signed_in(db, client):
    own, other = link_for(add("ana")), link_for(add("ben"))
    assert [client.get(own).status_code for _ in range(2)] == [302, 302]
    Client().get(other)
    refused = client.get(other)
    assert (refused.status_code, get_user(client).name) == (403, "ana")
    assert "has been used" in text_of(refused) and "You are still signed in as ana." in text_of(refused)
    assert "Go to the inbox" not in text_of(Client().get(other))


def test_a_user_with_no_role_is_told_whom_to_ask_and_offered_no_page_that_refuses_them(db, client):
    user = add("newcomer", "none")
    assert client.get(link_for(user))["Location"] == "/account"
    for path, status in (("/account", 200), ("/", 403)):
        page = client.get(path)
        assert page.status_code == status
        assert "until an administrator gives newcomer a role or a grant" in text_of(page)
        assert set(re.findall(r'<a [^>]*href="(/[^"]*)"', page.content.decode())) == {"/account"}
    Grant.objects.create(user=user, role="viewer", source="")
    page = text_of(client.get("/account"))
    assert "Inbox" in page and "until an administrator" not in page
