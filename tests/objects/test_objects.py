"""Pointers to S3. A stand-in server shows what is asked and can misbehave; SeaweedFS checks the signatures."""

import base64
import gzip
import hashlib
import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentdebug.access import accounts, audit, grants
from agentdebug.access.models import User
from agentdebug.core import databases, extras
from checkpoints.history.pointers import Pointer, pointer_of
from checkpoints.objects.previews import BYTES_READ, preview
from tests.support import buckets, loopback
from tests.support.buckets import pointer
from tests.support.dashboard import Installation
from tests.support.servers import free_port
from tests.support.site import text_of

PASSWORD = "Tr0ub4dor"
REPORT = json.dumps({"total": 40, "credentials": {"login": PASSWORD}, "note": "<script>alert(1)</script>"}).encode()
OBJECTS = {"runs/report.json": REPORT, "runs/empty": b"", "runs/page.html": b"<img src=x onerror=alert(1)>"}
DOWNLOAD = "/api/v1/sources/default/object/download"
ESCAPES = ["runs/../private/a", "runs/%2e%2e/private/a", "runs/..\\private", "runs//a", "runs/", "private/a"]
STATE = {
    "report": pointer("runs/report.json", REPORT),
    "changed": pointer("runs/report.json", b"what the agent stored"),
    "files": ["s3://payloads/runs/page.html", pointer("runs/empty", b""), "s3://payloads/runs/gone"],
    "foreign": "s3://salaries/2026.csv",
    "escapes": [f"s3://payloads/{key}" for key in ESCAPES],
    "credentials": {"file": "s3://payloads/runs/report.json"},
    "text": "no pointer",
}


def stored(request):
    data = OBJECTS.get(request.path.removeprefix("/payloads/"))
    if data is None:
        return 404, b"<Error><Code>NoSuchKey</Code></Error>"
    return (416, b"") if not data and "Range" in request.headers else (200, data, {"Content-Type": "text/html"})


@pytest.fixture
def configure(tmp_path, use_config):
    def write(text):
        file = tmp_path / f"{time.monotonic_ns()}.toml"
        file.write_text(text)
        use_config(file)

    return write


@pytest.fixture(scope="module")
def threads(tmp_path_factory):
    return buckets.record(tmp_path_factory.mktemp("pointers") / "store.sqlite", {"t": STATE, "other": {"n": 1}})


@pytest.fixture
def s3(site, threads, configure):
    with loopback.answering(stored) as server:
        configure(buckets.table(server.url, more='prefixes = ["runs/"]'))
        site.serve(threads)
        yield server


def test_a_pointer_shows_its_size_checksum_and_a_masked_preview(site, s3):
    for tab in ("changes", "state"):
        assert f"S3 · {len(REPORT)} B s3://payloads/runs/report.json" in site.thread("t", tab=tab)
    assert s3.requests == []  # until it is opened
    for path in ("report", "report.uri"):
        found = site.api("object", id="t", path=path, verify=True)
        assert (found["size"], found["size_matches"], found["sha256_matches"]) == (len(REPORT), True, True)
        assert json.loads(found["preview"])["credentials"] == {"$masked": True}
    changed = site.api("object", id="t", path="changed", verify=True)
    assert (changed["size_matches"], changed["sha256_matches"]) == (False, False)
    assert "does not match" in text_of(site.get("/sources/default/object", id="t", path="changed", verify=1))
    assert site.api("object", id="t", path="files[0]", verify=True)["sha256_matches"] is None
    assert site.api("object", id="t", path="files[1]", verify=True)["sha256_matches"] is True
    assert "has no such object" in site.api("object", 404, id="t", path="files[2]")["detail"]
    assert {request.method for request in s3.requests} == {"GET"}


def test_an_object_is_never_active_content(site, s3):
    for path in ("report", "files[0]"):
        page = site.get("/sources/default/object", id="t", path=path).content.decode()
        assert "alert(1)" in page
        assert not any(text in page for text in ("<script>alert", "<img src=x", PASSWORD))
    saved = site.get(DOWNLOAD, id="t", path="files[0]")
    assert (saved["Content-Type"], saved["X-Content-Type-Options"]) == ("application/octet-stream", "nosniff")
    assert saved["Content-Disposition"] == 'attachment; filename="page.html"'
    assert saved.getvalue() == OBJECTS["runs/page.html"]


