"""Every route under every role. A new one fails here until it has a rule that this table agrees with."""

import json
import re
from urllib.parse import urlencode

import pytest
import requests
from django.test import Client

from agentdebug.access import accounts, attempts, audit
from agentdebug.access.models import AuditEntry, includes
from agentdebug.api import api
from tests.support.dashboard import Installation
from tests.support.orders import PROJECT, Orders
from tests.support.routes import routes
from tests.support.servers import wait_for
from tests.support.site import text_of
from tests.support.team import person, reached

# The first that matches. Stated here again, so that weakening a rule takes a change in two places.
RULES = [
    (r"\w+ /(healthz|metrics|mcp|sign-in.*)", "public"),
    (r"\w+ (/api/v1)?/(sign-out|account|repairs/waiting|tokens/.*/revoke)", "none"),
    (r"\w+ (/api/v1)?/(users?|tokens|grants)\b.*|post /api/v1/sources/.*/fence", "admin"),
    (r"\w+ (/api/v1)?/sources/.*/memory\b.*", "memory"),
    (r"\w+ /sources/.*/reveal", "reveal"),
    (r"post /api/v1/.*/approve", "approver"),
    (r"(post|put|delete) /api/v1/.*", "operator"),
    (r"\w+ /((repairs|forks|batches|bisections)/new|forks/export|drafts.*|groups/.*/mute)", "operator"),
    (r"\w+ /sources/.*/(mark|quarantine|retention/thread)", "operator"),
    (r"get /api/v1/.*|\w+ /(?!api/).*", "viewer"),
]


def send(client, route):
    query = urlencode({"source": "default", "id": "1", **route.query})
    if route.pattern.startswith("/api/"):
        return client.generic(
            route.method.upper(), f"{route.path()}?{query}", json.dumps(route.body), "application/json"
        )
    return getattr(client, route.method)(f"{route.path()}?{query}")


def test_every_route_has_the_rule_that_it_should():
    found = {f"{route.method} {route.pattern}": route.right for route in routes()}
    assert len(found) > 150
    assert found == {name: next(right for rule, right in RULES if re.fullmatch(rule, name)) for name in found}
    hidden = [op for _, router in api._routers for view in router.path_operations.values() for op in view.operations]
    assert all(operation.include_in_schema for operation in hidden)


def test_every_route_needs_sign_in(db):
    for route in routes():
        if route.right != "public":
            assert send(Client(), route).status_code == (401 if route.pattern.startswith("/api/") else 302), route
    assert (Client().get("/healthz").status_code, Client().get("/metrics").status_code) == (200, 401)


@pytest.mark.parametrize("role", ["none", "viewer", "operator", "approver"])
def test_a_role_is_refused_wherever_it_is_too_low_and_each_denial_is_audited(site, tmp_path, role):
    site.serve(Orders(tmp_path).url, project=str(PROJECT), allow_writes=True)
    site.sign_in(role)
    for route in (route for route in routes() if route.right != "public" and route.pattern != "/sign-out"):
        before = AuditEntry.objects.count()
        status = (response := send(site.client, route)).status_code
        done = list(AuditEntry.objects.filter(seq__gt=before).values_list("action", flat=True))
        if not includes(role, route.right):
            assert (status, done) == (403, ["denied"]), route
            (denial,) = audit.entries(limit=1)
            assert denial["attempt"] != attempts.UNNAMED, f"Name the view of {route.pattern} in access/attempts.py."
            assert (denial["url"], "/" in denial["attempt"]) == (route.path(), False)
            assert f" to {denial['attempt']}, and {role} has" in text_of(response), route
        elif route.method == "get" and "download" not in route.pattern:
            assert status != 403, route
        elif role == "viewer":  # a page that it may open, and whose buttons it may not press
            assert set(done) <= {"denied", "audit.exported"}, route
        assert status < 500, route
    assert accounts.find_user(role).role == role


MASKING = """
[masking]
keys = ["passport", "customer.name"]
patterns = ['CUST-\\d+']
personal = ["email"]
"""
PERSONAL = {"name": "Zebulon", "passport": "P9988776", "note": "CUST-424242 wrote from zq@example.org of P9988776"}
HIDDEN = ("zebulon", "p9988776", "424242", "zq@example")
TABS = ("changes", "conversation", "state", "tasks", "operations", "raw", "history", "origin", "why")


