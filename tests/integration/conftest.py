import pytest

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