def test_only_pointers_of_the_thread_into_configured_places_are_read(site, s3, configure):
    assert "[buckets.salaries]" in site.api("object", 403, id="t", path="foreign")["detail"]
    for path in ("credentials.file", *(f"escapes[{n}]" for n in range(len(ESCAPES)))):
        site.api("object", 403, id="t", path=path)
        site.get(DOWNLOAD, 403, id="t", path=path)
    site.api("object", 404, id="t", path="text")
    site.api("object", 404, id="other", path="report")
    configure(buckets.table(s3.url, more='sources = ["another"]'))
    assert "not open to" in site.api("object", 403, id="t", path="report")["detail"]
    assert s3.requests == []
    configure(buckets.table(s3.url))  # without prefixes, the last of them is asked for
    site.api("object", 404, id="t", path=f"escapes[{len(ESCAPES) - 1}]")
    assert [request.path for request in s3.requests] == ["/payloads/private/a"]


def test_a_download_takes_the_reveal_permission_and_is_audited(site, s3):
    site.sign_in("none")
    user, shell = User.objects.get(name="none"), accounts.shell_user()
    grants.grant(user, "viewer", "default", thread_id="other", permissions=["reveal"], by=shell)
    site.api("object", 403, id="t", path="report")
    site.get("/sources/default/object", 403, id="t", path="report")
    grants.grant(user, "operator", "default", thread_id="t", by=shell)
    site.get(DOWNLOAD, 403, id="t", path="report")
    assert site.client.post("/sources/default/object/download?id=t&path=report").status_code == 403
    assert (s3.requests, audit.entries("object.")) == ([], [])

    assert b"It takes the reveal permission" in site.get("/sources/default/object", id="t", path="report").content
    grants.grant(user, "viewer", "default", thread_id="t", permissions=["reveal"], by=shell)
    assert site.client.post("/sources/default/object/download?id=t&path=report").getvalue() == REPORT
    (entry,) = audit.entries("object.downloaded")
    assert (entry["actor"], entry["thread_id"], entry["uri"]) == ("none", "t", "s3://payloads/runs/report.json")


def test_only_the_configured_endpoint_and_keys_are_used(site, s3, configure, monkeypatch):
    with loopback.answering(stored) as elsewhere:
        for name in ("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_CONTAINER_CREDENTIALS_FULL_URI"):
            monkeypatch.setenv(name, elsewhere.url)
        monkeypatch.setenv("http_proxy", elsewhere.url)
        site.api("object", id="t", path="report")
        assert "Credential=reader/" in s3.requests[0].headers["Authorization"]
        configure(f'[buckets.payloads]\nendpoint = "{s3.url}"')
        site.api("object", id="t", path="report")
        assert "Authorization" not in s3.requests[1].headers
        for status in (301, 302, 307):
            s3.answer = lambda request, status=status: (status, b"", {"Location": elsewhere.url + request.path})
            assert "not followed" in site.api("object", 503, id="t", path="report")["detail"]
        assert elsewhere.requests == []


def test_a_server_in_trouble_gives_a_clear_message(site, s3, configure, monkeypatch):
    def message():
        page = text_of(site.get("/sources/default/object", 503, id="t", path="report", verify=1))
        assert buckets.SECRET not in page
        return page

    s3.answer = lambda _: (403, f"<Code>SignatureDoesNotMatch</Code><Message>{buckets.SECRET}</Message>".encode())
    assert "refuses the key (SignatureDoesNotMatch)" in message()
    s3.answer = lambda _: (200, REPORT[:10], {"Content-Length": len(REPORT)})
    assert "broke off" in message()
    monkeypatch.setattr(databases, "DEADLINE_SECONDS", 0.2)
    s3.answer = loopback.never(s3)
    assert "took more than 0.2 s" in message()
    configure(buckets.table(f"http://127.0.0.1:{free_port()}"))
    assert "does not accept a connection" in message()
    assert "report" in site.thread("t", tab="state")
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    assert "install '.[s3]'" in site.api("object", 400, id="t", path="report")["detail"]


def test_pointers_come_in_several_shapes():
    digest = hashlib.sha256(b"x")
    whole = Pointer("b", "a/k 1", "v2", 5, digest.hexdigest())
    packed = base64.b64encode(digest.digest()).decode()
    theirs = {"Bucket": "b", "Key": "a/k 1", "VersionId": "v2", "ContentLength": 5, "ChecksumSHA256": packed}
    assert pointer_of(theirs) == whole
    fields = {"s3_uri": whole.uri, "version_id": "v2", "size_bytes": 5, "checksum": f"sha256:{whole.sha256}"}
    assert pointer_of({"$object": "Ref", "fields": fields, "module": "m"}) == whole
    assert [pointer_of(value) for value in ("s3://b", "see s3://b/k", {"uri": "https://b/k"}, 3)] == [None] * 4


ROWS = [{"row": n, "credentials": {"login": PASSWORD}, "text": 'a "b" [c], \\ é'} for n in range(30)]


