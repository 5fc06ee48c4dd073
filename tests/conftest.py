import pytest
from hypothesis import HealthCheck, settings

from agentdebug import config
from tests.support import servers
from tests.support.chats import Chats
from tests.support.dashboard import Installation
from tests.support.faults import Deployment
from tests.support.orders import served

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def postgres():
    with servers.postgres() as server:
        yield server


@pytest.fixture
def redis():
    with servers.redis() as url:
        yield url


@pytest.fixture
def use_config(monkeypatch):
    """Makes a file the config of this process, until the test ends."""
    from agentdebug.config import config

    def use(file):
        monkeypatch.setenv("AGENTDEBUG_CONFIG", str(file))
        config.cache_clear()

    yield use
    config.cache_clear()


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path / "installation")


@pytest.fixture
def site(db, client):
    """The pages, in this process, signed in as an administrator."""
    from agentdebug.access import reads
    from tests.support.site import Site

    reads._audited.clear()  # each test has a new database, in which the same users read the same threads
    yield Site(client)
    config.use_sources(None)


@pytest.fixture(scope="module", params=[pytest.param("sqlite", marks=pytest.mark.full), "postgres"])
def shop(request, tmp_path_factory):
    with served(request.param, request, tmp_path_factory.mktemp("orders")) as pair:
        yield pair


@pytest.fixture
def orders(shop):
    return shop[0]


@pytest.fixture
def operator(shop):
    return shop[1].api("operator")


@pytest.fixture
def approver(shop):
    return shop[1].api("approver")


@pytest.fixture
def team(tmp_path):
    with Deployment(tmp_path) as deployment:
        yield deployment
        deployment.installation.run("audit", "verify")


@pytest.fixture
def chats(tmp_path):
    return Chats(tmp_path)
