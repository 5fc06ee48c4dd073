"""Kills a loop of three payments at random moments, with the ledger and without: python -m tests.benchmarks.kills"""

import argparse
import itertools
import random
import sys
import tempfile
import time
import uuid
from collections import Counter

from tests.support import payments, servers
from tests.support.orders import saver_at


def survive(life, chance, span):
    """How often it was killed on its way to the end."""
    for kills in itertools.count():
        process = life.start()
        process.join(chance.uniform(0, span))
        if process.is_alive():
            process.kill()
            process.join()
        if process.exitcode != payments.KILLED:
            assert process.exitcode == payments.FINISHED
            return kills
    raise AssertionError


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=500)
    wanted, chance, wrong = parser.parse_args().kills, random.Random(0), {}
    with payments.provider() as (provider, book), servers.postgres() as server, tempfile.TemporaryDirectory() as folder:
        urls = [f"{folder}/agent.db", server.create()]
        for url in urls:
            with saver_at(url):
                pass
        for support in ("unguarded", "keys"):
            kills, charges, spans = 0, Counter(), {}
            for setting in itertools.cycle(itertools.product(urls, ("sync", "async", "exit"))):
                life = payments.Life(setting[0], provider, str(uuid.uuid4()), "loop", support, setting[1])
                if setting not in spans:  # a whole life, the second time round
                    spans[setting] = min(_seconds(life) for _ in range(2))
                kills += survive(life, chance, 1.5 * spans[setting])
                charges[len(book[life.thread])] += 1
                if kills >= wanted:
                    break
            wrong[support] = charges.total() - charges[3]
            print(
                f"{support}: {kills} kills in {charges.total()} runs. Runs by charges: {dict(sorted(charges.items()))}"
            )
    return int(wrong["keys"] > 0)


def _seconds(life):
    started = time.monotonic()
    life.run(thread=str(uuid.uuid4()))
    return time.monotonic() - started


if __name__ == "__main__":
    sys.exit(main())
