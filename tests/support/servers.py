"""Throwaway PostgreSQL, Redis and PgBouncer servers on loopback."""

import itertools
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psycopg
import pytest

PASSWORD = "hunter2-pw"


def program(name, package):
    """Skips the test where the program is missing, except in CI."""
    folders = [*sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True), Path("/usr/sbin")]
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    if found is None:
        message = f"{name} is not installed. Install it with: apt-get install {package} (or brew install {package})"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(message)
    return found


def installed(environment, name):
    """A program that `make test-sources` installs, in an environment of its own."""
    path = Path(__file__).parents[2] / ".tools/servers" / environment / "bin" / name
    if not path.exists():
        message = f"{name} is not installed. Install it with: make .tools/servers/{environment}"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(message)
    return path


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_for(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def unprivileged():
    """Popen arguments for programs that refuse to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": [], "cwd": "/"}


@contextmanager
def server_folder(kept=None):
    with nullcontext(kept) if kept else tempfile.TemporaryDirectory(prefix="agentdebug-test-") as folder:
        if who := unprivileged():
            os.chown(folder, who["user"], who["group"])
        yield Path(folder)


@contextmanager
def running(command, port, **options):
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)
        try:
            wait_for(lambda: listening(port) or process.poll() is not None, what=str(command[0]))
            log.seek(0)
            assert process.poll() is None, log.read().decode()
            yield process
        finally:
            process.terminate()
            process.wait(30)


class Postgres:
    def __init__(self, folder, durable):
        self.folder, self.port, self._durable = folder, free_port(), durable
        self._numbers = itertools.count()

    def url(self, database="postgres", user="postgres"):
        return f"postgresql://{user}:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def create(self, dump=None):
        """The URL of a new database."""
        name = f"db{next(self._numbers)}"
        execute(self.url(), f"CREATE DATABASE {name}")
        if dump:
            execute(self.url(name), dump.read_text())
        return self.url(name)

    def run(self, name, *arguments):
        command = [program(name, "postgresql"), *map(str, arguments)]
        subprocess.run(command, check=True, capture_output=True, **unprivileged())

    def start(self):
        options = f"-p {self.port} -k {self.folder} -c listen_addresses=127.0.0.1 -c fsync={int(self._durable)}"
        self.run("pg_ctl", "-D", self.folder / "data", "-o", options, "-l", self.folder / "log", "-w", "start")

    def stop(self):
        self.run("pg_ctl", "-D", self.folder / "data", "-m", "immediate", "stop")


def execute(url, sql, params=None):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql, params)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def postgres(replica_of=None, keep_in=None, durable=False):
    with server_folder(keep_in) as folder:
        server = Postgres(folder, durable)
        if replica_of:
            server.run("pg_basebackup", "-D", folder / "data", "-R", "-c", "fast", "-d", replica_of.url())
        elif not (folder / "data").exists():
            (folder / "password").write_text(PASSWORD)
            login = ["-U", "postgres", "-A", "md5", f"--pwfile={folder}/password"]
            server.run("initdb", "-D", folder / "data", "-E", "UTF8", "--no-sync", *login)
        server.start()
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def redis():
    port = free_port()
    with running([program("redis-server", "redis"), "--port", port, "--bind", "127.0.0.1", "--save", ""], port):
        yield f"redis://127.0.0.1:{port}/0"


@contextmanager
def pgbouncer(server, connections=1):
    """By default one server connection, shared by every client, a transaction at a time."""
    port = free_port()
    with server_folder() as folder:
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port} user=postgres password={PASSWORD}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nauth_type = any\n"
            f"pool_mode = transaction\ndefault_pool_size = {connections}\nunix_socket_dir =\n"
        )
        with running([program("pgbouncer", "pgbouncer"), folder / "pgbouncer.ini"], port, **unprivileged()):
            yield port
