"""The example agents, recorded for real against their loopback model and back office."""

import json
import runpy
import subprocess
import sys
from contextlib import contextmanager

import requests

from tests.support.servers import free_port, running
from tests.support.stores import FIXTURES

PROJECT = FIXTURES / "agents"
SCENARIOS = json.loads((PROJECT / "scenarios.json").read_text())


class Agents:
    def __init__(self, folder):
        self.folder, self.ports = folder, (free_port(), free_port())
        self.env = runpy.run_path(PROJECT / "record.py")["environment"](*self.ports, folder)
        self.port_options = ["--port", str(self.ports[0]), "--smtp-port", str(self.ports[1])]

    def record(self, url, *names, python=sys.executable):
        options = ["--db", url, "--workdir", self.folder, *self.port_options]
        subprocess.run([python, "-B", PROJECT / "record.py", *options, *names], check=True)

    def effects(self):
        """Every request, mail and written byte so far."""
        files = {
            name: file.read_bytes()
            for name in ("effects.jsonl", "concierge.sqlite")
            if (file := self.folder / name).exists()
        }
        return {**requests.get(f"{self.env['EFFECTS_URL']}/counts").json(), **files}

    def _sandbox_env(self, name):
        """The real addresses, so that nothing but the sandbox keeps a fork from reaching them."""
        on_import = {"CONCIERGE_DB": "{scratch}/concierge.sqlite", "EFFECTS_FILE": "{scratch}/effects"}
        return {**self.env, **(on_import if name == "concierge" else {})}

    def options(self, name):
        variables = [part for key, value in self._sandbox_env(name).items() for part in ("--env", f"{key}={value}")]
        return ["--project", PROJECT, "--allow-weak-sandbox", "--context", '{"account_id": "acct-7"}', *variables]

    def write_config(self, url, python):
        """The sources `default`, and `concierge` with its stand-ins."""
        tables = []
        for name in ("default", "concierge"):
            tables += [f'[sources.{name}]\nurl = "{url}"\nproject = "{PROJECT}"\npython = "{python}"']
            tables += [f'[sources.{name}.sandbox]\nallow_weak = true\ncontext = {{ account_id = "acct-7" }}']
            tables += [f'env.{key} = "{value}"' for key, value in self._sandbox_env(name).items()]
        (self.folder / "agentdebug.toml").write_text("\n".join(tables))


@contextmanager
def agents(folder):
    made = Agents(folder)
    with running([sys.executable, "-B", PROJECT / "mock_server.py", *made.port_options], made.ports[0]):
        yield made
