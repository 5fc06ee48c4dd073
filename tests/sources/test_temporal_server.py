"""A live Temporal server: a stand-in that can misbehave, and with the marker `sources`, the real one."""

import json
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest

from agentdebug.core import databases, extras
from agentdebug.core.errors import BadInput, Unavailable
from checkpoints.sources.temporal import clients
from checkpoints.sources.temporal import server as temporal_server
from checkpoints.threads.index.upkeep import refresh
from tests.sources.contract import Contract, Sample
from tests.support import loopback, temporal
from tests.support.histories import findings, operations, statuses, steps
from tests.support.servers import free_port, program, wait_for
from tests.support.site import text_of
from tests.support.stores import store_at
from tests.support.temporal import INCIDENTS, REFUNDS, SAMPLES

KEY = "k3y-Vb8nQ2"
EVENTS = json.loads((SAMPLES / "refunds/stuck.json").read_text())["events"]
DESCRIPTION = json.loads((SAMPLES / "refunds/stuck.describe.json").read_text())


def stuck(history):
    """A server with one workflow. `history` gives the events and the next token for a page's number."""

    def answer(request):
        if request.path.endswith("/workflows"):
            return 200, {"executions": [DESCRIPTION["workflowExecutionInfo"]]}
        if request.path.endswith("/history"):
            events, following = history(int(request.query.get("nextPageToken", 0)))
            return 200, {"history": {"events": events}, "nextPageToken": str(following or "")}
        return (200, DESCRIPTION) if request.path.endswith("/order-stuck") else (404, {})

    return answer


@pytest.fixture
def server():
    with loopback.answering(stuck(lambda _: (EVENTS, None))) as made:
        yield made


def problem(url, **options):
    with pytest.raises((Unavailable, BadInput)) as raised, store_at(url, **options).read() as reader:
        reader.head("order-stuck")
    assert KEY not in str(raised.value)
    return str(raised.value)


def test_short_empty_and_overlapping_pages_are_read_whole_and_only_read(site, server):
    pages = [EVENTS[:4], [], [], EVENTS[2:9], EVENTS[9:]]
    server.answer = stuck(lambda page: (pages[page], (page + 1) % len(pages)))
    site.serve(f"{server.url}/api/v1/namespaces/shop", api_key=KEY)
    temporal.check(site, {"order-stuck": REFUNDS["order-stuck"]})
    site.api("thread", 404, id="nobody")
    asked = {(r.method, r.path.split("/")[4], r.headers["Authorization"]) for r in server.requests}
    assert asked == {("GET", "shop", f"Bearer {KEY}")}


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (lambda page: (EVENTS[:4], 1), "pages with nothing new"),
        (lambda page: (EVENTS[:4], page + 1), "pages with nothing new"),
        (lambda page: (EVENTS[9:] if page else EVENTS[:4], not page and 1), "left events out"),
        (lambda page: (EVENTS[:4], None), "left events out"),
        (lambda page: ([7], None), "does not answer like"),
    ],
)
def test_odd_paging_is_refused_and_not_shown_as_a_shorter_history(server, history, message):
    server.answer = stuck(history)
    assert message in problem(f"temporal+{server.url}")


def test_a_server_that_limits_its_rate_is_asked_again_but_not_for_ever(server):
    url, answer, limited = f"temporal+{server.url}", server.answer, (429, {"message": "rate limit exceeded"})
    server.answer = lambda request: limited if len(server.requests) < 3 else answer(request)
    with store_at(url).read() as reader:
        assert reader.head("order-stuck").id
    server.answer = lambda _: limited
    assert "rate limit exceeded" in problem(url)


def test_a_server_in_trouble_gives_a_clear_message(site, server, monkeypatch):
    url = f"temporal+{server.url}"
    server.answer = lambda _: (401, {"message": f"bad key {KEY}"})
    assert "refuses the key" in problem(url, api_key=KEY)
    site.serve(url, api_key=KEY)
    assert "default is down" in text_of(site.get("/"))
    server.answer = lambda _: (404, {})
    assert "has no namespace 'default'" in problem(url)
    server.answer = lambda _: (200, {"threads": []})
    assert "does not answer like" in problem(url)
    with loopback.answering(stuck(lambda _: (EVENTS, None))) as elsewhere:
        server.answer = lambda request: (307, b"", {"Location": elsewhere.url + request.path})
        assert "redirects elsewhere" in problem(url, api_key=KEY)
        assert elsewhere.requests == []
    monkeypatch.setattr(databases, "DEADLINE_SECONDS", 0.2)
    server.answer = loopback.never(server)
    assert "took more than 0.2 s" in problem(url)
    assert "Connection refused" in problem(f"temporal+http://127.0.0.1:{free_port()}")


