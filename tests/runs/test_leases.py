"""The life of a run, with workers played by hand."""

import errno
from datetime import timedelta

import pytest
from django.db import OperationalError
from django.db.models.functions import Now
from hypothesis import given, settings
from hypothesis import strategies as st

from agentdebug.core.errors import BadInput, Rejected, Unavailable
from agentdebug.runs import broker, execution, kinds, leases, queue
from agentdebug.runs.execution import MAX_CLAIMS
from agentdebug.runs.kinds import Kind
from agentdebug.runs.leases import HandBack, LeaseLost
from agentdebug.runs.models import Run

SETBACKS = [Unavailable("down"), OperationalError("down"), OSError(errno.ENOSPC, "full"), HandBack()]
DIES = None


@pytest.fixture
def play(db, monkeypatch):
    """Gives the run, and the reasons that it was given up for, after a claim for each mishap and then a good one."""
    monkeypatch.setattr(execution, "_GRACE_SECONDS", 0)

    def play(mishaps, give_up=None):
        Run.objects.all().delete()
        reasons, left = [], list(mishaps)

        def work(subject, claim):
            if left:
                raise left.pop(0)

        monkeypatch.setitem(
            kinds.by_name(), "test", Kind("sandbox", work, give_up or (lambda _, why: reasons.append(str(why))))
        )
        run = queue.enqueue("test", 1, "lock", "busy", wake_worker=False)
        while claim := leases.take(run.pk):
            if left[:1] != [DIES] or claim.run.lapses > MAX_CLAIMS:
                execution.perform(claim)
                continue
            left.pop(0)
            Run.objects.update(due_at=Now() - timedelta(seconds=1))
            leases.reap()
            assert Run.objects.get().state == "queued"
            with pytest.raises(LeaseLost):
                claim.renew()
        return Run.objects.get(), reasons

    return play


@settings(max_examples=15)
@given(st.lists(st.sampled_from([*SETBACKS, DIES, DIES, DIES]), max_size=12))
def test_only_deaths_count_against_a_run(play, mishaps):
    run, reasons = play(mishaps)
    if mishaps.count(DIES) >= MAX_CLAIMS:
        assert (run.state, reasons) == ("failed", ["Its worker died 4 times, so it was stopped."])
    else:
        assert (run.state, run.epoch, reasons) == ("succeeded", len(mishaps) + 1, [])


def test_workers_that_hand_back_just_after_the_next_claim_have_not_died(db, monkeypatch):
    done, cut_off = [], []
    monkeypatch.setitem(kinds.by_name(), "test", Kind("sandbox", lambda subject, _: done.append(subject), print))
    run = queue.enqueue("test", 1, "lock", "busy", wake_worker=False)
    for _ in range(MAX_CLAIMS):
        cut_off.append(leases.take(run.pk))
        Run.objects.update(due_at=Now() - timedelta(seconds=1))
        leases.reap()

    def meanwhile(seconds):
        for earlier in cut_off:
            execution._hand_back(earlier)

    claim = leases.take(run.pk)
    monkeypatch.setattr(claim.lost, "wait", meanwhile)
    execution.perform(claim)
    assert (Run.objects.get().state, done) == ("succeeded", ["1"])


@pytest.mark.parametrize(("problem", "tries"), [(BadInput("no"), 1), (Rejected("no"), 4), (Unavailable("no"), 6)])
def test_patience_ends_with_the_reason(problem, tries, play, monkeypatch):
    monkeypatch.setattr(execution, "MAX_TRIES", 6)
    run, reasons = play([problem] * 10)
    assert (run.state, run.epoch, reasons) == ("failed", tries, ["no"])


def test_a_record_that_cannot_be_told_does_not_keep_its_run_alive(play):
    assert play([BadInput("no")], give_up=lambda *_: 1 / 0)[0].state == "failed"


def test_waiting_uses_up_no_patience(play):
    run, reasons = play([*[HandBack()] * 10, Rejected("no")])
    assert (run.state, run.setbacks, reasons) == ("succeeded", 1, [])


def test_each_task_of_the_schedule_exists():
    app = broker.app()
    app.loader.import_default_modules()
    assert {entry["task"] for entry in app.conf.beat_schedule.values()} < set(app.tasks)
