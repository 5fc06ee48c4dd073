import uuid

import pytest

from tests.support import payments
from tests.support.orders import saver_at


@pytest.fixture(scope="session")
def provider():
    with payments.provider() as pair:
        yield pair


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgres", marks=pytest.mark.full)])
def url(request, tmp_path_factory):
    server = request.getfixturevalue("postgres") if request.param == "postgres" else None
    with saver_at(made := server.create() if server else str(tmp_path_factory.mktemp("ledger") / "agent.db")):
        return made


@pytest.fixture
def agent(url, provider):
    """Gives a function that starts the agent on a new thread, with another that counts its charges."""

    def make(shape, **options):
        life = payments.Life(url, provider[0], str(uuid.uuid4()), shape, **options)
        return life, lambda: len(provider[1].get(life.thread, ()))

    return make
