"""A dashboard never takes a run whose source it cannot open."""

from datetime import timedelta

from django.utils import timezone

from agentdebug import config
from agentdebug.access.accounts import shell_user
from agentdebug.runs import execution, leases, sources
from agentdebug.runs.models import Run
from checkpoints.forks import lifecycle as forks
from tests.support.stores import store_at


def test_a_commands_run_is_left_to_it_until_it_has_clearly_died(workshop, tmp_path):
    workshop.write("def greet(state):\n    pass\ngraph = chain(greet)").record()
    own = workshop.source
    fork, run = forks.create("default", "t", forks.Experiment(), by=shell_user(), wake_worker=False)
    assert run.needs in sources.available()
    leases.take(run.pk)
    Run.objects.update(due_at=timezone.now() - timedelta(seconds=10))  # the command is held up

    for other in ({"default": store_at(tmp_path / "other.sqlite").config}, {"default": store_at(own.url).config}, {}):
        config.use_sources(other)
        leases.reap()
        execution.end_orphans()
        assert (Run.objects.get().state, run.needs in sources.available()) == ("running", False)

    Run.objects.update(due_at=timezone.now() - timedelta(minutes=6))
    execution.end_orphans()
    fork.refresh_from_db()
    assert (Run.objects.get().state, fork.state, "No worker has its source" in fork.message) == (
        "failed",
        "refused",
        True,
    )
