"""The installed command, run as its users run it."""

import atexit
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import requests

from tests.support.servers import wait_for

COMMAND = Path(sys.executable).with_name("agentdebug")
SETTLING = {"rehearsing", "checking", "approved", "applying", "queued", "running"}


@cache
def _empty_database():
    """What `migrate` makes. That takes seconds, so it is done once."""
    folder = Path(tempfile.mkdtemp(prefix="agentdebug-test-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    Installation(folder).run("migrate")
    return folder / "home/agentdebug.sqlite3"


class Installation:
    """One data directory, and the processes that use it."""

    def __init__(self, folder, command=COMMAND, **env):
        self.folder, self.command = Path(folder), command
        self.folder.mkdir(exist_ok=True)
        self.apart = False  # each process in a session of its own, which Linux schedules as it would a service
        outside = {k: v for k, v in os.environ.items() if not k.startswith(("AGENTDEBUG_", "DJANGO_", "LANG"))}
        self.env = {**outside, "AGENTDEBUG_HOME": str(self.folder / "home"), "PYTHONUTF8": "1", **env}

    def _command(self, arguments, env):
        env = {**self.env, **env}
        database = Path(env["AGENTDEBUG_HOME"]) / "agentdebug.sqlite3"
        usual = self.command == COMMAND and database.parent.parent == self.folder and arguments[0] != "migrate"
        if usual and "AGENTDEBUG_DATABASE_URL" not in env and not database.parent.exists():
            database.parent.mkdir(mode=0o700)
            shutil.copy(_empty_database(), database)
        return [self.command, *map(str, arguments)]

    def run(self, *arguments, status=0, **env):
        command = self._command(arguments, env)
        done = subprocess.run(command, cwd=self.folder, env={**self.env, **env}, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    @contextmanager
    def started(self, *arguments, ready, may_crash=False, **env):
        """The process and a function that gives its output. As a rule, nothing may crash in it."""
        with tempfile.NamedTemporaryFile() as log:
            command = self._command(arguments, env)
            process = subprocess.Popen(
                command, cwd=self.folder, env={**self.env, **env}, stdout=log, stderr=log, start_new_session=self.apart
            )
            output = Path(log.name).read_text
            try:
                wait_for(lambda: ready in output() or process.poll() is not None, 120, f"{arguments[0]} to start")
                assert process.poll() is None, output()
                yield process, output
            finally:
                while process.poll() is None:  # the second signal cuts the drain short
                    process.terminate()
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(2)
                sys.stderr.write(output())
            assert may_crash or "Traceback" not in output()

    def worker(self, *arguments, **env):
        return self.started("worker", *arguments, ready="is ready", **env)

    @contextmanager
    def serving(self, *arguments):
        with self.started(*arguments, "--port", 0, "--no-browser", ready="/sign-in/") as (process, output):
            yield Dashboard(self, process, output)


class Dashboard:
    def __init__(self, installation, process, output):
        self.installation, self.process, self.output = installation, process, output
        self.link = re.search(r"http://\S+", output())[0]
        self.url = self.link.partition("/sign-in/")[0]
        self.port = int(self.url.rpartition(":")[2])
        self._clients = {}

    def api(self, role="operator", name=None):
        name = name or f"{role}-{self.port}"
        if name not in self._clients:
            token = self.installation.run("user", "add", name, "--role", role, "--token").stdout.split()[-1]
            self._clients[name] = Api(self.url, token)
        return self._clients[name]

    def new_link(self, *name):
        return self.installation.run("user", "link", *name).stdout.strip()

    def session(self, *name):
        """Signed in, for fetching pages without a browser."""
        session = requests.Session()
        session.get(self.new_link(*name)).raise_for_status()
        return session

    def indexed(self, seconds=60):
        def done():
            return all(source["checked_at"] and not source["progress"] for source in self.api().get("sources"))

        wait_for(done, seconds, "the index")
        return self


class Api:
    def __init__(self, url, token):
        self._url, self._session, self.token = f"{url}/api/v1/", requests.Session(), token
        self._session.headers["Authorization"] = f"Bearer {token}"

    def request(self, method, path, **options):
        return self._session.request(method, self._url + path, **options)

    def _checked(self, response, expected):
        assert response.status_code == expected, response.text
        return response.json()

    def get(self, path, /, expect=200, **query):
        return self._checked(self.request("GET", path, params=query), expect)

    def post(self, path, /, expect=200, **body):
        return self._checked(self.request("POST", path, json=body), expect)

    def settled(self, kind, record):
        """The record once no worker is busy with it."""

        def now():
            found = self.get(f"{kind}/{record['id']}")
            return found["state"] not in SETTLING and found

        return wait_for(now, 90, f"{kind} {record['id']}")

    def create(self, kind, **body):
        return self.settled(kind, self.post(kind, 201, **{"source": "default", **body}))

    def approve(self, kind, record):
        assert record["state"] == "proposed", record
        self.post(f"{kind}/{record['id']}/approve", digest=record["digest"])
        return self.settled(kind, record)


@contextmanager
def team(folder, postgres, redis_url):
    """PostgreSQL for our own data, Redis, and a separate worker."""
    installation = Installation(folder, AGENTDEBUG_DATABASE_URL=postgres.create(), AGENTDEBUG_BROKER_URL=redis_url)
    installation.run("migrate")
    with ExitStack() as stack:
        stack.enter_context(installation.worker())
        yield installation
