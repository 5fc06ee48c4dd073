"""Sign-in, roles and the audit log."""

import hmac
import json
import re
from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from agentdebug.access import accounts, audit
from agentdebug.access.models import AuditEntry, AuditHead, Credential, Grant
from tests.support.orders import PROJECT, Orders
from tests.support.site import text_of
from tests.support.stores import FIXTURES, copy_of


def test_a_viewer_can_change_and_reveal_nothing(site, tmp_path):
    orders = Orders(tmp_path)
    thread = orders.start("checkout", cents=0)
    site.serve(orders.url, project=str(PROJECT), allow_writes=True)
    site.sign_in("viewer")
    named = {"source": "default", "thread_id": thread}
    for path, body in [
        ("forks", named),
        ("repairs", {**named, "set": {"cents": 1}, "reason": "x"}),
        ("resumes", named),
        ("inbox/1/mute", {}),
        ("sources/default/operations/1/settle", {"outcome": "failed", "evidence": "x"}),
    ]:
        assert site.client.post(f"/api/v1/{path}", body, "application/json").status_code == 403
    for path in ("forks", "repairs", "resumes"):
        assert site.client.post(f"/{path}/new?source=default&id={thread}").status_code == 403
    site.api("state", 403, id=thread, reveal=True)
    assert [entry["actor"] for entry in audit.entries("denied")] == ["viewer"] * 9


def test_a_read_only_source_takes_no_repair(site, tmp_path):
    orders = Orders(tmp_path)
    body = {"source": "default", "thread_id": orders.start("checkout", cents=0), "set": {"cents": 1}, "reason": "x"}
    site.serve(orders.url, project=str(PROJECT))
    refusal = site.client.post("/api/v1/repairs", body, "application/json")
    assert (refusal.status_code, "--allow-writes" in refusal.json()["detail"]) == (409, True)


def test_a_link_works_once_and_for_a_day(db):
    admin = accounts.shell_user()
    link = accounts.sign_in_link(admin, by=admin)
    assert [Client().get(link).status_code for _ in range(2)] == [302, 403]
    link = accounts.sign_in_link(admin, by=admin)
    Credential.objects.update(expires_at=timezone.now() - timedelta(seconds=1))
    assert Client().get(link).status_code == 403


def test_users_are_switched_in_the_demo_alone(site):
    assert site.client.post("/demo/switch").status_code == 404
    token = accounts.issue("token", accounts.demo_user("approver"), by=accounts.shell_user())
    assert Client().get("/api/v1/sources", HTTP_AUTHORIZATION=f"Bearer {token}").status_code == 401


@pytest.mark.parametrize(
    ("tamper", "problem"),
    [
        (lambda entry: entry.update(body='{"actor": "someone else"}'), "Entry 2 has been altered."),
        (lambda entry: entry.update(actor="someone else"), "Entry 2 has been altered."),
        (lambda entry: entry.delete(), "Entry 2 is missing."),
    ],
)
def test_the_audit_log_shows_tampering(db, tamper, problem):
    for number in range(3):
        audit.record("ana", "thing.done", number=number, thread_id="nul\0", note="password=hunter2")
    assert audit.verify().problem is None
    assert "hunter2" not in json.dumps(audit.entries())
    tamper(AuditEntry.objects.filter(seq=2))
    assert audit.verify().problem == problem


def test_a_cut_tail_shows_against_the_head_or_an_anchor(db):
    for number in range(3):
        audit.record("ana", "thing.done", number=number)
    anchor, second = audit.anchor(), AuditEntry.objects.get(seq=2)
    AuditHead.objects.update(seq=2, mac=second.mac)
    assert audit.verify().problem == "Entry 3 lies beyond the head, which was set back."
    AuditEntry.objects.filter(seq=3).delete()
    assert (audit.verify().problem, audit.verify(anchor).problem) == (
        None,
        "The log no longer holds the anchor's entry.",
    )


def test_the_log_is_searched_and_its_export_verifies_elsewhere(site, settings):
    audit.record("ana", "repair.applied", source="shop", thread_id="t-1", reason="Wrong currency")
    audit.record("bo", "repair.rejected", source="bank", thread_id="t-2")

    def found(**query):
        return [entry["actor"] for entry in site.get("/api/v1/audit", **query).json()]

    assert (found(q="wrong curr"), found(source="bank"), found(action="repair.", since="1h")) == (
        ["ana"],
        ["bo"],
        ["bo", "ana"],
    )
    assert found(until="1h") == []
    assert "must be an age" in text_of(site.get("/audit", 400, since="yesterday"))

    previous = ""
    for entry in map(json.loads, b"".join(site.get("/audit/export").streaming_content).splitlines()):
        signed = f"{entry['seq']}\n{previous}\n{entry['signed']}".encode()
        previous = hmac.new(settings.AUDIT_KEY.encode(), signed, "sha256").hexdigest()
        assert previous == entry["mac"]
    assert (entry["actor"], found()[0]) == ("bo", "admin")


def test_an_administrator_manages_users_grants_and_tokens_on_their_pages(site, tmp_path):
    orders = Orders(tmp_path)
    mine, other = orders.start("checkout", cents=0), orders.start("checkout", cents=0)
    site.serve(orders.url)
    page = site.client.post("/users", {"action": "add", "name": "cy", "role": "none"}).url
    token = re.search(r"adb_[\w-]+", text_of(site.client.post(page, {"action": "token"})))[0]

    def answers():
        ask = Client(HTTP_AUTHORIZATION=f"Bearer {token}").get
        return [ask("/api/v1/sources/default/thread", {"id": thread}).status_code for thread in (mine, other)]

    assert answers() == [403, 403]
    grant = {"action": "grant", "granted": "viewer", "source": "default"}
    assert "name=value" in text_of(site.client.post(page, {**grant, "metadata": "acme"}))
    site.client.post(page, {**grant, "thread_id": mine})
    assert (answers(), "in 8 h" in text_of(site.client.get(page))) == ([200, 403], True)
    site.client.post(page, grant)
    assert answers() == [200, 200]
    site.client.post(page, {"action": "revoke_grant", "id": Grant.objects.latest("pk").pk})
    assert answers() == [200, 403]
    site.client.post(page, {"action": "change", "role": "viewer"})  # and no longer active
    assert answers() == [401, 401]
    site.client.post(page, {"action": "change", "role": "viewer", "active": "on"})
    assert answers() == [200, 200]
    site.client.post(page, {"action": "revoke_token", "id": Credential.objects.latest("pk").pk})
    assert answers() == [401, 401]
    assert site.client.post("/user?person=admin", {"action": "change", "role": "none"}).status_code == 409


def test_an_encrypted_store_opens_with_its_key_and_its_text_is_not_indexed(site, tmp_path, monkeypatch):
    folder = FIXTURES / "corpus/py-1.3.6-encrypted-sqlite"
    site.serve(store := copy_of(folder, tmp_path))
    threads = [thread["thread_id"] for thread in site.api("threads")["threads"]]
    assert all("Set LANGGRAPH_AES_KEY" in site.thread(thread) for thread in threads)

    monkeypatch.setenv("LANGGRAPH_AES_KEY", json.loads((folder / "expected.json").read_text())["aes_key"])
    site.serve(store)
    states = {thread: json.dumps(site.api("state", id=thread)["value"]) for thread in threads}
    thread, word = next(
        (t, found[1]) for t, state in states.items() if (found := re.search(r'"content": "(\w{4,})', state))
    )
    assert word in site.thread(thread, tab="conversation")
    assert site.api("threads", q=word)["threads"] == []
    assert word not in text_of(site.get("/sources/default/threads"))
