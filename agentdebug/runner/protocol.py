"""JSON lines to and from the worker, on a socket of their own because user code prints."""

import base64
import json
import os
import queue
import socket
import threading
from typing import Any

Frame = dict[str, Any]


class Refusal(Exception):
    """The job cannot be done. The text is for the operator."""


class CannotLoad(Refusal):
    """The project does not load, or has no graph for the thread."""


class Again(BaseException):
    """The job should start over in a new process, with these changes. Importing twice in one is not safe."""

    def __init__(self, **changes: Any) -> None:
        self.changes = changes


class Wire:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._lines = self._socket.makefile("rb")
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._relay = threading.Thread(target=self._relay_replies, daemon=True)

    def receive_job(self) -> Frame:
        job: Frame = json.loads(self._lines.readline())
        return job

    def close(self) -> None:
        self._lines.close()
        self._socket.close()

    def listen(self) -> None:
        """From here on, this process ends as soon as its worker is gone."""
        if self._relay.ident is None:
            self._relay.start()

    def _relay_replies(self) -> None:
        try:
            for line in self._lines:
                self._replies.put(line)
        finally:
            os._exit(70)

    def send(self, kind: str, **content: Any) -> Any:
        """Returns the worker's reply, once it has dealt with the frame."""
        with self._lock:
            self._socket.sendall(json.dumps({"type": kind, **content}).encode() + b"\n")
            return json.loads(self._replies.get())


def packed(typed: tuple[str, bytes]) -> Frame:
    return {"type": typed[0], "data": base64.b64encode(typed[1]).decode()}


def unpacked(row: Frame) -> tuple[str, bytes]:
    return row["type"], base64.b64decode(row["data"])
