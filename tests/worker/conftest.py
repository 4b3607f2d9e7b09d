import pytest

from servers import Temporal


@pytest.fixture(scope="session")
def temporal():
    with Temporal() as server:
        yield server


@pytest.fixture
def store_kind():
    return "postgresql"


@pytest.fixture
def rondel_env(rondel_env, temporal, monkeypatch):
    """Every test here has shared services, as a team does."""
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal.address)
    return rondel_env | {"TEMPORAL_ADDRESS": temporal.address}
