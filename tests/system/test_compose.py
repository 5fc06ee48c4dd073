"""The services of the compose file, as processes: no Docker engine is needed."""

import os
import re
from contextlib import ExitStack

import pytest
import yaml
from dotenv import dotenv_values

from tests.support import servers
from tests.support.dashboard import COMMAND, Api, Installation
from tests.support.installs import ROOT
from tests.support.orders import PROJECT, Orders

DEPLOY = ROOT / "deploy"
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
SERVICES = COMPOSE["services"]


def test_the_examples_give_each_required_value_and_the_write_address_to_one_service():
    required = set(re.findall(r"\$\{(\w+):\?", (DEPLOY / "compose.yaml").read_text()))
    assert required == dotenv_values(DEPLOY / "example.env").keys()
    assert [name for name, service in SERVICES.items() if "env_file" in service] == ["production"]
    assert "WRITE" not in yaml.dump(SERVICES)
    assert "SOURCE_WRITE_URL" in dotenv_values(DEPLOY / "production.example.env")


def test_the_gateway_alone_is_taken_for_a_proxy():
    (network,) = COMPOSE["networks"]["default"]["ipam"]["config"]
    assert SERVICES["web"]["environment"]["AGENTDEBUG_PROXIES"].endswith(f":-{network['gateway']}}}")


@pytest.mark.full
def test_only_the_production_worker_can_write_and_that_is_enough(tmp_path, postgres, redis):
    """COMPOSE_COMMAND and COMPOSE_AGENT try what the Dockerfile's steps built in place of this checkout."""
    orders, port = Orders(tmp_path, postgres.create()), servers.free_port()
    thread = orders.start("checkout", cents=0, guarded=True)
    servers.execute(
        orders.url, f"CREATE ROLE compose_reader LOGIN PASSWORD '{servers.PASSWORD}' IN ROLE pg_read_all_data"
    )
    table = (DEPLOY / "agentdebug.toml").read_text().replace("/agent", os.environ.get("COMPOSE_AGENT", str(PROJECT)))
    sandbox = '[sources.agent.sandbox]\nallow_weak = true\nenv = { ORDERS_DIR = "{scratch}", ORDERS_LEDGER = "unused" }'
    (tmp_path / "agentdebug.toml").write_text(f"{table}\n{sandbox}")
    values = {
        **{name: value or "0123456789abcdef" * 4 for name, value in dotenv_values(DEPLOY / "example.env").items()},
        "SOURCE_READ_URL": postgres.url(orders.url.rpartition("/")[2], "compose_reader"),
    }
    local = {
        "AGENTDEBUG_DATABASE_URL": postgres.create(),
        "AGENTDEBUG_BROKER_URL": redis,
        "AGENTDEBUG_CONFIG": str(tmp_path / "agentdebug.toml"),
    }

    def container(name):
        env = {
            key: re.sub(r"\$\{(\w+):.(.*?)\}", lambda found: values.get(found[1], found[2]), text)
            for key, text in SERVICES[name]["environment"].items()
        }
        secrets = {"SOURCE_WRITE_URL": orders.url, **orders.env} if "env_file" in SERVICES[name] else {}
        return Installation(tmp_path / name, os.environ.get("COMPOSE_COMMAND", COMMAND), **{**env, **local, **secrets})

    container("migrate").run(*SERVICES["migrate"]["command"])
    with ExitStack() as stack:
        for name in ("web", "index", "sandbox", "production"):
            command = [{"8765": port, "0.0.0.0": "127.0.0.1"}.get(part, part) for part in SERVICES[name]["command"]]
            stack.enter_context(container(name).started(*command, ready="ready"))
        operator, approver = (
            Api(
                f"http://127.0.0.1:{port}",
                container("web").run("user", "add", role, "--role", role, "--token").stdout.split()[-1],
            )
            for role in ("operator", "approver")
        )
        place = {"source": "agent", "thread_id": thread}
        servers.wait_for(lambda: operator.get("sources/agent/threads")["threads"], 20, "the index")
        assert operator.create("forks", **place, set={"cents": 5})["state"] == "finished"
        repair = operator.create("repairs", **place, set={"cents": 5}, reason="a test")
        assert approver.approve("repairs", repair)["state"] == "applied"
        assert approver.approve("resumes", operator.create("resumes", **place))["state"] == "finished"
        assert (orders.state(thread).values["shipped"], orders.effects(thread)) == (True, ["charge 5"])
    container("index").run("audit", "verify")
