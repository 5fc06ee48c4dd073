from contextlib import ExitStack

import pytest

from tests.sources import scenario, servers


@pytest.fixture(scope="session")
def mongod():
    with servers.mongod() as (url, _):
        yield url


@pytest.fixture
def redis_stack():
    with servers.redis_stack() as url:
        yield url


@pytest.fixture
def fake_redis():
    with servers.fake_redis() as url:
        yield url


@pytest.fixture(scope="session")
def recorded(request, tmp_path_factory):
    """Gives the agent of a kind of source, once the scenario has run on it."""
    agents = {}

    def start(kind):
        folder = tmp_path_factory.mktemp(kind)
        book = folder / "book"
        match kind:
            case "sqlite":
                return scenario.Local(folder / "threads.sqlite", book)
            case "postgres":
                return scenario.Local(request.getfixturevalue("postgres").create(), book)
            case "mongodb":
                return scenario.Local(f"{request.getfixturevalue('mongod')}/parcels", book)
            case "redis":
                return scenario.Local(stack.enter_context(servers.redis_stack()), book)
        database = request.getfixturevalue("postgres").create() if kind == "aegra" else None
        server = servers.agent_server(kind, scenario.PROJECT, folder, {"PARCELS_BOOK": str(book)}, database)
        return scenario.Served(stack.enter_context(server), book)

    def agent(kind):
        if kind not in agents:
            scenario.record(made := start(kind))
            agents[kind] = made
        return agents[kind]

    with ExitStack() as stack:
        yield agent
