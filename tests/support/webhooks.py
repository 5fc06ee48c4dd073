"""A webhook on loopback, which checks what Slack and a careful receiver would."""

import base64
import hashlib
import hmac
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "tell-nobody"


class Receiver:
    def __init__(self):
        self.url, self.key = "", SECRET.encode()
        self.attempts, self.taken = [], []  # every id that arrived, and the messages that got a 200
        self.refusals = []  # the status and headers of the next answers
        self.answering = threading.Event()
        self.answering.set()

    def table(self, url=None, secret=SECRET):
        return f'\n[alerts]\nurl = "{url or self.url}"\nsecret = "{secret}"\n'

    def of(self, event):
        return [message for message in self.taken if message["event"] == event]

    def answer(self, headers, body):
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        signature = base64.b64encode(hmac.new(self.key, signed, hashlib.sha256).digest()).decode()
        if (
            headers["webhook-signature"] != f"v1,{signature}"
            or abs(int(headers["webhook-timestamp"]) - time.time()) > 60
        ):
            return 401, {}
        if headers["Content-Type"] != "application/json" or not (message := json.loads(body))["text"]:
            return 400, {}
        self.attempts.append(headers["webhook-id"])
        if not self.answering.is_set():
            self.answering.wait()
            return 504, {}
        if self.refusals:
            return self.refusals.pop(0)
        self.taken.append(message)
        return 200, {}


@contextmanager
def webhook():
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, headers = receiver.answer(self.headers, self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # its clients are killed
        receiver.url = f"http://127.0.0.1:{server.server_port}/services/T0/B0/hook-token"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.answering.set()
            server.shutdown()
