"""The forms of production's pages: each POST names its action, and a refused form keeps what was typed."""

import html
import re
from datetime import timedelta

import pytest
from django.utils import timezone

from agentdebug.access import accounts
from checkpoints.production.models import Batch, FenceChange, Hold, PlanPart, Prune, Quarantine, Repair, Resume
from tests.support.orders import PROJECT, Orders
from tests.support.site import text_of

UNKNOWN = "The request names no action that this page has."


@pytest.fixture
def orders(tmp_path):
    return Orders(tmp_path)


@pytest.fixture
def thread(site, orders):
    started = orders.start("closure")
    site.serve(orders.url, project=str(PROJECT), allow_writes=True)
    return started


def errors_at_fields(page):
    found = re.findall(r'class="field-error" id="id_([^"]+)_error"[^>]*>(.*?)</p>', page.text)
    return {name: html.unescape(re.sub("<[^>]*>", "", text)).strip() for name, text in found}


def keeps(page, *typed):
    return all(text in html.unescape(page.text) for text in typed)


def test_a_post_without_a_known_action_leaves_a_proposal_open(site, thread):
    terms = {"older_than": "1d", "digest": "d", "expires_at": timezone.now() + timedelta(hours=1)}
    prune = Prune.objects.create(source="default", state="proposed", created_by=accounts.shell_user(), **terms)
    for sent in ({}, {"approve": "1", "digest": "d"}, {"action": "undo"}, {"action": "", "note": "Too many"}):
        page = site.client.post(f"/prunes/{prune.pk}", sent)
        assert (page.status_code, Prune.find(prune.pk).state) == (400, "proposed")
        assert UNKNOWN in text_of(page)
    assert keeps(page, "Too many")
    assert site.client.post(f"/prunes/{prune.pk}", {"action": "approve", "digest": "other"}).status_code == 409
    assert site.client.post(f"/prunes/{prune.pk}", {"action": "reject", "note": "Too many"}).status_code == 302
    assert (Prune.find(prune.pk).state, Prune.find(prune.pk).message) == ("rejected", "Too many")


def test_the_progress_of_a_plan_changes_in_place(site, thread):
    """A reload for each percent would take the Stop button from under the keyboard."""
    prune = Prune.objects.create(source="default", state="planning", older_than="1d", created_by=accounts.shell_user())
    PlanPart.objects.bulk_create(PlanPart(prune=prune, thread_ids=[], done=n < 3) for n in range(8))
    page = site.get(f"/prunes/{prune.pk}")
    assert "Looking at every thread: 37%" in text_of(page)

    def poll(target):
        url = re.search(f'id="{target}"[^>]*hx-get="([^"]+)', page.text)[1]
        return site.client.get(url, headers={"HX-Request": "true", "HX-Target": target})

    prune.parts.update(done=True)
    assert poll("watch").status_code == 204
    assert text_of(poll("planned")) == "Storing the plan…"
    Prune.objects.update(state="proposed")
    assert (poll("watch")["HX-Refresh"], poll("planned").status_code) == ("true", 204)


def test_a_post_without_a_known_action_changes_no_fence_hold_or_quarantine(site, thread):
    for path in ("protection", f"retention/thread?id={thread}", f"quarantine?id={thread}"):
        page = site.client.post(f"/sources/default/{path}", {"action": "other", "reason": "A dispute"})
        assert (page.status_code, UNKNOWN in text_of(page)) == (400, True), path
    assert site.client.post("/sources/default/protection").status_code == 400
    assert not any(model.objects.exists() for model in (FenceChange, Hold, Prune, Quarantine))


def test_each_button_does_what_it_names(site, thread):
    keep, quarantine = (f"/sources/default/{path}?id={thread}" for path in ("retention/thread", "quarantine"))
    assert "Give a reason" in errors_at_fields(site.client.post(keep, {"action": "erase", "reason": " "}))["reason"]
    site.client.post(keep, {"action": "hold", "reason": "A dispute"})
    assert Hold.objects.get().state == "active"
    site.client.post(keep, {"action": "release", "hold": Hold.objects.get().pk})
    site.client.post(keep, {"action": "erase", "reason": "They asked"})
    assert (Hold.objects.get().state, Prune.objects.get().erases) == ("released", True)
    site.client.post(quarantine, {"action": "quarantine", "reason": "It loops"})
    assert site.client.post(quarantine, {"action": "release", "reason": " "}).status_code == 400
    site.client.post(quarantine, {"action": "release", "reason": "The loop is mended"})
    site.client.post("/sources/default/protection", {"action": "install"})
    assert (Quarantine.objects.get().state, FenceChange.objects.get().install) == ("releasing", True)


