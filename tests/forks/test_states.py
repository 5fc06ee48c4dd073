"""The tables of transitions of forks and replays."""

import pytest
from django.utils import timezone

from agentdebug.access import accounts
from agentdebug.core.errors import Conflict
from checkpoints.forks import lifecycle
from checkpoints.forks.models import Fork, Replay
from checkpoints.forks.states import WAITING, WORKING


def stored(model, state):
    return model.objects.create(
        source="default", state=state, created_by=accounts.shell_user(), expires_at=timezone.now()
    )


@pytest.mark.parametrize(
    ("model", "first", "final"),
    [
        (Fork, "queued", {"finished", "failed", "refused", "cancelled"}),
        (Replay, "running", {"finished", "refused", "cancelled"}),
    ],
)
def test_every_state_is_reached_and_a_final_one_has_no_exit(model, first, final):
    states, reached = {value for value, _ in model._meta.get_field("state").choices}, {first}
    for _ in states:
        reached |= {new for old in reached for new in model.transitions.get(old, ())}
    assert reached == states
    assert states - model.transitions.keys() == final


@pytest.mark.parametrize("model", [Fork, Replay])
def test_a_barred_move_raises_and_changes_nothing(model, site):
    record = stored(model, "finished")
    with pytest.raises(ValueError, match="from finished to running"):
        record.move(["finished"], "running")
    assert model.find(record.pk).state == "finished"


def test_whatever_has_not_ended_can_be_cancelled_once(site):
    for record in (stored(Replay, "running"), *(stored(Fork, state) for state in (*WORKING, *WAITING))):
        lifecycle.cancel(record, by=record.created_by)
        assert record.state == "cancelled"
        with pytest.raises(Conflict, match="nothing to cancel"):
            lifecycle.cancel(record, by=record.created_by)
