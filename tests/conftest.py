import os

import pytest
from hypothesis import settings

from rondel import Client
from rondel._python.runtime import close_runtimes
from rondel_client.reader import Reader
from rondel_store import Store
from support import Cli

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _own_surroundings(tmp_path, monkeypatch):
    """No test sees the developer's .env, keys or home."""
    monkeypatch.chdir(tmp_path)
    for name in os.environ:
        if (
            name.startswith(("OPENAI_", "TEMPORAL_"))
            or name.endswith("_API_KEY")
            or name in ("RONDEL_MODEL", "RONDEL_DATABASE_URL")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("RONDEL_HOME", str(tmp_path / "home"))


@pytest.fixture
def engine(rondel_env):
    """For `start()` and `agent.run()`, whose engine would otherwise last until the process ends."""
    yield
    close_runtimes()


@pytest.fixture
def model(scripted_model):
    return scripted_model


@pytest.fixture
def client(rondel_env):
    with Client() as client:
        yield client


@pytest.fixture
def cli(rondel_env, tmp_path):
    cli = Cli(tmp_path)
    yield cli
    cli.close()


@pytest.fixture
def reader(rondel_env):
    store = Store(rondel_env["RONDEL_DATABASE_URL"])
    yield Reader(store)
    store.close()


@pytest.fixture
def config(rondel_env, rondel_home):
    """Writes config.toml. Clients read it when they are made."""
    return (rondel_home / "config.toml").write_text
