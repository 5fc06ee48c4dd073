"""Kills an apply at each line that it runs, then lets two workers race to finish it. Prints what each kill left."""

import json
import os
import signal
import sys
from itertools import count

from agentdebug.cli.startup import start

start()

from django.db import connection  # noqa: E402

from agentdebug.access import accounts  # noqa: E402
from agentdebug.access.models import AuditEntry  # noqa: E402
from agentdebug.core import databases  # noqa: E402
from agentdebug.runs import execution, leases  # noqa: E402
from agentdebug.runs.models import Run  # noqa: E402
from checkpoints.production.models import Repair  # noqa: E402
from checkpoints.production.quarantine import fence  # noqa: E402
from checkpoints.production.repairs import lifecycle as repairs  # noqa: E402
from checkpoints.production.repairs import proposals  # noqa: E402
from checkpoints.threads.registry import store_named  # noqa: E402

WATCHED = ("repairs/lifecycle.py", "/source_writes.py", "/records.py")


def in_child(work):
    connection.close()
    if pid := os.fork():
        return pid
    try:
        databases._idle.cache_clear()  # the parent's connections stay the parent's
        work()
    finally:
        os._exit(0)


def killed_at(line_number, claim):
    lines = count(1)

    def trace(frame, event, _):
        if event == "line" and next(lines) == line_number:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code.co_filename.endswith(WATCHED) else None

    sys.settrace(trace)
    execution.perform(claim)


def main(thread_id):
    admin, store = accounts.shell_user(), store_named("default")
    repair = proposals.propose("default", thread_id, {"city": "Lisbon"}, "a test", by=admin)
    execution.execute(Run.objects.get(kind="stage").pk)
    repair.refresh_from_db()
    repairs.approve(repair, repair.digest, by=accounts.add_user("second", "approver", None, by=admin))
    run = Run.objects.filter(kind="apply")

    def written():
        with store.read() as reader:
            steps = [step for step in reader.timeline(thread_id) if step.header.source == "update"]
            return [
                [reader.states.at(s.header.ref).channels.get("city"), sum(bool(t.output) for t in s.tasks)]
                for s in steps
            ]

    for line_number in count(1):
        with fence.connected(store, write=True) as (session, rows):
            for table in (rows.checkpoints_table, rows.writes_table):
                session.rows(f"DELETE FROM {table} WHERE checkpoint_id = ?", [repair.checkpoint_id])
        Repair.objects.update(state="approved")
        run.update(state="queued", lapses=0, epoch=0)
        applied_before = AuditEntry.objects.filter(action="repair.applied").count()
        claim = leases.take(run.get().pk)
        if not os.waitpid(in_child(lambda: killed_at(line_number, claim)), 0)[1]:  # noqa: B023
            return
        after_kill = written()
        run.filter(state="running").update(state="queued")
        # Both believe that the run is theirs, as a worker that was frozen would.
        if claim := leases.take(run.get().pk):
            for pid in [in_child(lambda: execution.perform(claim)) for _ in range(2)]:  # noqa: B023
                os.waitpid(pid, 0)
            execution.execute(run.get().pk)  # where both met the other's lock
        audited = AuditEntry.objects.filter(action="repair.applied").count() - applied_before
        print(json.dumps([after_kill, written(), Repair.objects.get().state, audited]), flush=True)


main(sys.argv[1])
