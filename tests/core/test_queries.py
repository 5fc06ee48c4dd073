"""A query that is built once gives what the ORM gives, on either database. It leans on Django's SQL compiler."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone

import pytest
from django.db import connection
from django.db.models import Count, F, Min, Q, Value
from django.db.models.functions import Now

from agentdebug.core.queries import built_once
from agentdebug.health.models import Sample
from agentdebug.runs.models import Run
from checkpoints.threads.models import SourceIndex
from tests.support.dashboard import Installation
from tests.support.stores import FIXTURES

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
TEXTS = ["", "plain", "100% of %s and %(this)s?", "'; DROP TABLE runs_run; --", "nul\0", "lone\ud800", "\uffff0000"]
TIMES = [NOON + timedelta(hours=hours) for hours in (-9, 0, 3, 99)] + [NOON.astimezone(timezone(timedelta(hours=5)))]


def with_error(text):
    return Run.objects.filter(error=text).annotate(doubled=F("epoch") * 2).order_by("pk")


def due_from(start):
    runs = Run.objects.filter(due_at__gte=start, due_at__lt=Now() + timedelta(days=36_500))
    return runs.order_by("epoch").values_list("due_at", "error")[:3]


def tallied(least, most):
    runs = Run.objects.filter(epoch__gte=least).values_list("kind").order_by("kind")
    return runs.annotate(few=Count("pk", filter=Q(epoch__lte=most)), first=Min("due_at"))


def any_of(text, epoch):
    first, second = (Run.objects.filter(**by).values_list(Value(1)) for by in ({"error": text}, {"epoch": epoch}))
    return first.union(second, all=True)[:1]


def sampled(hourly):
    return Sample.objects.filter(hourly=hourly).order_by("at")


CALLS = {
    with_error: [(text,) for text in [*TEXTS, "absent"]],
    due_from: [(time,) for time in TIMES],
    tallied: [(0, 2), (3, 0), (50, 50)],
    any_of: [("nul\0", 50), ("absent", 1), ("absent", 50)],
    sampled: [(True,), (False,)],
}


def plain(rows):
    return [row if isinstance(row, tuple) else {**vars(row), "_state": row._state.adding} for row in rows]


def compare_with_the_orm():
    index = SourceIndex.objects.create(key="key")
    for n, text in enumerate(TEXTS):
        due_at = NOON + timedelta(hours=n)
        Run.objects.create(kind=f"kind-{n % 2}", lock=str(n), epoch=n, error=text, due_at=due_at)
        Sample.objects.create(index=index, at=n, hourly=n % 2, statuses={text: n})

    for build, calls in CALLS.items():
        query, expected = built_once(build), [plain(build(*arguments)) for arguments in calls]
        assert len({repr(rows) for rows in expected}) > 1, build

        def ask(arguments, query=query):
            try:
                return plain(query(*arguments))
            finally:
                connection.close()

        with ThreadPoolExecutor(4) as pool:  # each thread has a connection of its own
            assert list(pool.map(ask, calls * 4)) == expected * 4, build


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_it_gives_the_rows_of_the_orm_for_any_arguments_in_any_thread(backend, request, tmp_path):
    env = {"AGENTDEBUG_DATABASE_URL": request.getfixturevalue("postgres").create()} if backend == "postgres" else {}
    installation = Installation(tmp_path, **env, PYTHONPATH=str(FIXTURES.parent.parent))
    installation.run("migrate")
    script = f"from agentdebug.cli.startup import start; start(); import {__name__} as it; it.compare_with_the_orm()"
    done = subprocess.run([sys.executable, "-c", script], env=installation.env, capture_output=True, text=True)
    assert not done.returncode, done.stderr


def test_it_is_built_once_and_asked_each_time(db):
    built = []

    @built_once
    def locked(lock):
        built.append(lock)
        return Run.objects.filter(lock=lock).values_list("kind")

    assert locked("a") == []
    Run.objects.create(kind="fork", lock="a")
    assert (locked("a"), locked("b"), len(built)) == ([("fork",)], [], 1)


def test_related_models_are_refused(db):
    with pytest.raises(TypeError, match="select_related"):
        built_once(lambda: Sample.objects.select_related("index"))()
