"""A long request gives way to pages, and a short one never waits."""

import threading
from unittest.mock import patch

import pytest

from agentdebug.core import priority
from agentdebug.masking import mask
from agentdebug.masking.secret_values import secrets_in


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


def test_giving_way_ends_with_the_page():
    waiter = threading.Thread(target=priority.give_way, args=[600], daemon=True)
    with priority.serving():
        waiter.start()
        waiter.join(0.05)
        assert waiter.is_alive()
    waiter.join(60)
    assert not waiter.is_alive()
