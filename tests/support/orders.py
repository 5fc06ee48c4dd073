"""The `orders` agent on a real saver, as the application that owns the threads."""

import importlib
import inspect
import json
import os
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from unittest.mock import patch

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver

from tests.support.dashboard import Installation
from tests.support.stores import FIXTURES

PROJECT = FIXTURES / "orders"


@contextmanager
def saver_at(url):
    kind = PostgresSaver if str(url).startswith("postgres") else SqliteSaver
    with kind.from_conn_string(str(url)) as saver:
        saver.setup()
        yield saver


class Orders:
    def __init__(self, folder, url=None):
        self.folder, self.url = folder, str(url or folder / "orders.sqlite")
        self.env = {"ORDERS_DIR": str(folder), "ORDERS_LEDGER": self.url}
        (folder / "effects").touch()
        with saver_at(self.url), patch.dict(os.environ, self.env), patch.object(sys, "path", [str(PROJECT), *sys.path]):
            sys.modules.pop("orders", None)
            self._module = importlib.import_module("orders")
        self._graph_of = {}

    def config_file(self, **more):
        lines = [
            "[sources.default]",
            *(
                f"{key} = {json.dumps(value)}"
                for key, value in {"url": self.url, "project": str(PROJECT), "allow_writes": True, **more}.items()
            ),
            "[sources.default.sandbox]",
            'env = { ORDERS_DIR = "{scratch}", ORDERS_LEDGER = "unused" }',
            "allow_weak = true",
            "[sources.default.production.env]",
            *(f"{key} = {json.dumps(value)}" for key, value in self.env.items()),
        ]
        file = self.folder / "agentdebug.toml"
        file.write_text("\n".join(lines))
        return str(file)

    @contextmanager
    def graph(self, thread_id):
        name = thread_id.partition("-")[0]
        config = {"configurable": {"thread_id": thread_id}, "metadata": {"graph_id": name}}
        with saver_at(self.url) as saver:
            found = getattr(self._module, name)
            yield (found() if inspect.isfunction(found) else found).copy({"checkpointer": saver}), config

    def invoke(self, thread_id, value):
        """An error stays in the thread, as it would in production."""
        with self.graph(thread_id) as (graph, config), suppress(ValueError, LookupError):
            graph.invoke(value, config, durability="sync")

    def start(self, name, **values):
        thread_id = f"{name}-{uuid.uuid4().hex[:8]}"
        self.invoke(thread_id, {"order": thread_id, **values})
        return thread_id

    def killed(self, name="checkout", **values):
        """A thread whose process died between its effect and its checkpoint."""
        thread_id = f"{name}-{uuid.uuid4().hex[:8]}"
        script = (
            "import json, pathlib, sys; from tests.support.orders import Orders;"
            "folder, url, thread, value = sys.argv[1:];"
            "Orders(pathlib.Path(folder), url).invoke(thread, json.loads(value))"
        )
        command = [
            sys.executable,
            "-c",
            script,
            self.folder,
            self.url,
            thread_id,
            json.dumps({"order": thread_id, **values}),
        ]
        done = subprocess.run(command, cwd=FIXTURES.parent.parent, env={**os.environ, "ORDERS_DIE": "1"})
        assert done.returncode == -signal.SIGKILL
        return thread_id

    def state(self, thread_id):
        """As LangGraph itself reads it."""
        with self.graph(thread_id) as (graph, config):
            return graph.get_state(config)

    def history(self, thread_id):
        with self.graph(thread_id) as (graph, config):
            return list(graph.get_state_history(config))

    def effects(self, thread_id):
        lines = (line.partition(" ") for line in (self.folder / "effects").read_text().splitlines())
        return [what for order, _, what in lines if order == thread_id]


@contextmanager
def served(backend, request, folder):
    """The agent, and a dashboard that may write to its store."""
    orders = Orders(folder, request.getfixturevalue("postgres").create() if backend == "postgres" else None)
    with Installation(folder, AGENTDEBUG_CONFIG=orders.config_file()).serving("serve") as dashboard:
        yield orders, dashboard
