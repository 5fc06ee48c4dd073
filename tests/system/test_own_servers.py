"""agentdebug's own broker behind TLS, and its own database behind a pooler."""

import subprocess
import sys

import pytest

from tests.support import servers
from tests.support.dashboard import Installation

ASK = """
import django; django.setup()
from agentdebug.runs import broker
print(broker.answers())
"""
ENTRIES = """
import django; django.setup()
from agentdebug.access import audit
for _ in range(2_100):
    audit.record("worker", "run.started")
"""


def in_django(installation, script, **env):
    env = {**installation.env, "DJANGO_SETTINGS_MODULE": "agentdebug.settings", **env}
    return subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True).stdout


def test_the_brokers_certificate_and_name_are_verified(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", servers.free_port()
    made = ["-keyout", key, "-out", certificate, "-subj", "/CN=cache", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *made], check=True, capture_output=True)
    tls = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    command = [servers.program("redis-server", "redis"), "--port", 0, "--bind", "127.0.0.1", "--save", "", *tls]
    trusting = f"{port}/0?ssl_ca_certs={certificate}"
    with servers.running(command, port):
        answers = [
            in_django(Installation(tmp_path), ASK, AGENTDEBUG_BROKER_URL=f"rediss://{place}").strip()
            for place in (f"127.0.0.1:{port}/0", f"localhost:{trusting}", f"127.0.0.1:{trusting}")
        ]
    assert answers == ["False", "False", "True"]


@pytest.mark.full
def test_the_audit_log_is_read_through_pgbouncer(postgres, tmp_path):
    installation = Installation(tmp_path, AGENTDEBUG_DATABASE_URL=(url := postgres.create()))
    installation.run("migrate")
    in_django(installation, ENTRIES)
    with servers.pgbouncer(postgres, connections=4) as port:
        pooled = {"AGENTDEBUG_DATABASE_URL": url.replace(str(postgres.port), str(port))}
        assert installation.json("audit", "verify", **pooled)["entries"] == 2_100
        assert installation.run("audit", "export", **pooled).stdout.count('"run.started", ') >= 2_100


@pytest.mark.full
def test_a_slow_migration_is_not_taken_for_a_frozen_process(tmp_path, postgres):
    servers.execute(
        url := postgres.create(),
        """
        CREATE TABLE limits (value text);
        CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql
            AS $$ BEGIN INSERT INTO limits VALUES (current_setting('idle_in_transaction_session_timeout')); END $$;
        CREATE EVENT TRIGGER noting ON ddl_command_end EXECUTE FUNCTION note()
        """,
    )
    Installation(tmp_path, AGENTDEBUG_DATABASE_URL=url).run("migrate")
    assert servers.execute(url, "SELECT DISTINCT value FROM limits") == [("0",)]
