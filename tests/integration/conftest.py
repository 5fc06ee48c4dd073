import pytest

from tests.support.faults import Deployment
from tests.support.orders import served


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
