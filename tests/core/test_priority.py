"""A long request gives way to pages, and a short one never waits."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock, patch

import pytest

from agentdebug.core import priority
from agentdebug.core.apart import apart
from agentdebug.core.errors import Unavailable
from agentdebug.masking import mask, secret_forms
from agentdebug.masking.secret_values import secrets_in
from checkpoints.doctor.case import Case


@pytest.mark.parametrize("work", [mask, secrets_in])
@pytest.mark.parametrize(("long_after", "may_pause", "waits"), [(0, True, True), (0, False, False), (600, True, False)])
def test_only_a_long_request_that_may_pause_gives_way(work, long_after, may_pause, waits, monkeypatch):
    monkeypatch.setattr(priority, "_LONG_AFTER_SECONDS", long_after)
    with patch.object(priority, "give_way") as give_way:
        with priority.serving(may_pause=may_pause):
            work(["some text"])
            assert (threading.get_ident() in priority._pages) is not waits  # two long ones must not wait for each other
        assert give_way.called is waits
        give_way.reset_mock()
        work(["some text"])
        assert not give_way.called


@pytest.mark.parametrize(("size", "may_pause", "waits"), [(2**25, True, True), (2**25, False, False), (9, True, False)])
def test_a_request_that_has_read_a_large_value_is_long_at_once(size, may_pause, waits, monkeypatch):
    monkeypatch.setattr(priority, "_LONG_AFTER_SECONDS", 600)
    with patch.object(priority, "give_way") as give_way, priority.serving(may_pause=may_pause):
        priority.has_read(size)
    assert give_way.called is waits


def test_a_very_long_text_is_masked_whole_in_another_process(monkeypatch):
    text = "Use password: hunter2 or 4111 1111 1111 1111, é. " * 50
    expected = mask(text), secrets_in(text)
    monkeypatch.setattr(priority, "_LARGE_BYTES", 1000)
    with priority.serving(may_pause=True), patch.object(secret_forms, "_NAMINGS", []):  # which only this process sees
        assert (mask(text), secrets_in(text)) == expected
    assert expected == ("Use password: [masked] or [masked], é. " * 50, {"hunter2"})


def test_nothing_is_shown_if_that_process_dies(monkeypatch):
    monkeypatch.setattr(priority, "_LARGE_BYTES", -1)
    with priority.serving(may_pause=True), pytest.raises(Unavailable, match="died"):
        apart(sys.exit, "")


def test_giving_way_ends_with_the_page(monkeypatch):
    monkeypatch.setattr(priority, "_LONGEST_WAIT_SECONDS", 600)
    waiter = threading.Thread(target=priority.give_way, daemon=True)
    with priority.serving():
        waiter.start()
        waiter.join(0.05)
        assert waiter.is_alive()
    waiter.join(60)
    assert not waiter.is_alive()


def test_one_threads_state_is_read_while_anothers_is_being_read():
    reading, done = threading.Event(), threading.Event()
    slow, quick = (
        Case(MagicMock(**{"head.return_value.verdict.return_value": ("done", None)}), "t", mask) for _ in "12"
    )
    slow.reader.states.at.side_effect = lambda *_, **__: (reading.set(), done.wait(5))[1]
    with ThreadPoolExecutor() as pool:
        outlasted = pool.submit(lambda: slow.small_state)
        reading.wait(60)
        assert quick.small_state is quick.small_state
        done.set()
    assert outlasted.result() is True
