"""Measures agentdebug beside LangGraph on make_fleet.py's fleets. Exits with 1 if a target is missed."""

import argparse
import subprocess
import sys
import tempfile
from contextlib import ExitStack, nullcontext
from pathlib import Path

from tests.benchmarks import causes, crewai, examining, lists, load, operations, pages, reads, sandbox, takeover
from tests.benchmarks import fleet as fleets
from tests.support import servers
from tests.support.dashboard import Installation
from tests.support.fleets import NO_OUTSIZED
from tests.support.installs import VERSION_1
from tests.support.stores import FIXTURES

BACKENDS = ("postgres", "sqlite")
PARTS = ("reads", "pages", "examining", "fleet", "causes", "sandbox", "ledger", "takeover", "load")
FLEETS = {
    "fleet": ["--preset", "medium"],
    "tenth": ["--threads", "3000", *NO_OUTSIZED],
    "large": ["--preset", "large"],
}
INDEX_SECONDS = 1800
THREADS, QUICK_THREADS = 10_000, 3000


def fleet(name, folder, server, options=None):
    if server:
        url = server.url(name)
        if new := not servers.execute(server.url(), "SELECT 1 FROM pg_database WHERE datname = %s", [name]):
            servers.execute(server.url(), f"CREATE DATABASE {name}")
        # Either would slow the library's queries down.
        for setting in ("jit = off", "max_parallel_workers_per_gather = 0"):
            servers.execute(url, f"ALTER DATABASE {name} SET {setting}")
    else:
        url = str(folder / f"{name}.sqlite")
        new = not Path(url).exists()
    if new:
        print(f"Making the {name} of threads…", file=sys.stderr)
        subprocess.run(
            [sys.executable, FIXTURES / "make_fleet.py", url, *(options or FLEETS[name])],
            check=True,
            capture_output=True,
        )
    return url


def on_the_same_port(server, folder):
    """An index belongs to a host and port, so a kept one is found again only there."""
    if (kept := folder / "port").exists():
        server.stop()
        server.port = int(kept.read_text())
        server.start()
    kept.write_text(str(server.port))


def served(url, folder):
    return Installation(folder).serving("serve", url)


def measure(backend, parts, folder, options):
    column = BACKENDS.index(backend)
    if "sandbox" in parts and backend == "sqlite":
        yield from sandbox.measure()
        yield from sandbox.temporal()
        yield from crewai.measure()
    if "causes" in parts:
        with ExitStack() as stack:
            yield from causes.speed(stack.enter_context(servers.postgres()).create() if backend == "postgres" else None)
        if options.tau_bench and backend == "sqlite":
            yield from causes.accuracy(options.tau_bench.resolve())
    if "ledger" in parts:
        with servers.postgres(durable=True) as server, tempfile.TemporaryDirectory() as scratch:
            yield from operations.measure(server.create() if backend == "postgres" else f"{scratch}/agent.db")
    if "takeover" in parts and backend == "postgres":
        yield from takeover.measure()
    if "load" in parts and backend == "postgres":
        with servers.postgres(keep_in=folder, durable=True) as server:
            on_the_same_port(server, folder)
            yield from load.measure(server, fleet(options.load_fleet, folder, server), folder)
    if "fleet" in parts:
        threads, turns = (QUICK_THREADS, 1) if options.quick else (THREADS, 3)
        with servers.postgres(keep_in=folder) if backend == "postgres" else nullcontext() as server:
            sizes = (threads, 10 * threads)
            urls = [fleet(f"threads{n}", folder, server, ["--threads", str(n), *NO_OUTSIZED]) for n in sizes]
            yield from fleets.measure(*urls, threads, turns)
    if not {"reads", "pages", "examining"} & set(parts):
        return
    with ExitStack() as stack:
        server = stack.enter_context(servers.postgres(keep_in=folder)) if backend == "postgres" else None
        tenth = fleet("tenth", folder, server)
        if "examining" in parts:
            yield from examining.measure(tenth, options.against)
        if not {"reads", "pages"} & set(parts):
            return
        url = fleet("fleet", folder, server)
        if "reads" in parts:
            yield from reads.measure(url, column)
        if "pages" not in parts:
            return
        homes = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with served(url, homes / "large") as large:
            large.indexed(INDEX_SECONDS)
            yield from pages.debugger(large, url)  # first, as it measures the server's memory
            yield from pages.findings(large, url)
            yield from pages.crowded(large, url)
            yield from pages.history(large.installation, url)
            with served(tenth, homes / "small") as small:
                yield from pages.scaling(small.indexed(INDEX_SECONDS), large)
            yield from lists.measure(url, column, large.installation.env["AGENTDEBUG_HOME"])
            yield from pages.freshness(large, url, url)
        if server:
            replica = stack.enter_context(servers.postgres(replica_of=server)).url("fleet")
            with served(replica, homes / "replica") as standby:
                yield from pages.freshness(standby.indexed(INDEX_SECONDS), url, replica, " from a replica")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=BACKENDS)
    parser.add_argument("--part", choices=PARTS)
    parser.add_argument("--quick", action="store_true", help="only `fleet`, on smaller stores, and with one turn each")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="an existing folder in which the fleets stay, 20 GB")
    parser.add_argument("--against", default=VERSION_1, metavar="COMMIT", help="what `examining` is compared with")
    parser.add_argument("--load-fleet", choices=FLEETS, default="large", help="the fleet that `load` runs on")
    parser.add_argument(
        "--tau-bench", type=Path, metavar="DIR", help="its runs as threads, for the accuracy of `causes`"
    )
    options = parser.parse_args()
    missed, parts = 0, [options.part] if options.part else ["fleet"] if options.quick else PARTS
    with servers.server_folder(options.keep and options.keep.resolve()) as folder:
        for backend in [options.only] if options.only else BACKENDS:
            print(f"\n{backend}", flush=True)
            for result in measure(backend, parts, folder, options):
                missed += not result.met
                verdict = ("met" if result.target else "") if result.met else "MISSED"
                print("  {:48}{:>18}  {:26}{:22}".format(*result[:4]) + verdict, flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
