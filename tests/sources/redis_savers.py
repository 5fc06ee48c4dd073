"""LangGraph's four Redis savers, unchanged, and the `orders` agent on any of them."""

import asyncio
import inspect
import json
import sqlite3
import threading
from contextlib import closing, contextmanager, suppress

import redis

from agentdebug.sdk import tables
from tests.support.orders import Orders

FULL = ("RedisSaver", "AsyncRedisSaver")
SHALLOW = ("ShallowRedisSaver", "AsyncShallowRedisSaver")


@contextmanager
def redis_saver(url, kind="RedisSaver", **options):
    """Gives a saver that is set up. An asynchronous one has an event loop in another thread, as `saver.loop`."""
    from langgraph.checkpoint import redis as savers

    if not kind.startswith("Async"):
        with redis.Redis.from_url(url, protocol=2) as client:
            saver = getattr(savers, kind)(redis_client=client, **options)
            saver.setup()
            yield saver
        return

    async def opened():
        client = redis.asyncio.Redis.from_url(url, protocol=2)
        saver = getattr(savers, kind)(redis_client=client, **options)
        await saver.asetup()
        return client, saver

    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    client, saver = asyncio.run_coroutine_threadsafe(opened(), loop).result()
    try:
        yield saver
    finally:
        asyncio.run_coroutine_threadsafe(client.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def contents(url, naming=""):
    """Returns what each key holds that has `naming` in its name."""
    with redis.Redis.from_url(url.partition("?")[0], protocol=2, decode_responses=True) as client:
        read = {
            "ReJSON-RL": lambda key: json.loads(client.execute_command("JSON.GET", key)),
            "zset": lambda key: client.zrange(key, 0, -1, withscores=True),
            "string": client.get,
        }
        return {key: read[client.type(key)](key) for key in client.scan_iter(count=5000) if naming in key}


class RedisOrders(Orders):
    """The orders agent on Redis. Its ledger is a SQLite file, as a ledger needs SQL."""

    def __init__(self, folder, server, kind="RedisSaver", **options):
        super().__init__(folder)
        prefixes = "&".join(f"{name}={value}" for name, value in options.items() if name.endswith("prefix"))
        self.ledger, self.server, self.url = self.url, server, f"{server}?{prefixes}".removesuffix("?")
        self.kind, self.options, self.guarded = kind, options, False

    @contextmanager
    def graph(self, thread_id):
        name = thread_id.partition("-")[0]
        with redis_saver(self.server, self.kind, **self.options) as saver:
            found = getattr(self._module, name)
            saver = self._module.ledger.guard(saver) if self.guarded else saver
            graph = (found() if inspect.isfunction(found) else found).copy({"checkpointer": saver})
            yield graph, {"configurable": {"thread_id": thread_id}}

    def invoke(self, thread_id, value, **options):
        with self.graph(thread_id) as (graph, config), suppress(ValueError, LookupError):
            if not self.kind.startswith("Async"):
                return graph.invoke(value, config, durability="sync", **options)
            run = graph.ainvoke(value, config, durability="sync", **options)
            return asyncio.run_coroutine_threadsafe(run, graph.checkpointer.loop).result()

    def history(self, thread_id):
        if not self.kind.startswith("Async"):
            return super().history(thread_id)

        async def listed():
            return [state async for state in graph.aget_state_history(config)]

        with self.graph(thread_id) as (graph, config):
            return asyncio.run_coroutine_threadsafe(listed(), graph.checkpointer.loop).result()

    def forget_operations(self, thread_id):
        """Takes the guard off: the ledger no longer knows what the thread has done."""
        with closing(sqlite3.connect(self.ledger)) as ledger, ledger:
            own = f"SELECT id FROM {tables.OPERATIONS} WHERE thread_id = ?"
            ledger.execute(f"DELETE FROM {tables.BINDINGS} WHERE operation_id IN ({own})", [thread_id])
            for table in (tables.ATTEMPTS, tables.OPERATIONS):
                ledger.execute(f"DELETE FROM {table} WHERE thread_id = ?", [thread_id])
