"""Behind a proxy, and in the log."""

import json
import logging
import subprocess
import sys
from ipaddress import ip_network

import pytest
import requests

from agentdebug.core import environment
from agentdebug.core.errors import BadInput
from agentdebug.web import logs
from agentdebug.web.proxies import client_of
from tests.support.dashboard import Installation
from tests.support.servers import free_port, wait_for
from tests.support.stores import FIXTURES, copy_of

PUBLIC = "https://agentdebug.example.com"


@pytest.mark.parametrize(
    ("peer", "forwarded", "client"),
    [
        ("192.0.2.1", "198.51.100.1", "192.0.2.1"),
        ("10.0.0.1", "", "10.0.0.1"),
        ("10.0.0.1", "198.51.100.1, 192.0.2.1, 10.0.0.2", "192.0.2.1"),
        ("10.0.0.1", "198.51.100.1, unknown", "10.0.0.1"),
        ("::ffff:10.0.0.1", "192.0.2.1:4711", "192.0.2.1"),
        ("10.0.0.1", "[2001:db8::1]:4711", "2001:db8::1"),
        ("", "192.0.2.1", "192.0.2.1"),  # a Unix socket
    ],
)
def test_only_our_own_proxies_are_believed(settings, peer, forwarded, client):
    settings.TRUSTED_PROXIES = [ip_network("10.0.0.0/8")]
    assert client_of(peer, forwarded) == client


def test_the_public_address_is_read_as_browsers_write_it(monkeypatch):
    monkeypatch.setenv("URL", " HTTPS://AgentDebug.example.com:443/ ")
    assert environment.origin("URL") == PUBLIC
    monkeypatch.setenv("URL", f"{PUBLIC}/tools")  # an earlier release started with this
    assert environment.origin("URL") == PUBLIC
    for wrong in ("agentdebug.example.com", f"{PUBLIC}:port", "https://ana:pw@example.com"):
        monkeypatch.setenv("URL", wrong)
        with pytest.raises(BadInput, match="URL must be"):
            environment.origin("URL")


def test_djangos_deployment_check_is_clean(tmp_path):
    command = [sys.executable, "manage.py", "check", "--deploy", "--fail-level", "WARNING"]
    env = Installation(tmp_path, AGENTDEBUG_URL=PUBLIC).env
    done = subprocess.run(command, cwd=FIXTURES.parent.parent, env=env, capture_output=True, text=True)
    assert "no issues (0 silenced)" in done.stdout, done.stderr


@pytest.mark.parametrize("formatter", [logs.JsonFormatter, logs.TextFormatter])
def test_no_secret_reaches_a_log_line(formatter, monkeypatch):
    monkeypatch.setenv("OIDC_SECRET", "plain-words-only")
    error = ValueError('postgresql://ana:hunter2@db/x said {"api_key": "abc-def"}\nabout plain-words-only')
    fields = {"msg": "failed: %s", "args": (error,), "exc_info": (ValueError, error, None), "token": "t0ps3cret"}
    line = formatter().format(logging.makeLogRecord(fields))
    assert "postgresql://ana:" in line
    assert not any(secret in line for secret in ("hunter2", "abc-def", "plain-words-only", "t0ps3cret"))
    if formatter is logs.JsonFormatter:
        assert ("\n" in line, json.loads(line)["exception"][:10]) == (False, "ValueError")


@pytest.mark.full
def test_warnings_and_the_errors_of_threads_are_log_lines_too(tmp_path):
    script = "import threading, warnings; warnings.warn('password=hunter2')\n"
    script += "threading.Thread(target=int, args=['password=hunter2']).start()"
    env = Installation(tmp_path, AGENTDEBUG_LOG_FORMAT="json").env
    command = [sys.executable, "manage.py", "shell", "--command", script]
    said = subprocess.run(command, cwd=FIXTURES.parent.parent, env=env, capture_output=True, text=True).stderr
    assert ([json.loads(line)["level"] for line in said.splitlines()], "hunter2" in said) == (
        ["warning", "error"],
        False,
    )


@pytest.mark.full
def test_served_behind_a_proxy(tmp_path):
    variables = {"AGENTDEBUG_URL": PUBLIC, "AGENTDEBUG_LOG_FORMAT": "json", "AGENTDEBUG_LOG_LEVEL": "info"}
    installation, port = Installation(tmp_path / "site", **variables), free_port()
    store = copy_of(FIXTURES / "corpus/py-1.3.6-encrypted-sqlite", tmp_path)
    proxied = {"Host": "agentdebug.example.com", "X-Forwarded-For": "192.0.2.7", "X-Forwarded-Proto": "https"}

    def get(path, **headers):
        return requests.get(f"http://127.0.0.1:{port}{path}", headers={**proxied, **headers}, allow_redirects=False)

    with installation.started("serve", store, "--port", port, "--no-link", ready="ready") as (_, output):
        link = installation.run("user", "link").stdout.strip()
        entered = get(link.removeprefix(PUBLIC) + "?q=a-search", **{"X-Request-Id": "req-1"})
        assert all(cookie.secure for cookie in entered.cookies) and "sessionid" in entered.cookies
        assert entered.headers["Strict-Transport-Security"].startswith("max-age=31536000")
        assert get("/sign-in", **{"X-Forwarded-Proto": "http"}).headers["Location"] == f"{PUBLIC}/sign-in"
        assert get("/sign-in", **{"X-Forwarded-Proto": None}).status_code == 200
        assert [get(path, Host="10.1.2.3").status_code for path in ("/healthz", "/sign-in")] == [200, 400]
        line = wait_for(lambda: next((line for line in output().splitlines() if "req-1" in line), None))
        assert json.loads(line).items() >= {"client": "192.0.2.7", "status": 302, "path": "/sign-in/[masked]"}.items()
        assert "adb_" not in output() and "a-search" not in output()
    refusal = installation.run("migrate", status=2, AGENTDEBUG_PROXIES="the load balancer")
    assert "AGENTDEBUG_PROXIES must list" in refusal.stderr
