"""Exchanges lines of JSON with the worker. They have a socket of their own, because the agent's code prints."""

import json
import os
import queue
import socket
import threading
from collections.abc import Mapping
from typing import Any, overload

from .protocol import messages, received
from .protocol.results import Again, Refused, Result, ResultInSeries


class Wire:
    """Holds the runner's end of the socket. Only this class turns the worker's JSON into the protocol's types."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._lines = self._socket.makefile("rb")
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._relay = threading.Thread(target=self._relay_replies, daemon=True)

    def receive_job(self) -> received.Job:
        job: received.Job = json.loads(self._lines.readline())
        return job

    def close(self) -> None:
        self._lines.close()
        self._socket.close()

    def listen(self) -> None:
        """Starts the thread that reads replies. From here on, this process ends as soon as its worker is gone."""
        if self._relay.ident is None:
            self._relay.start()

    def _relay_replies(self) -> None:
        try:
            for line in self._lines:
                self._replies.put(line)
        finally:
            os._exit(70)

    @overload
    def send(self, message: messages.LiveMessage) -> messages.LiveReply: ...
    @overload
    def send(self, message: messages.LookupMessage) -> bool: ...
    @overload
    def send(self, message: messages.RowsMessage) -> messages.RowsReply: ...
    @overload
    def send(self, message: messages.Message) -> object: ...
    def send(self, message: messages.Message) -> object:
        """Sends a message, and returns the reply once the worker has dealt with it."""
        return self._exchange(message)

    def next_job(self, series: received.Series, result: ResultInSeries | None) -> received.JobInSeries | None:
        """Hands over the last job's result, and returns the next job with the keys of its series."""
        job: Any = self.send({"type": "next", "result": result})
        merged: received.JobInSeries | None = job and dict(series) | job
        return merged

    def finish(self, result: Result | Refused | Again, imported: list[str]) -> None:
        """Sends the `ResultMessage`. The worker then ends this process."""
        self._exchange({"type": "result", **result, "imported": imported})

    def _exchange(self, message: Mapping[str, object]) -> object:
        with self._lock:
            self._socket.sendall(json.dumps(message).encode() + b"\n")
            return json.loads(self._replies.get())
