"""An HTTP server on loopback that answers as a test says, and remembers what it was asked."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote


@contextmanager
def answering(answer):
    """`answer` takes a request, and gives a status, a body and perhaps headers. It can be replaced."""
    server = SimpleNamespace(answer=answer, requests=[], closing=threading.Event())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            request = SimpleNamespace(
                method=self.command, path=unquote(path), query=dict(parse_qsl(query)), headers=self.headers
            )
            request.body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
            server.requests.append(request)
            status, body, *headers = server.answer(request)
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            with suppress(OSError):  # the client has given up
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **dict(*headers)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

        do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        server.url = f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            listener.shutdown()


def never(server):
    """An answer that does not come."""
    return lambda request: (server.closing.wait(30), (500, b""))[1]
