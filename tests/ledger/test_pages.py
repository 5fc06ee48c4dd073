"""The forms of the ledger's pages, and the schemas of its API."""

import json
import sqlite3
from contextlib import closing
from unittest.mock import patch

import msgspec
import pytest

from agentdebug import config
from agentdebug.access import places
from agentdebug.sdk import holds, tables
from agentdebug.sdk.storage import Storage
from ledger import operations
from ledger.models import Settlement
from tests.support.orders import Orders
from tests.support.site import text_of


@pytest.fixture
def orders(site, tmp_path):
    """Has one thread, with one operation whose outcome is unknown."""
    made = Orders(tmp_path)
    made.start("payroll", cents=13)
    site.serve(made.url, allow_writes=True)
    return made


def hold_a_call(orders, operation):
    with Storage(orders.url).transaction("hold") as session:
        place = tables.Site(operation["thread_id"])
        return holds.ensure(session, "s", "place", "It differs.", "wire", "{}", json.dumps([operation["id"]]), place)


def page_of(call_id):
    return f"/sources/default/ledger/{call_id}"


def test_a_refused_settlement_shows_its_error_at_the_field_and_keeps_what_was_typed(site, orders):
    (operation,) = site.api("operations")
    typed = {"action": "settle", "outcome": "confirmed", "result": "w_1", "evidence": "the bank"}
    for wrong in ({"outcome": ""}, {"result": ""}, {"result": "{w_1"}, {"evidence": " "}):
        refused = site.client.post(page_of(operation["id"]), typed | wrong)
        assert (refused.status_code, refused.context["form"].errors.keys()) == (400, wrong.keys())
        assert f'id="id_{min(wrong)}_error"' in refused.text
        assert "evidence" in wrong or "the bank</textarea>" in refused.text
    refused = site.client.post(page_of(operation["id"]), {"action": "compensate", "reason": "a mistake"})
    assert (refused.status_code, "Only a confirmed operation" in text_of(refused)) == (409, True)
    assert not Settlement.objects.exists()
    assert site.client.post(page_of(operation["id"]), typed).status_code == 302
    assert list(Settlement.objects.values_list("state", "result", "reason")) == [("queued", "w_1", "the bank")]


def test_a_proposal_is_rejected_only_by_its_button(site, orders):
    page = page_of(hold_a_call(orders, site.api("operations")[0]))
    assert site.client.post(page, {"action": "decide", "decision": "new", "evidence": "a bonus"}).status_code == 302
    named = {"settlement": Settlement.objects.get().pk}
    for unclear in (named, {**named, "action": "other"}, {"action": "reject"}):
        assert (site.client.post(page, unclear).status_code, Settlement.objects.get().state) == (400, "proposed")
    assert site.client.post(page, {**named, "action": "reject"}).status_code == 302
    assert Settlement.objects.get().state == "rejected"


def test_a_list_reads_each_threads_secrets_once_and_keeps_each_calls_own_apart(site, orders):
    (first,) = operations.search(site.store.config, "", "", 0, 9)
    texts = ({"password": "hunter2-x", "note": "hunter2-x"}, {"note": "hunter2-x or of-the-thread"})
    calls = [tables.Operation(**{**vars(first), "arguments": json.dumps(text)}) for text in texts]
    with patch.object(places, "secrets_of", return_value={"of-the-thread"}) as secrets_of:
        own, other = (found["arguments"]["note"] for found in operations.describe_all("default", calls))
    assert (secrets_of.call_count, "hunter2" in own, "hunter2" in other, "thread" in other) == (1, False, True, False)


@pytest.mark.parametrize("masked", [[], ["reason", "tool", "node", "error", "attempts", "deadline", "id"]])
def test_the_schemas_pass_odd_values_on_unchanged(masked, site, orders):
    hold_a_call(orders, listed := site.api("operations")[0])
    with closing(sqlite3.connect(orders.url)) as db, db:
        arguments = json.dumps({"half \ud800": ["\udfff", 1, 1.0, 10**40, float("nan")], "$float": None})
        db.execute(f"UPDATE {tables.OPERATIONS} SET arguments = ?, error = ?", [arguments, "nul \0"])
    rules = msgspec.structs.replace(config.config().masking, keys=masked)
    with patch("agentdebug.masking.config", return_value=msgspec.structs.replace(config.config(), masking=rules)):
        operation, attempts = operations.find(site.store.config, listed["id"])
        for route, built in (
            ("operations", [operations.describe("default", operation)]),
            (f"operations/{operation.id}", operations.describe("default", operation, attempts)),
            ("holds", operations.describe_all("default", operations.open_holds(site.store.config))),
        ):
            assert json.dumps(site.api(route), sort_keys=True) == json.dumps(built, sort_keys=True)
        assert (site.api("holds")[0]["reason"] == {"$masked": True}) == bool(masked)
