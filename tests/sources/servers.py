"""Throwaway MongoDB, Redis Stack, fakeredis and Agent Server servers on loopback."""

import json
import os
import shutil
import threading
from contextlib import contextmanager, suppress

import pymongo
import requests
from fakeredis import TcpFakeServer

from agentdebug.core.errors import Unavailable
from tests.support.servers import free_port, installed, running, server_folder, wait_for

QUIET = {
    "LANGSMITH_TRACING": "false",
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


def once_it_answers(read):
    def attempt():
        with suppress(Unavailable):
            return read()

    return wait_for(attempt, what="the source to be back")


@contextmanager
def mongod(*options):
    """Starts a MongoDB server, and gives its address and its process."""
    port = free_port()
    with server_folder() as folder:
        command = [installed("mongodb", "mongod"), "--dbpath", folder, "--bind_ip", "127.0.0.1", "--port", port]
        with running([*command, "--nounixsocket", "--wiredTigerCacheSizeGB", 0.25, *options], port) as process:
            if "--replSet" in options:
                with pymongo.MongoClient("127.0.0.1", port, directConnection=True) as client:
                    members = [{"_id": 0, "host": f"127.0.0.1:{port}"}]
                    client.admin.command("replSetInitiate", {"_id": "set", "members": members})
                    wait_for(lambda: client.admin.command("hello")["isWritablePrimary"], what="a primary")
            yield f"mongodb://127.0.0.1:{port}", process


@contextmanager
def redis_stack(*options):
    """Starts a real Redis with its JSON and search modules, and gives its address."""
    port, server = free_port(), installed("redis-stack", "redis-server")
    lib = server.parents[1] / "lib"
    modules = ["--loadmodule", lib / "rejson.so", "--loadmodule", lib / "redisearch.so"]
    with server_folder() as folder:
        command = [server, "--port", port, "--bind", "127.0.0.1", "--save", "", "--dir", folder, *modules, *options]
        with running(command, port, env={**os.environ, "LD_LIBRARY_PATH": str(lib)}):
            yield f"redis://127.0.0.1:{port}"


@contextmanager
def fake_redis():
    """Starts fakeredis, which stands in where `make test-sources` has not installed Redis Stack."""
    server = TcpFakeServer(("127.0.0.1", 0))
    server.daemon_threads, server.block_on_close = True, False
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    try:
        yield f"redis://127.0.0.1:{server.server_address[1]}"
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def agent_server(kind, project, folder, env, database_url=None):
    """Starts `aegra` or `langgraph-dev` on a copy of the project, as both write beside it."""
    port, folder = free_port(), shutil.copytree(project, folder / "served")
    if kind == "aegra":
        (folder / "aegra.json").write_text(json.dumps(json.loads((folder / "langgraph.json").read_text())))
        command = [installed(kind, "uvicorn"), "aegra_api.main:app"]
        env = {**env, "DATABASE_URL": database_url}
    else:
        command = [installed(kind, "langgraph"), "dev", "--no-browser", "--no-reload", "--allow-blocking"]
    url = f"http://127.0.0.1:{port}"

    def ready():
        with suppress(requests.ConnectionError):
            return requests.post(f"{url}/assistants/search", json={}).ok

    with running([*command, "--host", "127.0.0.1", "--port", port], port, cwd=folder, env=os.environ | QUIET | env):
        wait_for(ready, what=kind)
        yield url