@pytest.fixture(scope="module")
def tenants(tmp_path_factory):
    """A thread of each of two tenants. The second has one of every record."""
    folder = tmp_path_factory.mktemp("tenants")
    orders, threads = Orders(folder), {}
    for tenant in ("acme", "globex"):
        threads[tenant] = f"payroll-{tenant}"
        with orders.graph(threads[tenant]) as (graph, config), pytest.raises(ValueError, match="payslip"):
            values = {"order": f"{tenant} CUST-424242 P9988776", "cents": 5, "customer": {**PERSONAL, "firm": tenant}}
            graph.invoke(values, {**config, "metadata": {**config["metadata"], "tenant": tenant}})
    file = folder / "agentdebug.toml"
    orders.config_file()
    file.write_text(file.read_text() + MASKING)
    with Installation(folder).serving("serve") as dashboard:
        admin, place = dashboard.indexed().api("admin"), {"thread_id": threads["globex"]}
        fork = admin.create("forks", **place, set={"cents": 6})
        assert admin.create("repairs", **place, set={"customer.name": "Zebulon B"}, reason="globex, for zq@example.org")
        assert admin.create("resumes", **place)["state"] == "proposed"
        admin.create("replays")
        asked = {
            "action": "repair",
            "reason": "globex",
            "thread_ids": [threads["globex"]],
            "set": {"customer.passport": "P9988776-2"},
        }
        reached(
            admin, "batches", admin.post("batches", 201, source="default", **asked, include_uncertain=True), "proposed"
        )
        for path in ("quarantines", "retention-holds", "erasures"):
            admin.post(path, 201, source="default", **place, reason="globex")
        (operation,) = admin.get("sources/default/operations", q=threads["globex"])
        yield dashboard, orders, threads, {"fork_id": fork["id"], "operation_id": operation["id"]}


def everything_seen_by(dashboard, who, thread, named):
    """The status and text of each page and read, asked about this thread and about its fork."""
    session = requests.Session()
    session.get(dashboard.api("admin").post(f"users/{who.name}/link", 201)["link"])
    session.headers["Authorization"] = f"Bearer {who.token}"
    asking = {"path": "customer", "value_of": "customer", "group": 1, "like": 1}
    for route in (route for route in routes() if route.method == "get" and not route.pattern.startswith("/sign-in")):
        for source, id_ in (("default", thread), ("sandbox", named["fork_id"])):
            tabs = [{"tab": tab} for tab in TABS] if route.pattern.endswith(">/thread") else []
            for more in [{}, asking, {"fork": named["fork_id"]}, {"q": "wrote"}, *({**asking, **tab} for tab in tabs)]:
                query = {**route.query, "source": source, "id": id_, **more}
                for headers in ({}, {"HX-Request": "true"})[: 1 + (more is asking)]:
                    response = session.get(
                        dashboard.url + route.path(source=source, **named), params=query, headers=headers
                    )
                    assert response.status_code < 500, response.url
                    yield response.url, response.status_code, response.text.lower()


@pytest.mark.full
def test_masking_holds_in_every_page_and_reply_until_a_value_is_revealed(tenants):
    dashboard, _, threads, named = tenants
    admin, thread = person(dashboard, "admin"), threads["globex"]
    seen = list(everything_seen_by(dashboard, admin, thread, named))
    assert [(url, word) for url, _, text in seen for word in HIDDEN if word in text] == []
    assert sum("masked" in text for _, _, text in seen) > 40
    for word in ("Zebulon", "P9988776", "424242"):
        assert admin.get("sources/default/threads", q=word)["threads"] == []
        assert admin.get("sources/default/search", id=thread, q=word)["hits"] == []
    assert not any(word in dashboard.installation.run("audit", "export").stdout.lower() for word in HIDDEN)

    revealer = person(dashboard, "viewer", source="default", thread_id=thread, permissions=["reveal"])
    asked = {"path": "customer.name", "reveal": True}
    assert revealer.get("sources/default/state", id=thread, **asked)["value"] == "Zebulon"
    revealer.get("sources/default/state", 403, id=threads["acme"], **asked)
    person(dashboard, "approver").get("sources/default/state", 403, id=thread, **asked)
    assert [(e["actor"], e["path"]) for e in admin.get("audit", action="thread.revealed")] == [
        (revealer.name, "customer.name")
    ]


@pytest.mark.full
def test_a_grant_on_one_tenant_shows_nothing_of_another_and_expires(tenants):
    dashboard, orders, threads, named = tenants
    theirs = person(dashboard, "approver", source="default", metadata={"tenant": "acme"})
    for thread in threads.values():
        seen = everything_seen_by(dashboard, theirs, thread, named)
        # A page may repeat the id that it was asked for.
        assert [
            url for url, _, text in seen if "globex" in text.replace(thread if "globex" in thread else "\0", "")
        ] == []
    assert [t["thread_id"] for t in theirs.get("sources/default/threads")["threads"]] == [threads["acme"]]
    theirs.get("sources/default/diff", 403, id=threads["acme"], other=threads["globex"])
    theirs.post("repairs/1/approve", 403, digest="x")
    theirs.post("repairs", 403, source="default", thread_id=threads["globex"], set={"cents": 1}, reason="x")

    # What is masked goes through the editor, and stays what it was.
    shown = theirs.get("sources/default/state", id=threads["acme"], path="customer")["value"]
    repair = theirs.create(
        "repairs", thread_id=threads["acme"], set={"customer": {**shown, "firm": "ACME"}}, reason="x"
    )
    person(dashboard, "approver", source="default").approve("repairs", repair)
    assert orders.state(threads["acme"]).values["customer"] == {**PERSONAL, "firm": "ACME"}
    assert [found["id"] for found in theirs.get("repairs")] == [repair["id"]]

    brief = person(dashboard, "viewer", source="default", thread_id=threads["acme"], lasts="0m")
    wait_for(lambda: brief.request("GET", "sources/default/thread", params={"id": threads["acme"]}).status_code == 403)
