"""A small agent that a test writes, runs for real, changes, and then forks and replays in this process."""

import asyncio
import importlib
import io
import os
import subprocess
import sys
import textwrap
import time
import zipfile
from contextlib import contextmanager, nullcontext, suppress
from unittest.mock import patch

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from agentdebug import config
from agentdebug.access.accounts import shell_user
from agentdebug.config import SandboxConfig
from agentdebug.runs.execution import execute
from agentdebug.runs.models import Run
from checkpoints.forks import lifecycle as forks
from checkpoints.forks.exports import archives, exported_tests
from checkpoints.forks.models import Fork
from checkpoints.forks.replays import lifecycle as replays
from checkpoints.forks.sandbox import Sandbox
from tests.support.installs import installed
from tests.support.stores import store_at

PRELUDE = """\
import asyncio, json, operator, os, random, time, uuid
from datetime import datetime
from typing import Annotated, Any, Literal, TypedDict

import requests
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, tools_condition
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

URL = {url!r}


class State(MessagesState, total=False):
    text: str
    result: Any


def chat(**options):
    return ChatOpenAI(**{{"model": "small", "base_url": URL, "max_retries": 0, **options}})


def chain(*nodes):
    return StateGraph(State).add_sequence(nodes).add_edge(START, nodes[0].__name__)


def loop(think, *tools):
    builder = StateGraph(State).add_node("think", think).add_node("tools", ToolNode(tools, handle_tool_errors=False))
    return builder.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")


def effect():
    return requests.post(URL + "/effects").json()["receipt"]


"""
RECORDER = """
import asyncio, sys, agent
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
async def main():
    async with AsyncSqliteSaver.from_conn_string(sys.argv[1]) as saver:
        await agent.graph.compile(saver).ainvoke({"messages": ["hello"]}, {"configurable": {"thread_id": sys.argv[2]}})
asyncio.run(main())
"""


def all_but(names, *quick):
    """Parameters, of which all but the `quick` ones belong to the full suite."""
    assert set(quick) <= set(names)
    return [name if name in quick else pytest.param(name, marks=pytest.mark.full) for name in names]


