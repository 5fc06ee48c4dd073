"""No request or reply goes through a temporary file, where an encrypted thread's values would lie in the clear."""

import json
import os
import socket
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile, TemporaryUploadedFile

from tests.support.dashboard import Installation
from tests.support.orders import Orders

TEXT = "a few words " * (20_000_000 // 12)
LARGEST_BODY = 32 * 2**20


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    orders, spool = Orders(tmp_path_factory.mktemp("large")), tmp_path_factory.mktemp("spool")
    thread = orders.start("closure", erase=TEXT)
    with Installation(orders.folder, TMPDIR=str(spool)).serving("serve", orders.url) as dashboard:
        yield dashboard, thread, spool


@pytest.fixture
def slow_client(served):
    with closing(HTTPConnection("127.0.0.1", served[0].port, timeout=60)) as connection:
        connection.connect()
        for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):
            connection.sock.setsockopt(socket.SOL_SOCKET, buffer, 2**18)
        yield connection


def spooled(dashboard, spool):
    """The sizes of the server's temporary files. They have no names, so only its descriptors show them."""
    sizes = []
    for descriptor in Path(f"/proc/{dashboard.process.pid}/fd").iterdir():
        with suppress(OSError):
            if os.readlink(descriptor).startswith(str(spool)):
                sizes.append(descriptor.stat().st_size)
    return [size for size in sizes if size]


def announce(connection, length):
    connection.putrequest("POST", "/api/v1/repairs")
    connection.putheader("Content-Length", length)
    connection.endheaders()


def test_a_large_state_waits_in_memory_for_a_slow_client(served, slow_client):
    dashboard, thread, spool = served
    signed = {"Authorization": f"Bearer {dashboard.api().token}"}
    slow_client.request("GET", f"/api/v1/sources/default/state?id={thread}&path=erase", headers=signed)
    reply = slow_client.getresponse()
    start = reply.read(100)
    assert spooled(dashboard, spool) == []
    assert len(json.loads(start + reply.read())["value"]) == len(TEXT)


def test_the_largest_body_arrives_in_memory(served, slow_client):
    dashboard, _, spool = served
    announce(slow_client, LARGEST_BODY)
    slow_client.send(b" " * (LARGEST_BODY - 1))
    assert spooled(dashboard, spool) == []
    slow_client.send(b" ")
    assert slow_client.getresponse().status == 401


def test_a_larger_body_is_refused_before_it_is_read(slow_client):
    slow_client.sock.settimeout(10)
    announce(slow_client, LARGEST_BODY + 1)
    assert slow_client.getresponse().status == 413


def test_a_file_that_is_sent_to_a_form_is_not_stored(rf):
    request = rf.post("/", {"reason": "A typo", "state": SimpleUploadedFile("state.json", TEXT.encode())})
    assert not any(isinstance(file, TemporaryUploadedFile) for file in request.FILES.values())
    assert request.POST["reason"] == "A typo"
