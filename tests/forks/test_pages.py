"""The forms of the sandbox's pages, and the schemas of its API."""

import json

import pytest
from django.core.serializers.json import DjangoJSONEncoder

from agentdebug.config import LiveConfig
from agentdebug.runs import queue
from checkpoints.forks import lifecycle
from checkpoints.forks.inputs.stored_rows import packed
from checkpoints.forks.models import FakeSet, Fork, Replay, StepDetail
from checkpoints.forks.replays import lifecycle as replays
from checkpoints.history.storage.rows import Blob
from tests.support.site import text_of

NEW = "/forks/new?source=default&id=t&at=0"
FAKE = {"tool": "refund", "when": "", "kind": "result", "result": "paid", "new_names": "on"}
MASKED = {"$masked": True}


@pytest.fixture
def source(workshop):
    """A thread of one step. No test here runs its forks."""
    return workshop.write("def work(state):\n    return {'result': 1}\ngraph = chain(work)").record().source


@pytest.fixture
def fork(site, source):
    assert site.client.post(NEW, {"action": "run"}).status_code == 302
    return Fork.objects.get()


def change(fork, **fields):
    Fork.objects.filter(pk=fork.pk).update(**fields)
    fork.refresh_from_db()


def ask(kind, content):
    return {"kind": kind, "key": kind, "node": "work", "name": "refund", "content": packed(content)}


def as_json(value):
    return Blob("json", json.dumps(value).encode())


def errors_of(response):
    return {name: errors[0] for name, errors in response.context["form"].errors.items()}


def test_a_refused_fork_shows_each_error_at_its_field_and_keeps_what_was_typed(site, source):
    typed = {"action": "run", "path": "text", "value": "unquoted", **FAKE, "when": "{", "base": "/etc", "context": "[]"}
    refused = site.client.post(NEW, {**typed, "follow": "on", "as_node": "work", "save_as": "mine"})
    assert (refused.status_code, errors_of(refused).keys()) == (400, {"value", "result", "base", "context"})
    for name in errors_of(refused):
        assert f'id="id_{name}_error"' in refused.text
    for kept in (">unquoted<", 'value="refund"', 'value="/etc"', "[]</textarea>", 'value="work"', 'value="mine"'):
        assert kept in refused.text
    badly_named = site.client.post(NEW, {"action": "run", **FAKE, "save_as": "!"})
    assert (badly_named.status_code, list(errors_of(badly_named))) == (400, ["save_as"])
    assert "names no action that this page has" in text_of(site.client.post(NEW, FAKE))
    assert not (Fork.objects.exists() or FakeSet.objects.exists())


def test_a_saved_set_is_filled_in_and_starts_nothing(site, source):
    typed = {"action": "pause", **FAKE, "save_as": "mine", "temperature": "hidden, so not read"}
    assert site.client.post(NEW, typed).status_code == 302
    assert list(Fork.objects.values_list("until", "fakes", "live")) == [("^", {"refund": "paid"}, None)]
    filled = site.client.post(NEW, {"use_set": "mine", **FAKE, "tool": "notify", "context": "{half"})
    assert (filled.status_code, [row.tool for row in filled.context["fakes"]]) == (200, ["notify", "refund"])
    assert "{half" in filled.text
    assert Fork.objects.count() == 1


def test_a_saved_set_is_lost_only_by_asking_for_it(site, source):
    def save(**typed):
        response = site.client.post(NEW, {"action": "pause", **FAKE, "save_as": "mine", **typed})
        return response.status_code, FakeSet.objects.get().fakes["refund"]

    assert [save(), save()] == [(302, "paid")] * 2
    assert save(result="other") == (409, "paid")
    assert save(tool="", result="", replace="on") == (400, "paid")
    assert save(result="other", replace="on", path="text.deep", value="1") == (400, "paid")
    assert save(result="other", replace="on") == (302, "other")
    again = site.client.post(NEW, {"use_set": "mine", **FAKE, "result": '"other"'})
    assert [row.tool for row in again.context["fakes"]] == ["refund"]


