"""How soon a killed worker's run goes on. The kill falls at a random moment between two renewals of its lease."""

import random
import tempfile
import time
from pathlib import Path

from tests.benchmarks.measuring import once, under
from tests.support.faults import Deployment

KILLS = 5
_WARM_UP_SECONDS = 5


def measure():
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as folder, Deployment(Path(folder)) as team:

        def worst(queue, begin, kind, outcome):
            worker, waits = team.worker(queue), []
            for _ in range(KILLS):
                record = begin()
                survivor = team.worker(queue)
                time.sleep(_WARM_UP_SECONDS + chance.random())
                worker.kill()
                team.gate.unlink(missing_ok=True)
                waits.append(once(lambda record=record: team.operator.settled(kind, record)))
                assert team.state(kind, record) == outcome
                worker = survivor
            return max(waits)

        fork = worst("sandbox", team.hanging_fork, "forks", "finished")
        yield under("A killed worker's fork has finished, at worst", fork, 5, "s")
        resume = worst("production", lambda: team.charging()[1], "resumes", "held")
        yield under("A killed worker's resume is held, at worst", resume, 5, "s")
