"""What the index puts off, or keeps loaded, so that pages stay quick."""

import os
import shutil
import time
from datetime import timedelta

import pytest
from django.db.models.functions import Now

from agentdebug.config import SandboxConfig
from agentdebug.runs import leases
from agentdebug.runs.models import Run
from checkpoints.threads.index import code, totals
from checkpoints.threads.index.upkeep import refresh
from checkpoints.threads.models import IndexedThread, SourceIndex
from tests.support.orders import PROJECT, Orders


@pytest.fixture
def orders(tmp_path):
    return Orders(tmp_path)


@pytest.mark.parametrize(("small", "at_once"), [(25_000, 2), (0, 1)])
def test_a_large_index_owes_its_count_and_pays_though_nothing_more_happens(small, at_once, site, orders, monkeypatch):
    def failed():
        return SourceIndex.objects.get().counts["statuses"]["failed"]

    monkeypatch.setattr(totals, "_AT_ONCE_THREADS", small)
    monkeypatch.setattr(totals, "_PAUSE_SECONDS_A_THREAD", 600)
    for expected in (1, 2):
        orders.start("trip", city="Lisbn")
        site.serve(orders.url)
        while len(site.api("threads", status="failed")["threads"]) < expected:
            refresh(site.store)
    assert failed() == at_once
    later = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: later)
    refresh(site.store)
    assert failed() == 2


class Check:
    """A check of today's code that has its first thread, and more threads that nobody has opened."""

    def __init__(self, site, orders):
        self.site, self.project = site, shutil.copytree(PROJECT, orders.folder / "project")
        self.threads = [orders.start("checkout", cents=1) for _ in range(2)]
        sandbox = SandboxConfig(env={"ORDERS_DIR": "{scratch}", "ORDERS_LEDGER": "unused"}, allow_weak=True)
        site.serve(orders.url, project=str(self.project), sandbox=sandbox)
        site.thread(self.threads[0])
        self.claim = leases.take(Run.objects.get(kind="examine").pk)
        self.due = (thread.thread_id for thread in code._due(site.store, self.claim))
        assert next(self.due) == self.threads[0]


@pytest.fixture
def check(site, orders, monkeypatch):
    monkeypatch.setattr(code, "_LINGER_SECONDS", 20)
    monkeypatch.setattr(code, "_AGAIN_SECONDS", 600)
    monkeypatch.setattr(code, "_LOOK_SECONDS", 0.01)
    return Check(site, orders)


def test_one_run_checks_the_threads_that_are_opened_while_it_lasts(check, monkeypatch):
    save = code.save

    def open_the_next(threads, *fields):
        saved = save(threads, *fields)
        if "code_report" in fields and threads[0].thread_id == check.threads[0]:
            check.site.thread(check.threads[1])
        elif "code_report" in fields:
            monkeypatch.setattr(code, "_LINGER_SECONDS", 0)
        return saved

    monkeypatch.setattr(code, "save", open_the_next)
    code.perform("default", check.claim)
    reports = IndexedThread.objects.values_list("code_report", flat=True)
    assert [bool(report) and not report.get("refusal") for report in reports] == [True, True]
    assert Run.objects.count() == 1


@pytest.mark.parametrize(("seconds", "again"), [(600, False), (0, True)])
def test_a_thread_that_is_due_again_waits_its_pause(seconds, again, check, monkeypatch):
    monkeypatch.setattr(code, "_AGAIN_SECONDS", seconds)
    monkeypatch.setattr(code, "_LINGER_SECONDS", 0.1)
    assert next(check.due, None) == (check.threads[0] if again else None)


def test_it_ends_rather_than_check_against_code_that_has_been_replaced(check):
    os.utime(check.project / "orders.py", (time.time() + 60,) * 2)
    check.site.thread(check.threads[1])
    assert list(check.due) == []
    assert IndexedThread.objects.get(thread_id=check.threads[1]).code_due


def test_a_report_is_dropped_if_the_index_has_heard_of_newer_code_meanwhile(check, monkeypatch):
    def deploy_meanwhile(store, thread_ids, keep, claim):
        thread_id = next(thread_ids)
        os.utime(check.project / "orders.py", (time.time() + 60,) * 2)
        index = SourceIndex.objects.get()
        index.marks["code"]["next"] = 0
        code.ask_if_due(store, index)
        keep(thread_id, {"refusal": "the old code"})

    monkeypatch.setattr(code.examination, "against_code", deploy_meanwhile)
    code.perform("default", check.claim)
    row = IndexedThread.objects.get(thread_id=check.threads[0])
    assert (row.code_due, row.code_report) == (True, None)


def test_it_gives_its_place_to_a_run_that_found_none(check, monkeypatch):
    monkeypatch.setattr(check.claim.lost, "wait", lambda _: pytest.fail("it lingered"))
    Run.objects.create(kind="fork", subject="1", lock="fork", due_at=Now() - timedelta(seconds=2))
    assert list(check.due) == []
