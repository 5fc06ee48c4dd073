"""What real savers and servers stored for `refund_graph.py`, and a server that tells it again."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import redis

from tests.support.stores import FIXTURES

SAMPLES = FIXTURES / "sources/samples"
ORDER = "tenant:7:order-17"
STATUSES = {ORDER: "pending", **{f"value-{name}": "done" for name in ("when", "price", "raw", "by_id")}}


def load_redis(url, rename=lambda key: key):
    with redis.Redis.from_url(url, protocol=2) as client, client.pipeline(transaction=False) as pipeline:
        for key, entry in json.loads((SAMPLES / "redis.json").read_text()).items():
            if entry["type"] == "zset":
                pipeline.zadd(key, {rename(member): score for member, score in entry["value"]})
            elif entry["type"] == "string":
                pipeline.set(rename(key), rename(entry["value"]))
            else:
                pipeline.execute_command("JSON.SET", rename(key), "$", json.dumps(entry["value"]))
        pipeline.execute()
    return url


class Replay:
    """Answers as an Agent Server does. A test makes it misbehave by replacing `answer` or one of its parts."""

    def __init__(self, name):
        self.recorded = json.loads((SAMPLES / f"{name}.json").read_text())
        self.threads = self.recorded["threads"]
        self.thread_id = self.threads[0]["thread_id"]
        self.requests = []

    def answer(self, handler, path, body):
        if path == "/threads/search":
            return self.search(body)
        for thread in self.threads:
            if path == f"/threads/{thread['thread_id']}":
                return 200, thread
            if path == f"/threads/{thread['thread_id']}/history":
                return self.history(thread["thread_id"], body)
        return 404, {"detail": "Not found"}

    def search(self, body):
        threads = sorted(self.threads, key=lambda t: t[body.get("sort_by", "created_at")])
        return 200, threads[:: -1 if body.get("sort_order") == "desc" else 1][body.get("offset", 0) :][: body["limit"]]

    def history(self, thread_id, body):
        before = body.get("before", {}).get("configurable", {}).get("checkpoint_id", "z")
        items = self.recorded["subgraph_history" if "checkpoint" in body else "history"]
        return 200, [item for item in items if item["checkpoint_id"] < before][: body["limit"]]


@contextmanager
def replaying(name="langgraph-dev"):
    replay = Replay(name)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            replay.requests.append((self.command, self.path, dict(self.headers)))
            if answered := replay.answer(self, self.path, body):
                code, content, *headers = answered
                data = content if isinstance(content, bytes) else json.dumps(content).encode()
                self.send_response(code)
                for header in [("Content-Length", len(data)), *headers]:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(data)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        replay.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield replay
        finally:
            server.shutdown()