def test_a_missing_driver_names_its_install_command(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    assert "install '.[temporal]'" in problem(f"temporal://127.0.0.1:{free_port()}")


@contextmanager
def grpc_server(status, tls=None):
    """Enough of HTTP/2 to end every call with this gRPC status, or with None to leave it unanswered."""

    def frame(kind, flags, stream, payload=b""):
        return len(payload).to_bytes(3) + bytes([kind, flags]) + stream + payload

    fields = {":status": "200", "content-type": "application/grpc", "grpc-status": str(status), "grpc-message": KEY}
    trailers = b"".join(b"\0" + bytes([len(k)]) + k.encode() + bytes([len(v)]) + v.encode() for k, v in fields.items())

    def secured(connection):
        return tls.wrap_socket(connection, server_side=True) if tls else connection

    def serve():
        with suppress(OSError), secured(listener.accept()[0]) as connection, connection.makefile("rb") as incoming:
            incoming.read(24)
            connection.sendall(frame(4, 0, bytes(4)) + frame(4, 1, bytes(4)))
            while head := incoming.read(9):
                incoming.read(int.from_bytes(head[:3]))
                if head[3] == 0 and head[4] & 1 and status is not None:
                    connection.sendall(frame(1, 5, head[5:], trailers))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"temporal{'s' * bool(tls)}://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.sources
def test_trouble_over_grpc_gives_a_clear_message(monkeypatch):
    assert "does not accept a connection" in problem(f"temporal://127.0.0.1:{free_port()}", api_key=KEY)
    for status, message in ((16, "refuses the key"), (7, "refuses the key"), (13, "cannot be read")):
        with grpc_server(status) as url:
            assert message in problem(url, api_key=KEY)
    monkeypatch.setattr(databases, "DEADLINE_SECONDS", 0.5)
    with grpc_server(None) as url:
        assert "took more than 0.5 s" in problem(url)


@pytest.mark.sources
def test_tls_checks_the_server_and_shows_our_certificate(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = [program("openssl", "openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
    subprocess.run([*command, "-keyout", key, "-out", cert], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    tls.load_cert_chain(cert, key)
    tls.set_alpn_protocols(["h2"])
    tls.verify_mode = ssl.CERT_REQUIRED
    with grpc_server(16, tls) as url:  # only a call that got through is told of the key
        assert "needs a key" in problem(f"{url}?tls_ca={cert}&tls_cert={cert}&tls_key={key}")
    with grpc_server(16, tls) as url:
        assert "cannot be read over TLS" in problem(f"{url}?tls_cert={cert}&tls_key={key}")
        assert "No such file" in problem(f"{url}?tls_ca={cert}.gone")
        assert "unknown option" in problem(f"{url}?namespace=shop")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.fixture(scope="module")
def dev(exports):
    with temporal.dev_server(exports) as made:
        yield made


@pytest.mark.sources
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_the_real_server_reads_as_its_exports_do(site, dev, exports, protocol, monkeypatch):
    monkeypatch.setattr(clients, "_EVENTS_A_PAGE", 5)
    monkeypatch.setattr(temporal_server, "_RUNS_A_PAGE", 3)
    expected = REFUNDS | INCIDENTS
    site.serve(exports)
    exported = {thread_id: steps(site, thread_id) for thread_id in expected}
    url = f"temporal://{dev.grpc}" if protocol == "grpc" else f"temporal+http://{dev.http}"
    site.serve(f"{url}/default")
    if protocol == "http":
        expected["family/child 100%"] = ("unreadable",)
        assert "Connect over gRPC" in site.thread("family/child 100%")
        del exported["family/child 100%"]
    temporal.check(site, expected)
    assert {thread_id: steps(site, thread_id) for thread_id in exported} == exported
    assert "is being retried" in site.thread("order-stuck")
    for odd in ("", 'a" OR WorkflowId != "', "a\\", "it's", "..", "\0", "é" * 2000):
        site.api("thread", 404, id=odd)
    assert "has no namespace 'nowhere'" in problem(f"{url}/nowhere")


@pytest.mark.sources
class TestDevServer(Contract):
    @pytest.fixture
    def sample(self, dev):
        return Sample(f"temporal://{dev.grpc}", temporal.statuses_in(REFUNDS | INCIDENTS))


@pytest.mark.sources
def test_the_command_line_export_opens(site, dev, tmp_path):
    shown = dev.run("workflow", "show", "--workflow-id", "order-timeout", "--output", "json")
    (tmp_path / "shown.json").write_text(shown.stdout)
    site.serve(tmp_path / "shown.json")
    temporal.check(site, {"order-timeout": REFUNDS["order-timeout"]})
    assert site.api("state", id="order-timeout", path="input")["value"] == "timeout"


@pytest.mark.sources
def test_the_list_follows_an_open_workflow(site, dev):
    """In a namespace of its own, and without a worker."""

    def listed(**expected):
        def caught_up():
            refresh(site.store)
            return statuses(site) == expected

        wait_for(caught_up, what=str(expected))

    named = ("--namespace", "live", "--workflow-id", "new")
    dev.run("operator", "namespace", "create", "--namespace", "live")
    wait_for(lambda: dev.run("workflow", "list", "--namespace", "live").returncode == 0)
    site.serve(f"temporal://{dev.grpc}/live")
    dev.run(
        "workflow", "start", *named, "--type", "Idle", "--task-queue", "nobody", "--input", '{"password": "abc123"}'
    )
    listed(new="pending")
    assert (findings(site, "new"), operations(site)) == ([("stalled", "note")], [])
    assert site.api("state", id="new")["value"] == {"input": {"password": {"$masked": True}}}
    dev.run("workflow", "terminate", *named)
    listed(new="failed")
    odd = 'it\'s "odd" \\ é?'
    dev.run(
        "workflow", "start", "--namespace", "live", "--workflow-id", odd, "--type", "Idle", "--task-queue", "nobody"
    )
    listed(**{"new": "failed", odd: "pending"})
    with site.store.catalogue() as (catalogue, _):
        assert catalogue.stamp(odd) == catalogue.stamps()[odd]
