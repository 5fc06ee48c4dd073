"""The forms of the pages for users, and the replies about them."""

import pytest

from agentdebug.access import accounts, audit
from agentdebug.access.models import Credential, Grant, User
from tests.support.stores import FIXTURES, copy_of

PAGE = "/user?person=cy"


@pytest.fixture
def served(site, tmp_path):
    site.serve(copy_of(FIXTURES / "incidents/router-raised", tmp_path))
    accounts.add_user("cy", "none", None, by=accounts.shell_user())
    return site


@pytest.mark.parametrize("page", [PAGE, "/account", "/users"])
def test_a_post_without_a_known_action_is_refused(served, page):
    typed = {"id": Credential.objects.get().pk, "name": "di", "role": "viewer"}
    before = audit.anchor()
    assert [served.client.post(page, {**typed, **more}).status_code for more in ({}, {"action": "x"})] == [400, 400]
    assert audit.anchor() == before


def test_a_refused_grant_is_marked_and_keeps_what_was_typed(served):
    assert '<option value="default" selected>' in served.client.get(PAGE).content.decode()
    typed = {"granted": "operator", "source": "", "metadata": "acme", "permissions": "memory", "lasts": "long"}
    page = served.client.post(PAGE, {"action": "grant", **typed})
    assert (page.status_code, page.context["grant_form"].errors.keys()) == (400, {"metadata", "lasts"})
    for part in ('"operator" selected', 'value="" selected', "acme</textarea>", '_1" checked', 'value="long"'):
        assert part in page.content.decode()
    assert not Grant.objects.exists()


def test_a_taken_name_is_refused_at_its_field(served):
    page = served.client.post("/users", {"action": "add", "name": "cy", "role": "admin"})
    assert (page.status_code, list(page.context["form"].errors)) == (400, ["name"])
    assert User.objects.get(name="cy").role == "none"


def test_an_audit_entry_keeps_the_keys_of_its_action(served):
    audit.record("worker", "fork.created", thread_id="\ud800\0", id=1, share=1.0, fakes={"a": [None]}, copy="x")
    (entry,) = served.get("/api/v1/audit", limit=1).json()
    assert repr(entry) == repr(audit.entries(limit=1)[0])
