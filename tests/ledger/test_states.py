"""The tables of transitions of settlements and compensations."""

import pytest

from agentdebug.access import accounts
from agentdebug.core.errors import Conflict
from ledger import compensations
from ledger.models import Compensation, Settlement


@pytest.mark.parametrize(
    ("model", "first", "final"),
    [
        (Settlement, {"new", "queued"}, {"applied", "refused", "rejected", "expired", "cancelled"}),
        (Compensation, {"new"}, {"applied", "failed", "refused", "rejected", "expired"}),
    ],
)
def test_every_state_is_reached_and_a_final_one_has_no_exit(model, first, final):
    states, reached = {value for value, _ in model._meta.get_field("state").choices}, set(first)
    for _ in states:
        reached |= {new for old in reached for new in model.transitions.get(old, ())}
    assert reached == states
    assert states - model.transitions.keys() == final


@pytest.mark.parametrize("model", [Settlement, Compensation])
def test_a_proposal_cannot_skip_its_approval(model, site):
    record = model.objects.create(source="default", state="proposed", created_by=accounts.shell_user())
    with pytest.raises(ValueError, match="from proposed to applied"):
        record.move(["proposed"], "applied")
    assert model.find(record.pk).state == "proposed"


@pytest.mark.parametrize(("state", "ending"), [("approved", "refused"), ("running", "failed"), ("applied", "applied")])
def test_a_compensation_that_is_given_up_has_failed_only_if_it_had_started(state, ending, site):
    record = Compensation.objects.create(source="default", state=state, created_by=accounts.shell_user())
    compensations.give_up(str(record.pk), Conflict("The provider is away."))
    assert Compensation.find(record.pk).state == ending
