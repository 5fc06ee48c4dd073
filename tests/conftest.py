import pytest
from hypothesis import HealthCheck, settings

from agentdebug import config
from tests.support import servers
from tests.support.dashboard import Installation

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
def installation(tmp_path):
    return Installation(tmp_path / "installation")


@pytest.fixture
def site(db, client):
    """The pages, in this process, signed in as an administrator."""
    from tests.support.site import Site

    yield Site(client)
    config.use_sources(None)
