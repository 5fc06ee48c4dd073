"""Limits how many runs of each queue a worker performs at a time, since Celery has one pool for all queues."""

import threading
import time
from collections.abc import Sequence

from django.db import connection
from django.db.models import QuerySet
from django.db.models.functions import Now

from agentdebug.runs import dispatch, execution, kinds, leases, sources
from agentdebug.runs.leases import Claim
from agentdebug.runs.models import Run


class Slots:
    def __init__(self) -> None:
        self.queues: Sequence[str] = ()
        self.limit = 0  # for each queue
        self.freed = threading.Event()
        self._in_hand: dict[int, tuple[str, Claim | None]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._in_hand)

    def room(self, queue: str, *, takeover: bool) -> int:
        """Returns how many more runs of the queue may start.

        For a `takeover` the limit is doubled, so that a dead worker's run does not wait for a free place.
        """
        busy = sum(its_queue == queue for its_queue, _ in list(self._in_hand.values()))
        return max(0, self.limit * (2 if takeover else 1) - busy)

    def due(self) -> QuerySet[Run]:
        """Returns the runs that this worker could take now."""
        own = [kind for queue in self.queues for kind in kinds.of_queue(queue)]
        return Run.objects.filter(state="queued", due_at__lte=Now(), kind__in=own, needs__in=sources.available())

    def perform(self, run_id: int) -> None:
        """Claims and performs the run if its queue has a free place. Otherwise the run waits for a later sweep."""
        if (run := self.due().filter(pk=run_id).first()) is None:
            return
        queue = kinds.by_name()[run.kind].queue
        with self._lock:
            if dispatch.draining.is_set() or not self.room(queue, takeover=run.lapses > 0):
                return
            self._in_hand[run_id] = queue, None
        claim = None
        try:
            if claim := leases.take(run_id):
                self._in_hand[run_id] = queue, claim
                execution.perform(claim)
        finally:
            connection.close()
            del self._in_hand[run_id]
            if claim:  # or a database that refuses the claim would be asked again at once
                self.freed.set()

    def wait_until_empty(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._in_hand and time.monotonic() < deadline:
            time.sleep(0.02)

    def stop_all(self) -> None:
        """Tells every run in this worker to kill its runner and go back to the queue."""
        for _, claim in list(self._in_hand.values()):
            if claim:
                claim.lost.set()


slots = Slots()
