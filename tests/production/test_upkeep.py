"""A proposal stops waiting once it cannot be approved, whether or not anybody opens it."""

import pytest
from langgraph.types import Command

from agentdebug.access import accounts
from checkpoints.production import tasks
from checkpoints.production.common import interventions, source_writes
from checkpoints.production.models import Batch, Member, Repair
from tests.support.orders import PROJECT, Orders
from tests.support.site import text_of


@pytest.fixture
def orders(site, tmp_path):
    made = Orders(tmp_path)
    made.threads = [made.start("closure") for _ in range(2)]
    site.serve(made.url, project=str(PROJECT), allow_writes=True)
    return made


def proposed(site, thread, **more):
    with site.store.read() as reader:
        seen = interventions.as_seen(interventions.case_of(site.store, reader, thread))
    place = {"source": "default", "store": source_writes.store_key(site.store), "thread_id": thread}
    return Repair.objects.create(**{**place, **seen, "state": "proposed", "created_by": accounts.shell_user(), **more})


def proposed_batch(site, threads):
    terms = {"action": "repair", "per_minute": 1, "created_by": accounts.shell_user()}
    batch = Batch.objects.create(source="default", state="proposed", **terms)
    for thread in threads:
        Member.objects.create(batch=batch, thread_id=thread, repair=proposed(site, thread, batch=batch))
    return batch


def repair_states():
    return list(Repair.objects.order_by("pk").values_list("state", flat=True))


@pytest.mark.parametrize("path", [None, "/repairs", "/api/v1/repairs"])
def test_a_proposal_whose_thread_moved_goes_stale_unopened(site, orders, path):
    for thread in orders.threads:
        proposed(site, thread)
    orders.invoke(orders.threads[0], Command(resume="yes"))
    site.get(path) if path else tasks.watch_repairs()
    assert repair_states() == ["stale", "proposed"]


def test_a_batch_waits_until_its_last_thread_has_moved(site, orders):
    batch = proposed_batch(site, orders.threads)
    for thread, state in zip(orders.threads, ("proposed", "stale"), strict=True):
        orders.invoke(thread, Command(resume="yes"))
        tasks.watch_repairs()
        assert Batch.find(batch.pk).state == state


def test_the_repairs_of_an_expired_batch_stop_waiting(site, orders):
    proposed_batch(site, orders.threads).move(["proposed"], "expired")
    tasks.watch_repairs()
    assert [repair.shown_state for repair in Repair.objects.all()] == ["dropped"] * 2


def test_a_withdrawal_is_told_from_a_rejection(site, orders):
    thread = orders.threads[0]
    for repair in (proposed(site, thread), proposed(site, thread, created_by=site.get("/repairs").wsgi_request.user)):
        site.client.post(f"/repairs/{repair.pk}", {"action": "reject", "note": "No"})
    listed = site.get("/api/v1/repairs").json()
    assert [(item["state"], item["withdrawn"]) for item in listed] == [("rejected", True), ("rejected", False)]
    report = text_of(site.get("/sources/default/report", id=thread))
    assert (report.count("repair.withdrawn"), report.count("repair.rejected")) == (1, 1)
    assert "What was done No repair was applied" in report
    page = text_of(site.get("/repairs"))
    assert (page.count("withdrawn"), page.count("rejected")) == (1, 1)


def test_only_a_repair_that_another_writer_superseded_is_a_conflict(site, orders):
    for lost in (True, False):
        proposed(site, orders.threads[0], state="superseded", lost_to_a_writer=lost)
    assert site.get("/api/v1/health").json()["sources"][0]["conflicts"]["superseded"] == 1


@pytest.mark.parametrize(("lost", "tag"), [(False, '"tag ">undone<'), (True, '"tag bad">superseded<')])
def test_a_repair_that_was_undone_is_no_fault(site, orders, lost, tag):
    thread = orders.threads[0]
    repair = proposed(site, thread, state="superseded", lost_to_a_writer=lost, message="This is what became of it.")
    pages = [site.get(f"/repairs/{repair.pk}"), site.get("/repairs")]
    pages += [site.get(f"/sources/default/{name}", id=thread) for name in ("report", "notices")]
    assert [tag in page.text for page in pages] == [True] * 4
    assert ('"note bad"><p>This is what became of it.' in pages[0].text) == lost
    shown = site.get(f"/api/v1/repairs/{repair.pk}").json()
    assert (shown["state"], shown["undone"]) == ("superseded", not lost)
    assert '"tag">1 undone or superseded' in site.get("/health").text