class Workshop:
    def __init__(self, folder, provider):
        self.folder, self.provider = folder / "project", provider
        self.store = folder / "threads.sqlite"
        self.options, self.sandbox = {}, SandboxConfig()
        self.folder.mkdir()

    def write(self, code, **files):
        """`code` is agent.py, after the prelude. Other files are named with `__` for each dot."""
        self.file("agent.py", PRELUDE.format(url=self.provider.url) + textwrap.dedent(code))
        for name, text in files.items():
            self.file(name.replace("__", "."), text)
        return self

    def file(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))

    def change(self, old, new, name="agent.py"):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new))

    def git(self, *arguments, hours_ago=1):
        date = f"{int(time.time() - 3600 * hours_ago)} +0000"
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        env = {**os.environ, "GIT_AUTHOR_DATE": date, "GIT_COMMITTER_DATE": date}
        done = subprocess.run(["git", *identity, *arguments], cwd=self.folder, env=env, capture_output=True, check=True)
        return done.stdout.decode().strip()

    def commit(self, hours_ago=1):
        self.git("init", "-q")
        self.git("add", "-A")
        self.git("commit", "-qm", "A change", hours_ago=hours_ago)
        return self.git("rev-parse", "HEAD")

    @contextmanager
    def imported(self):
        before = set(sys.modules)
        with (
            patch.object(sys, "path", [str(self.folder), *sys.path]),
            patch.object(sys, "dont_write_bytecode", True),
            patch.dict(os.environ, OPENAI_API_KEY="real"),
        ):
            importlib.invalidate_caches()
            try:
                yield importlib.import_module("agent")
            finally:
                for name in set(sys.modules) - before:
                    if str(getattr(sys.modules[name], "__file__", "")).startswith(str(self.folder)):
                        del sys.modules[name]

    def record(self, *inputs, thread="t", replies=(), graph="graph", fails=(), sync=True, metadata=None, **options):
        """Runs the agent as production would, with one input for each turn."""
        self.provider.replies[:] = replies
        given = {"configurable": {"thread_id": thread}, "metadata": metadata or {}, "recursion_limit": 10_000}
        inputs = [{"text": v, "messages": [("user", v)]} if isinstance(v, str) else v for v in inputs or ["hello"]]

        def on(module, saver):
            found = eval(graph, vars(module))
            return (found.compile() if hasattr(found, "compile") else found).copy({"checkpointer": saver})

        async def run_async(module):
            async with AsyncSqliteSaver.from_conn_string(str(self.store)) as saver:
                for value in inputs:
                    with suppress(fails):
                        await on(module, saver).ainvoke(value, given, **{"durability": "sync", **options})

        with self.imported() as module:
            if not sync:
                asyncio.run(run_async(module))
                return self
            with self.saver() as saver:
                for value in inputs:
                    with suppress(fails):
                        on(module, saver).invoke(value, given, **{"durability": "sync", **options})
        return self

    def saver(self):
        return SqliteSaver.from_conn_string(str(self.store))

    def install(self, *packages):
        """Gives the project an interpreter of its own."""
        self.options["python"] = str(installed(self.folder.parent, *packages) / "python")

    def record_apart(self, thread, replies):
        """One turn, on the project's own interpreter."""
        self.provider.replies[:] = replies
        command = [self.options["python"], "-B", "-c", RECORDER, self.store, thread]
        subprocess.run(command, cwd=self.folder, env={**os.environ, "OPENAI_API_KEY": "real"}, check=True)

    @property
    def source(self):
        made = store_at(self.store, project=str(self.folder), sandbox=self.sandbox, **self.options).config
        config.use_sources({"default": made})
        return made

    def work(self):
        """Does the queued runs. None may have an effect."""
        effects = self.provider.effects
        # A heartbeat's own connection could not see into the test's transaction.
        with patch("agentdebug.runs.leases.Lease.kept", lambda *_: nullcontext()):
            for run in Run.objects.filter(state="queued", kind__in=["fork", "replay", "bisection"]):
                execute(run.pk)
        assert self.provider.effects == effects

    def replay_all(self, *threads, **options):
        self.last, _ = replays.create(self.source.name, threads, by=shell_user(), lanes=1, **options)
        self.work()
        self.last.refresh_from_db()
        assert self.last.state == "finished", self.last.message
        return replays.results(self.last)

    def replay(self, thread="t", **options):
        return self.replay_all(thread, **options)[0]

    def verdict(self, thread="t", **options):
        result = self.replay(thread, **options)
        return f"{result['verdict']}: {result['detail']}".removesuffix(": ")

    def fork(self, at=0, thread="t", set=(), **choices):
        asked = forks.Experiment(at="" if at is None else str(at), values=dict(set), **choices)
        return self._ran(forks.create(self.source.name, thread, asked, by=shell_user())[0].pk)

    def answer(self, fork, *answers):
        keys = [ask["key"] for ask in fork["asks"]]
        forks.answer(Fork.find(fork["id"]), dict(zip(keys, answers, strict=True)), by=shell_user())
        return self._ran(fork["id"])

    def _ran(self, fork_id):
        self.work()
        with Sandbox(fork_id).read() as reader:
            values = reader.states.at(reader.head(fork_id).header.ref).values
        return {**forks.describe(Fork.find(fork_id)), "values": values}

    def export(self, fork):
        """With the page's defaults. Gives a function that runs the test, and returns its failures."""
        found = Fork.find(fork["id"])
        archive = zipfile.ZipFile(io.BytesIO(archives.archive(found, **archives.suggested(found), by=shell_user())))
        text = archive.read(archive.namelist()[0]).decode()
        return lambda base="": exported_tests.failures(exported_tests.read_case(text, "case"), self.source, base)
