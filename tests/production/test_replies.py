"""The API's schemas pass on what the builders give, however odd it is."""

import json
from datetime import timedelta

import msgspec
import pytest
from django.core.serializers.json import DjangoJSONEncoder
from django.utils import timezone

from agentdebug import config
from agentdebug.access import accounts
from checkpoints.production.models import Batch, Member, Repair, Resume
from checkpoints.production.repairs import lifecycle as repairs
from checkpoints.production.resumes import lifecycle as resumes
from tests.support.orders import Orders

ODD = "a\0b \ud800 "
VALUES = [None, 1, 1.0, 2**70, ODD, {ODD: [{"$float": "nan"}]}]
PLAN = {
    "head_id": ODD,
    "will_run": [ODD],
    "questions": [{"id": None, "node": ODD, "value": value, "schema": value, "line": ODD} for value in VALUES],
    "reasons": [{"verdict": "safe", "title": ODD, "text": ODD, "operation_id": None, "about": ""}],
    "effects": [{"id": "op", "tool": ODD, "node": None, "state": "unknown"}],
    "verdict": "safe",
    "context": {ODD: VALUES},
    "context_seal": "seal",
}
PLAN_OF_0_1_0 = {
    "head_id": "1",
    "will_run": ["charge"],
    "questions": [],
    "reasons": [{"verdict": "cannot_tell", "title": "There is no ledger", "text": "", "operation_id": None}],
    "verdict": "cannot_tell",
}
REHEARSAL = {
    "schema_errors": [{"path": ODD, "message": ODD, "new": True}],
    "invariants": [{"name": ODD, "before": None, "after": ODD}],
    "rewound": ["password", "Step 2"],  # masking takes this pair for a name and its secret
    "replaced": [],
    "overruled": [["task", ODD]],
    "breakpoints": [],
    "run": {"outcome": "failed", "nodes": [ODD], "stopped_at": None, "error": ODD},
}
OUR_KEYS = ["name", "message", "path", "title", "text", "node", "id", "step", "nodes", "context", "error", "state"]


def stored(model, **fields):
    fields = {"thread_id": "t", "state": "refused", "reason": ODD, "message": ODD, **fields}
    return model.objects.create(source="default", created_by=accounts.shell_user(), **fields)


def exactly(value):
    """Tells 1 from 1.0, which `==` does not."""
    return json.dumps(value, cls=DjangoJSONEncoder, sort_keys=True)


@pytest.fixture(params=[[], OUR_KEYS, ["preflight", "steps", "run", "invariants", "answers"]], ids=len)
def masking(request, monkeypatch):
    """A rule for the agent's fields also hides those of ours that have the same name."""
    rules = msgspec.structs.replace(config.config().masking, keys=request.param)
    monkeypatch.setattr(config.config(), "masking", rules)


def test_repairs_and_resumes_are_given_as_they_were_built(site, masking, tmp_path):
    orders = Orders(tmp_path)
    thread = orders.start("checkout", cents=0)
    site.serve(orders.url)
    edits = [{"kind": "changed", "path": [ODD], "label": ODD, "new": value} for value in VALUES]
    steps = [{"checkpoint_id": ODD, "step": None, "nodes": [ODD]}, {"checkpoint_id": "2", "step": 2, "nodes": []}]
    given = {"thread_id": thread, "answers": {ODD: VALUES}, "context": {ODD: 1}, "steps": steps}
    expected = {
        "repairs": [
            repairs.describe(Repair.find(stored(Repair, thread_id=thread, edits=edits, rehearsal=rehearsal).pk))
            for rehearsal in (REHEARSAL, {})
        ],
        "resumes": [
            resumes.describe(Resume.find(stored(Resume, **given, plan=plan).pk)) for plan in (PLAN, PLAN_OF_0_1_0, {})
        ],
    }
    report = site.api("report", id=thread)
    for plural, described in expected.items():
        assert exactly([site.get(f"/api/v1/{plural}/{each['id']}").json() for each in described]) == exactly(described)
        assert exactly(report[plural]) == exactly(described)
        assert [item["reason"] for item in site.get(f"/api/v1/{plural}").json()] == [ODD] * len(described)


@pytest.mark.full
def test_a_masking_rule_for_any_key_of_a_reply_breaks_no_reply(site, tmp_path, monkeypatch):
    orders = Orders(tmp_path)
    thread = orders.start("checkout", cents=0)
    site.serve(orders.url)
    stored(Repair, thread_id=thread, rehearsal=REHEARSAL)
    stored(Resume, thread_id=thread, plan=PLAN, steps=[{"checkpoint_id": "2", "step": 2, "nodes": []}])
    routes = ["report", "thread", "history", "preflight", "diff"]
    keys = set()
    json.loads(exactly([site.api(route, id=thread) for route in routes]), object_hook=keys.update)
    assert {"evidence", "will_run", "tasks"} <= keys
    for key in sorted(keys):
        monkeypatch.setattr(config.config(), "masking", msgspec.structs.replace(config.config().masking, keys=[key]))
        for route in routes:
            site.api(route, expect=200, id=thread)


def test_a_key_that_does_not_apply_is_left_out(site, tmp_path):
    orders = Orders(tmp_path)
    thread = orders.start("checkout", cents=0)
    site.serve(orders.url)
    batch = stored(Batch, thread_id="", action="repair", per_minute=30, request={"set": {"cents": VALUES}})
    Member.objects.create(batch=batch, thread_id=ODD, head_id="", left_out=ODD)
    reply = site.get(f"/api/v1/batches/{batch.pk}").json()
    assert exactly(reply["request"]) == exactly({"set": {"cents": VALUES}})
    assert reply["threads"] == [{"thread_id": ODD, "state": "left_out", "message": ODD, "repair": None}]
    assert site.api("quarantine", id=thread) == {"quarantined": False}
    assert set(site.api("preflight", id=thread)) == set(PLAN) - {"context", "context_seal"}


def test_a_list_shows_no_overdue_proposal_as_open(site):
    stored(Repair, state="proposed", expires_at=timezone.now() - timedelta(seconds=1))
    assert [repair["state"] for repair in site.get("/api/v1/repairs").json()] == ["expired"]