@given(
    st.sampled_from([json.dumps(ROWS), json.dumps({"rows": ROWS}, indent=1), "\n".join(map(json.dumps, ROWS))]),
    st.data(),
)
def test_json_is_masked_by_its_keys_wherever_it_is_cut(text, data):
    shown = preview(text.encode()[: data.draw(st.integers(len(text) - 400, len(text)))], whole=False)
    assert (shown.kind, shown.cut) == ("JSON", True)
    assert '"row": 3' in shown.text
    assert PASSWORD not in shown.text


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (f"name,password\nana,{PASSWORD}\n".encode(), "text"),
        (f"ana logs in with password={PASSWORD}".encode("utf-16"), "text"),
        (gzip.compress(json.dumps({"ana": {"secret": [PASSWORD]}}).encode()), "JSON, gzipped"),
        (f'{{"ana": 1}}\nno JSON\n{{"secret": ["{PASSWORD}"]}}'.encode(), "JSON"),
        (json.dumps({"$bytes": "ana", "token": PASSWORD}).encode(), "JSON"),
    ],
    ids=["table", "utf-16", "gzip", "bad line", "dollar"],
)
def test_other_kinds_of_text_are_masked(data, kind):
    shown = preview(data, whole=True)
    assert (shown.kind, "ana" in shown.text, PASSWORD in shown.text) == (kind, True, False)


def test_binary_data_has_no_preview_and_what_is_left_out_is_marked():
    assert preview(b"%PDF-1.7 " + PASSWORD.encode(), whole=True) == ("a PDF", None, False)
    assert preview(b"\x80\x04pickled", whole=True).text is None
    assert preview(b'{"kept": 1, left out}', whole=True) == ("JSON", '{\n  "kept": 1\n}', True)
    assert preview(gzip.compress(b"a " * 20 * BYTES_READ), whole=True).cut


@pytest.mark.full
def test_a_fork_opens_only_what_its_origin_points_to(tmp_path):
    (tmp_path / "langgraph.json").write_text('{"graphs": {"g": "./graph.py:graph"}}')
    (tmp_path / "graph.py").write_text(
        "from typing import TypedDict\nfrom langgraph.graph import START, StateGraph\n"
        "graph = StateGraph(TypedDict('State', {'report': object, 'mine': object}))\n"
        "graph = graph.add_node('store', lambda _: {}).add_edge(START, 'store').compile()"
    )
    store = buckets.record(tmp_path / "store.sqlite", {"t": {"report": STATE["report"], "mine": None}})
    installation = Installation(tmp_path / "installation")
    with loopback.answering(stored) as server:
        (installation.folder / "agentdebug.toml").write_text(buckets.table(server.url))
        with installation.serving("serve", store, "--project", tmp_path, "--allow-weak-sandbox") as served:
            api = served.api("admin")
            fork = api.create("forks", thread_id="t", set={"mine": "s3://payloads/runs/page.html"})
            assert "Only this fork" in api.get("sources/sandbox/object", 403, id=fork["id"], path="mine")["detail"]
            assert server.requests == []
            assert api.get("sources/sandbox/object", id=fork["id"], path="report")["size"] == len(REPORT)


@pytest.mark.sources
def test_against_seaweedfs(site, configure, tmp_path):
    large, odd = b"line of a log\n" * 400_000, "runs/a b+c%20d&é?#~.txt"
    with buckets.seaweedfs() as (url, writer):
        first = writer.put_object(Bucket="payloads", Key="runs/log", Body=large)["VersionId"]
        for key, data in {"runs/log": b"overwritten", odd: b"odd", **OBJECTS}.items():
            writer.put_object(Bucket="payloads", Key=key, Body=data)
        logs = {"kept": pointer("runs/log", large, version_id=first), "lost": pointer("runs/log", large)}
        configure(buckets.table(url))
        site.serve(buckets.record(tmp_path / "store.sqlite", {"t": {**STATE, **logs, "odd": pointer(odd, b"odd")}}))

        def checked(path):
            found = site.api("object", id="t", path=path, verify=True)
            return found["size"], found["sha256_matches"], found["preview"][:11]

        assert checked("kept") == (len(large), True, "line of a l")
        assert checked("lost") == (11, False, "overwritten")
        assert checked("odd") == (3, True, "odd")
        assert checked("files[1]") == (0, True, "")
        assert site.get(DOWNLOAD, id="t", path="kept").getvalue() == large
        site.api("object", 404, id="t", path="files[2]")
        configure(buckets.table(url, "wrong"))
        assert "refuses the key" in site.api("object", 503, id="t", path="kept")["detail"]
