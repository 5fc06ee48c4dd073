import pytest

from tests.support import servers


@pytest.fixture(scope="session")
def postgres():
    with servers.postgres() as server:
        yield server
