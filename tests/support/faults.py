"""A deployment of the `orders` agent whose every part can be killed, frozen or filled up."""

import os
import shutil
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.dashboard import Installation
from tests.support.orders import PROJECT, Orders
from tests.support.servers import execute, wait_for

BLOCKED = "SELECT 1 FROM pg_locks WHERE NOT granted"
_PAUSES = """
while os.environ.get("AGENTDEBUG_SANDBOX") and Path(__file__).with_name("gate").exists():
    time.sleep(0.02)

recorded_wire = wire


def wire(order, cents):
    receipt = recorded_wire(order, cents)
    while (FOLDER / f"linger-{order}").exists():
        time.sleep(0.02)
    return receipt
"""


class Deployment(ExitStack):
    """Our database, the source's and Redis are three servers. Only a worker for production gets the secrets."""

    def __init__(self, folder, more_config=""):
        super().__init__()
        self.folder, self._more_config = folder, more_config

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _start(self):
        self.ours, self.source = (self.enter_context(servers.postgres()) for _ in range(2))
        self.redis_port = servers.free_port()
        self.start_redis()
        self.orders = Orders(self.folder, self.source.create())
        execute(self.orders.url, f"CREATE ROLE reader LOGIN PASSWORD '{servers.PASSWORD}' IN ROLE pg_read_all_data")
        project = Path(shutil.copytree(PROJECT, self.folder / "agent"))
        with (project / "orders.py").open("a") as code:
            code.write(_PAUSES)
        self.gate = project / "gate"  # while it exists, a sandbox's work hangs
        (self.folder / "real.env").write_text(f"ORDERS_DIR={self.folder}\n")
        self.secrets = {"WRITE_URL": self.orders.url, "REAL_ENV": str(self.folder / "real.env")}
        (self.folder / "agentdebug.toml").write_text(f"""
            [sources.default]
            url = "{self.orders.url.replace("//postgres:", "//reader:")}"
            write_url = "${{WRITE_URL}}"
            project = "agent"
            allow_writes = true
            sandbox = {{ allow_weak = true, env = {{ ORDERS_DIR = "{{scratch}}", ORDERS_LEDGER = "unused" }} }}
            production = {{ env_file = "${{REAL_ENV}}", env = {{ ORDERS_LEDGER = "${{WRITE_URL}}" }} }}
            {self._more_config}
        """)
        self.database = self.ours.create()
        self.broker = f"redis://127.0.0.1:{self.redis_port}/0"
        self.installation = Installation(
            self.folder, AGENTDEBUG_DATABASE_URL=self.database, AGENTDEBUG_BROKER_URL=self.broker
        )
        self.installation.run("migrate")
        self.dashboard = self.web()
        self.operator, self.approver = map(self.dashboard.api, ("operator", "approver"))

    def start_redis(self):
        options = ["--port", self.redis_port, "--bind", "127.0.0.1", "--save", ""]
        command = [servers.program("redis-server", "redis"), *options]
        self.redis = self.enter_context(servers.running(command, self.redis_port))

    def web(self, *options):
        return self.enter_context(self.installation.serving("serve", *options))

    def worker(self, queues, *options, **env):
        env |= self.secrets if "production" in queues else {}
        return self.enter_context(self.installation.worker("--queues", queues, *options, **env))[0]

    def health(self):
        return self.operator.get("health")

    def state(self, kind, record):
        return self.operator.get(f"{kind}/{record['id']}")["state"]

    def run_of(self, kind, record):
        """Its state, and how often a worker has taken it."""
        sql = "SELECT state, epoch FROM runs_run WHERE kind = %s AND subject = %s"
        return execute(self.database, sql, [kind, str(record["id"])])[0]

    def proposed_repair(self):
        thread = self.orders.start("checkout", cents=0)
        return thread, self.operator.create("repairs", thread_id=thread, set={"cents": 7}, reason="typo")

    def proposed_resume(self):
        """Of a thread whose next step charges 7, outside the ledger."""
        thread = self.orders.start("checkout", cents=0)
        with self.orders.graph(thread) as (graph, config):
            graph.update_state(config, {"cents": 7}, as_node="quote")
        return thread, self.operator.create("resumes", thread_id=thread)

    def approve(self, kind, record):
        self.approver.post(f"{kind}/{record['id']}/approve", digest=record["digest"])

    def charging(self):
        """A resume that has made its charge, and hangs until the file is removed."""
        thread, resume = self.proposed_resume()
        (hang := self.folder / f"hang-{thread}").touch()
        self.approve("resumes", resume)
        wait_for(lambda: self.orders.effects(thread), what="the charge")
        return thread, resume, hang

    def lingering(self):
        """A resume of two wires. The first is in the ledger, and its node hangs until the file is removed."""
        thread = f"payroll-{uuid.uuid4().hex[:8]}"
        with self.orders.graph(thread) as (graph, config):
            graph.invoke({"order": thread, "cents": 5, "guarded": True}, config, interrupt_before=["pay_wage"])
        (linger := self.folder / f"linger-{thread}").touch()
        self.approve("resumes", resume := self.operator.create("resumes", thread_id=thread))
        wait_for(lambda: self.orders.effects(thread), what="the wire")
        wait_for(lambda: not self.operator.get("sources/default/operations", state="unsettled"))
        return thread, resume, linger

    def hanging_fork(self):
        self.gate.touch()
        thread = self.orders.start("checkout", cents=0)
        fork = self.operator.post("forks", 201, source="default", thread_id=thread, set={"cents": 7})
        wait_for(lambda: self.state("forks", fork) == "running", what="the fork")
        return fork


@contextmanager
def small_disk(megabytes):
    with servers.server_folder() as folder:
        mount = [
            "mount",
            "-t",
            "tmpfs",
            "-o",
            f"size={megabytes}m,uid={folder.stat().st_uid},mode=700",
            "tmpfs",
            folder,
        ]
        if os.geteuid() or subprocess.run(mount, capture_output=True).returncode:
            pytest.skip("Mounting a small file system takes root, on Linux.")
        try:
            yield folder
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def filled(disk):
    with (disk / "filler").open("wb", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(4096))
    try:
        yield
    finally:
        (disk / "filler").unlink()


def repairs_in(orders, thread):
    return sum("agentdebug_repair" in state.metadata for state in orders.history(thread))


def around_a_subgraph(team, hanging_in):
    """A resume of a node that bills, calls a subgraph and mails. It hangs in one of them until the file is removed."""
    with team.orders.graph(thread := "wrapped-1") as (graph, config):
        graph.invoke({"order": thread}, config, interrupt_before=["bill_and_pack"])
    (hang := team.folder / f"hang-{thread}{hanging_in}").touch()
    team.approve("resumes", resume := team.operator.create("resumes", thread_id=thread))
    wait_for(lambda: team.orders.effects(thread + hanging_in))
    return resume, hang
