"""What the recorded workflows must open as, and a real Temporal dev server that runs them again."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

from tests.support.histories import operations, statuses
from tests.support.servers import free_port, installed, running, wait_for
from tests.support.stores import FIXTURES

SAMPLES = FIXTURES / "temporal"
# A status, and then the state of each operation.
REFUNDS = {
    "order-completed": ("done", *["confirmed"] * 5),
    "order-failed": ("failed", "confirmed", "confirmed", "failed"),
    "order-timeout": ("failed", "confirmed", "unknown"),
    "order-stuck": ("pending", "confirmed", "unknown"),
}
INCIDENTS = {
    "parallel": ("done", "confirmed", "confirmed", "confirmed"),
    "family": ("done", "confirmed"),
    "family/child 100%": ("done", "confirmed"),
    "continued": ("done", "confirmed", "confirmed"),
    "reused": ("done", "confirmed", "confirmed"),
    "reset-twice": ("done", "confirmed", "confirmed", "confirmed"),
    "updated": ("done", "confirmed"),
    "encrypted": ("done",),
    "handled": ("done", "unknown"),
    "waiting": ("interrupted", "confirmed"),
    "sleeping": ("pending",),
    "bug": ("failed",),
    "terminated": ("failed", "confirmed"),
    "cancelled": ("failed", "confirmed"),
    "never-started": ("failed", "failed"),
    "refused-late": ("failed", "unknown"),
}


def statuses_in(expected):
    return {thread_id: found[0] for thread_id, found in expected.items()}


def check(site, expected):
    found = {
        thread_id: (status, *(state for _, state in operations(site, q=thread_id)))
        for thread_id, status in statuses(site).items()
    }
    assert found == expected


class DevServer:
    def __init__(self):
        self.grpc, self.http = (f"127.0.0.1:{free_port()}" for _ in range(2))

    def run(self, *arguments):
        command = [installed("temporalio-cli", "temporal"), *arguments, "--address", self.grpc]
        return subprocess.run(command, capture_output=True, text=True)


@contextmanager
def empty_server():
    server = DevServer()
    port, http_port = (address.rpartition(":")[2] for address in (server.grpc, server.http))
    command = [installed("temporalio-cli", "temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
    with running([*command, "--port", port, "--http-port", http_port, "--metrics-port", free_port()], int(http_port)):
        wait_for(lambda: server.run("workflow", "list").returncode == 0, what="the namespace")
        yield server


@contextmanager
def dev_server(folder):
    """With every sample run on it. The scripts leave their exports in `folder`."""
    with empty_server() as server:
        for script in ("make_histories.py", "make_incidents.py"):
            subprocess.run([sys.executable, "-B", SAMPLES / script, server.grpc], cwd=folder, check=True, timeout=300)
        yield server


@contextmanager
def example(folder):
    """The manual's example on a server of its own, with its worker running, once its four refunds stand still."""
    shutil.copytree(FIXTURES.parent.parent / "examples/temporal", folder, ignore=shutil.ignore_patterns("*.log"))
    with empty_server() as server:
        env = {**os.environ, "TEMPORAL_ADDRESS": server.grpc}
        with subprocess.Popen(
            [sys.executable, "-B", "worker.py"], cwd=folder, env=env, stderr=subprocess.DEVNULL
        ) as worker:
            try:
                subprocess.run([sys.executable, "-B", "start.py"], cwd=folder, env=env, check=True)
                closed = ("workflow", "count", "--query", "ExecutionStatus != 'Running'")
                wait_for(lambda: "Total: 3" in server.run(*closed).stdout, what="three refunds to end")
                yield server
            finally:
                worker.kill()