def test_the_terms_of_a_prune_are_refused_at_their_fields(site, thread):
    sent = {"older_than": "ages", "keep_last": "0", "every": "0m", "reason": "Tidying <up>"}
    page = site.client.post("/sources/default/retention", sent)
    assert (page.status_code, set(errors_at_fields(page))) == (400, {"older_than", "keep_last", "every"})
    assert keeps(page, "ages", "Tidying <up>") and "<up>" not in page.text
    site.client.post("/sources/default/retention", {**sent, "older_than": "2w", "keep_last": "", "every": ""})
    assert Prune.objects.values_list("older_than", "keep_last", "every").get() == ("2w", 0, "")


def test_a_refused_repair_keeps_what_was_typed(site, thread):
    url = f"/repairs/new?source=default&id={thread}"
    sent = {"path": "order", "value": '"o-77"', "as_node": "ask_twice", "goto": "far\naway", "reason": " "}
    page = site.client.post(url, sent)
    assert (page.status_code, set(errors_at_fields(page))) == (400, {"reason"})
    assert keeps(page, '"o-77"', 'value="ask_twice"', "far\naway")
    page = site.client.post(url, {**sent, "reason": "A typo", "head": "an-older-one"})
    assert (page.status_code, keeps(page, "A typo", "The thread has moved")) == (409, True)
    site.client.post(url, {**sent, "reason": "A typo"})
    assert Repair.objects.values_list("as_node", "goto", "reason").get() == ("ask_twice", ["far", "away"], "A typo")


def test_an_answer_is_refused_at_its_box_and_never_given_to_another_question(site, thread):
    url = f"/resumes/new?source=default&id={thread}"
    shown = site.client.get(url).text
    box, asked = re.search(r'name="(answer-\w+)"', shown)[1], re.search(r'name="asked" value="(\w+)"', shown)[1]
    page = site.client.post(url, {"asked": asked, box: '{"half', "context": "[1]", "reason": "They agreed"})
    assert (page.status_code, set(errors_at_fields(page))) == (400, {box, "context"})
    assert keeps(page, '{"half', "They agreed")
    page = site.client.post(url, {"asked": "another", box: "yes, erase it", "reason": "They agreed"})
    assert (page.status_code, keeps(page, "They agreed"), keeps(page, "yes, erase it")) == (409, True, False)
    site.client.post(url, {"asked": asked, box: "yes"})
    assert Resume.objects.get().answers == {box.removeprefix("answer-"): "yes"}


def test_a_batch_reads_only_the_fields_of_what_was_chosen(site, thread):
    url = f"/batches/new?source=default&shape={site.api('shapes')['shapes'][0]['id']}"
    sent = {"what": "resume", "contexts": "{half", "per_minute": "0", "pause_after_first": "on", "reason": "All"}
    page = site.client.post(url, sent)
    assert (page.status_code, set(errors_at_fields(page))) == (400, {"contexts", "per_minute"})
    sent["per_minute"] = "5"
    assert set(errors_at_fields(site.client.post(url, {**sent, "what": "migration"}))) == {"migration"}
    assert set(errors_at_fields(site.client.post(url, {**sent, "what": ""}))) == {"what"}
    site.client.post(url, {**sent, "what": "set", "path": "order", "value": "7"})
    made = Batch.objects.get()
    assert (made.request, made.per_minute, made.failures_allowed) == ({"set": {"order": 7}}, 5, 0)
    assert (made.pause_after_first, made.include_uncertain) == (True, False)


def test_a_query_that_cannot_be_read_is_refused(site, thread):
    assert "since" in errors_at_fields(site.get("/sources/default/report", 400, id=thread, since="a while"))
    assert "made_by" not in site.get("/sources/default/report", 400, id=thread, since="a while", format="json").text
    site.get("/repairs", 400, offset="-1")
    assert (site.get("/repairs/waiting").text, site.client.get("/repairs/waiting?zero").text) == ("", "0")
