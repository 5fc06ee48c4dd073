import pytest

from tests.support import models
from tests.support.workshop import Workshop


@pytest.fixture
def provider():
    with models.provider() as made:
        yield made


@pytest.fixture
def workshop(site, tmp_path, provider):
    return Workshop(tmp_path, provider)
