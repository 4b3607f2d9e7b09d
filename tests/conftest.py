import os

import pytest
from hypothesis import settings

from rondel import Client
from rondel._python.runtime import close_runtimes
from rondel_client.queries.operations import Queries
from rondel_client.temporal.embedded.binary import installed_binary
from rondel_client.temporal.embedded.engine import EmbeddedEngine
from rondel_formats.settings_files import load_settings
from rondel_store import Store
from servers import Postgres, Temporal
from support import Cli

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _own_surroundings(tmp_path, monkeypatch):
    """No test sees the developer's .env, keys or home."""
    monkeypatch.chdir(tmp_path)
    for name in os.environ:
        if (
            name.startswith(("OPENAI_", "ANTHROPIC_", "TEMPORAL_", "OTEL_"))
            or name.endswith("_API_KEY")
            or name in ("RONDEL_MODEL", "RONDEL_DATABASE_URL", "RONDEL_MONITOR", "RONDEL_API_TOKEN")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("RONDEL_HOME", str(tmp_path / "home"))


def pytest_generate_tests(metafunc):
    """`RONDEL_TEST_STORE=postgresql` moves every test there that does not look into SQLite's file."""
    if "store_kind" in metafunc.fixturenames:
        marked = metafunc.definition.get_closest_marker
        chosen = "postgresql" if marked("postgresql") else os.environ.get("RONDEL_TEST_STORE")
        if marked("sqlite"):
            return
        if chosen or marked("both_stores"):
            metafunc.parametrize("store_kind", [chosen] if chosen else ["sqlite", "postgresql"])


@pytest.fixture
def store_kind(request):
    return "postgresql" if request.node.get_closest_marker("team") else "sqlite"


@pytest.fixture(scope="session")
def temporal():
    with Temporal() as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def rondel_env(rondel_env, store_kind, request, monkeypatch):
    if store_kind == "postgresql":
        rondel_env["RONDEL_DATABASE_URL"] = request.getfixturevalue("postgres").new_database()
        monkeypatch.setenv("RONDEL_DATABASE_URL", rondel_env["RONDEL_DATABASE_URL"])
    if request.node.get_closest_marker("team"):
        rondel_env["TEMPORAL_ADDRESS"] = request.getfixturevalue("temporal").address
        monkeypatch.setenv("TEMPORAL_ADDRESS", rondel_env["TEMPORAL_ADDRESS"])
    return rondel_env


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
    yield Queries(store)
    store.close()


@pytest.fixture
def config(rondel_env, rondel_home):
    """Writes config.toml. Clients read it when they are made."""
    return (rondel_home / "config.toml").write_text


NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


@pytest.fixture
def bare_env(rondel_env, model, tmp_path):
    """Nothing of this machine's but its PATH."""
    # Starting the engine here finds or fetches its binary, which a program with another HOME could not.
    (engine := EmbeddedEngine(settings := load_settings())).attach()
    engine.detach()
    claude = {"ANTHROPIC_BASE_URL": model.url.removesuffix("/v1"), "ANTHROPIC_API_KEY": "scripted-model-key"}
    own = {
        "HOME": str(tmp_path),
        "PATH": os.environ["PATH"],
        "RONDEL_TEMPORAL_BIN": str(installed_binary(settings)),
    }
    return rondel_env | claude | NO_TELEMETRY | own