def test_the_choices_for_a_live_model_are_checked_and_stored(site, workshop, source):
    workshop.sandbox.live = LiveConfig(workshop.provider.url, "the-key")
    allowed = workshop.source.sandbox.live.max_calls
    assert f'name="max_calls" value="{allowed}"' in site.client.get(NEW).text
    typed = {"action": "run", "live": "on", "prompt": " Be brief. ", "temperature": "0"}
    refused = site.client.post(NEW, {**typed, "temperature": "nan"})
    assert (refused.status_code, "The temperature must be a number." in text_of(refused)) == (400, True)
    assert site.client.post(NEW, typed).status_code == 302
    assert Fork.objects.get().live == {"prompt": "Be brief.", "temperature": 0, "max_calls": allowed}


def test_a_fork_is_steered_only_by_a_named_action(site, fork):
    queue.cancel("fork", fork.pk)
    change(fork, state="needs_answer", asks=[ask("tool", as_json({"request": {}, "hint": None, "exact": None}))])
    page = f"/sources/sandbox/thread?id={fork.pk}"
    for typed, field in (
        ({"answer-tool": "paid"}, "action"),
        ({"action": "continue", "answer-tool": "{paid"}, "answer-tool"),
        ({"action": "to_node", "answer-tool": "paid"}, "node"),
        ({"action": "continue", "answer-tool": "paid", "answer-earlier": "paid"}, "__all__"),
    ):
        refused = site.client.post(page, typed)
        assert (refused.status_code, list(errors_of(refused))) == (400, [field])
        assert "paid</textarea>" in refused.text
    assert site.client.post(page, {"action": "step", "answer-tool": "null"}).status_code == 302
    assert list(Fork.objects.values_list("state", "answers", "until")) == [("queued", {"tool": None}, "*")]

    refused = site.client.post(f"/forks/export?id={fork.pk}", {"outcome": "finished", "path": "text", "value": "1"})
    assert (refused.status_code, "still running" in text_of(refused), ">1<" in refused.text) == (409, True, True)
    assert [site.client.post(page, {"action": "cancel"}).status_code for _ in range(2)] == [302, 409]
    assert site.client.post(page, {"action": "delete"}).status_code == 302
    assert not Fork.objects.exists()


def test_a_replay_is_started_by_a_valid_form_and_cancelled_only_by_its_button(site, source):
    refused = site.client.post("/replays", {"source": "default", "limit": "many", "base": "v1"})
    assert (refused.status_code, errors_of(refused)) == (400, {"limit": replays.BAD_COUNT})
    assert 'value="v1"' in refused.text
    made = site.client.post("/api/v1/replays", {"source": "default", "threads": ["t"]}, "application/json").json()
    assert made == replays.describe(Replay.objects.get())
    page = f"/replays/{made['id']}"
    assert (site.client.post(page).status_code, Replay.objects.get().state) == (400, "running")
    assert (site.client.post(page, {"action": "cancel"}).status_code, Replay.objects.get().state) == (302, "cancelled")


def test_the_schemas_pass_odd_values_on_unchanged(site, fork):
    odd = {"half \ud800": ["nul \0 \udfff", 1, 1.0, 10**40, None], "deep": json.loads("[" * 270 + "]" * 270)}
    calls = [
        {"kind": "tool", "name": MASKED, "answer": "fake", "rule": "a#0"},
        {"kind": "model", "name": "\ud800", "answer": "live"},
    ]
    step = {"node": "work", "path": ["token", MASKED], "step": 1, "how": "ran", "calls": calls, "blocked": []}
    unreadable = Blob("pickle", b"")
    change(
        fork,
        state="interrupted",
        steps=[{**step, "steadied": False, "error": MASKED, "has_detail": True}],
        asks=[ask("interrupt", as_json({"request": 1, "hint": None})), ask("model", unreadable)],
        fakes={"refund": odd},
        live={"temperature": 1, "max_calls": 2},
        divergence={"step": 0, "node": None, "text": "nul \0"},
    )
    StepDetail.objects.create(fork=fork, number=0, content=packed(unreadable))
    for route, built in (("", lifecycle.describe(fork)), ("/steps/0", lifecycle.step_detail(fork, 0))):
        assert site.get(f"/api/v1/forks/{fork.pk}{route}").text == json.dumps(built, cls=DjangoJSONEncoder)
