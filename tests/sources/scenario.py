"""The same runs of the `parcels` agent, on each kind of source."""

import os
import runpy
import uuid
from contextlib import contextmanager, suppress
from unittest.mock import patch

import requests
from langgraph.types import Command

from tests.sources.redis_savers import redis_saver
from tests.support.orders import saver_at as sql_saver_at
from tests.support.stores import FIXTURES

PROJECT = FIXTURES / "sources"
DONE, WAITING, FAILED, EDITED, LONG = (str(uuid.UUID(int=number, version=4)) for number in range(1, 6))
STATUSES = {DONE: "done", WAITING: "interrupted", FAILED: "failed", EDITED: "pending", LONG: "done"}
TICKS = 115  # more than a page of an Agent Server's history


def order(mail="up"):
    message = {"role": "user", "content": "Send my parcel", "id": "m-1"}
    return {"messages": [message], "items": ["mug", "lamp"], "customer": {"name": "Ana"}, "mail": mail}


def record(agent):
    for thread in (DONE, WAITING, FAILED, EDITED):
        agent.run(thread, "parcel", order("down" if thread == FAILED else "up"))
        if thread != WAITING:
            agent.run(thread, "parcel", resume="yes")
    agent.edit(EDITED, "route", {"cents": 25}, as_node="plan")
    agent.run(LONG, "counter", {"left": TICKS})


@contextmanager
def saver_at(url, **options):
    if str(url).startswith("mongodb"):
        from langgraph.checkpoint.mongodb import MongoDBSaver

        server, _, database = url.rpartition("/")
        with MongoDBSaver.from_conn_string(server, database, **options) as saver:
            yield saver
    elif str(url).startswith("redis"):
        with redis_saver(url, **options) as saver:
            yield saver
    else:
        with sql_saver_at(url) as saver:
            yield saver


class Local:
    """The agent in this process, on a saver."""

    def __init__(self, url, book, **options):
        self.url, self.book, self._options = str(url), book, options
        self._graphs = runpy.run_path(PROJECT / "parcels.py")
        self._paused = {}

    @contextmanager
    def graph(self, thread, name):
        with saver_at(self.url, **self._options) as saver, patch.dict(os.environ, PARCELS_BOOK=str(self.book)):
            config = {"configurable": {"thread_id": thread}, "metadata": {"graph_id": name}, "recursion_limit": 500}
            yield self._graphs[name].copy({"checkpointer": saver}), config

    def run(self, thread, name, value=None, resume=None):
        with self.graph(thread, name) as (graph, config), suppress(ConnectionError):
            value = Command(resume=resume) if resume else value
            for event in graph.stream(value, config, durability="sync", stream_mode="checkpoints"):
                self._paused[thread, *event["next"]] = event["config"]

    def edit(self, thread, before, values, as_node):
        with self.graph(thread, "parcel") as (graph, _):
            graph.update_state(self._paused[thread, before], values, as_node=as_node)


class Served:
    """The agent on an Agent Server."""

    def __init__(self, url, book):
        self.url, self.book = url, book

    def post(self, path, **body):
        response = requests.post(self.url + path, json=body)
        assert response.ok, response.text
        return response.json()

    def run(self, thread, name, value=None, resume=None, configurable=None, **more):
        self.post("/threads", thread_id=thread, if_exists="do_nothing")
        given = {"command": {"resume": resume}} if resume else {"input": value}
        given["durability"], config = "sync", {"recursion_limit": 500, "configurable": configurable or {}}
        self.post(f"/threads/{thread}/runs/wait", assistant_id=name, config=config, **given, **more)

    def edit(self, thread, before, values, as_node):
        (item,) = (item for item in self.post(f"/threads/{thread}/history", limit=100) if item["next"] == [before])
        place = {"checkpoint_id": item["checkpoint"]["checkpoint_id"], "checkpoint_ns": ""}
        self.post(f"/threads/{thread}/state", values=values, as_node=as_node, checkpoint=place)
