"""The tables of transitions are whole, and `move` keeps to them."""

import pytest

from agentdebug.access import accounts
from agentdebug.access.models import AuditEntry
from agentdebug.core.errors import Conflict, Expired, Stale
from checkpoints.production.models import Batch, FenceChange, Hold, Prune, Quarantine, Repair, Resume
from checkpoints.production.tasks import RUN_KINDS

UNDONE = {"rejected", "refused", "stale", "expired"}
# The first state, the final ones, and the fields that a row needs.
LIVES = {
    Repair: ("rehearsing", {"superseded", *UNDONE}, {}),
    Resume: ("checking", {"finished", "interrupted", "failed", "held", "cancelled", *UNDONE}, {}),
    Batch: ("preparing", {"finished", "stopped", "cancelled", *UNDONE}, {"per_minute": 1}),
    Prune: ("planning", {"finished", "stopped", "cancelled", *UNDONE}, {}),
    Quarantine: ("active", {"released"}, {}),
    FenceChange: ("queued", {"applied", "refused"}, {"install": True}),
    Hold: ("active", {"released"}, {}),
}


def states_of(model):
    return {value for value, _ in model._meta.get_field("state").choices}


def stored(model, state, **fields):
    return model.objects.create(
        source="default", thread_id="t", state=state, created_by=accounts.shell_user(), **LIVES[model][2], **fields
    )


@pytest.mark.parametrize("model", LIVES)
def test_every_state_is_reachable_and_only_the_final_ones_have_no_exit(model):
    first, final, _ = LIVES[model]
    reached, waiting = set(), [first]
    while waiting:
        reached.add(state := waiting.pop())
        waiting += set(model.transitions.get(state, ())) - reached
    assert reached == states_of(model)
    assert states_of(model) - set(model.transitions) == final


@pytest.mark.parametrize("model", LIVES)
def test_a_barred_move_raises_and_changes_nothing(model, site):
    first, final, _ = LIVES[model]
    record, entries = stored(model, min(final)), AuditEntry.objects.count()
    with pytest.raises(ValueError, match=f"cannot go from {min(final)} to {first}"):
        record.move([record.state], first)
    assert (model.objects.get().state, AuditEntry.objects.count()) == (min(final), entries)


@pytest.mark.parametrize(
    ("kind", "model", "endings"),
    [
        ("stage", Repair, {"rehearsing": None}),
        ("apply", Repair, {"approved": None, "applying": None}),
        ("check", Resume, {"checking": None}),
        ("resume", Resume, {"approved": None, "running": "held", "cancelling": "held"}),
        ("prepare-batch", Batch, {"preparing": None}),
        ("run-batch", Batch, {"approved": None, "running": "stopped"}),
        ("plan-prune", Prune, {"planning": None}),
        ("prune", Prune, {"approved": None, "deleting": "stopped"}),
        ("fence", FenceChange, {"queued": "refused"}),
    ],
)
def test_a_run_can_be_given_up_in_any_state_and_for_any_problem(kind, model, endings, site):
    """An ending of None stands for the problem's own. A record that has ended meanwhile stays as it is."""
    for state, ending in {**endings, **{state: state for state in LIVES[model][1]}}.items():
        for problem in (Conflict("No."), Stale("No."), Expired("No.")):
            started = {"started": True} if model is Resume and state in ("running", "cancelling") else {}
            record = stored(model, state, **started)
            RUN_KINDS[kind].give_up(str(record.pk), problem)
            assert model.find(record.pk).state == (ending or problem.ending)


@pytest.mark.parametrize(("model", "preparing"), [(Repair, "rehearsing"), (Resume, "checking")])
def test_a_batch_that_is_given_up_withdraws_the_records_that_had_no_turn(model, preparing, site):
    batch = stored(Batch, "running", action=model._meta.model_name)
    for state in (preparing, "proposed", "approved"):
        stored(model, state, batch=batch)
    RUN_KINDS["run-batch"].give_up(str(batch.pk), Conflict("No."))
    assert [record.state for record in model.objects.order_by("pk")] == ["rejected", "rejected", "approved"]
