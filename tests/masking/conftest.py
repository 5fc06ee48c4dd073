from tests.forks.conftest import provider, workshop  # noqa: F401
