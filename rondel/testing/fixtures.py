"""pytest fixtures. Flows run on a real Temporal server, in a home of their own, against a scripted model."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from rondel import Client
    from rondel.testing import ScriptedModel

_PRESET_PROVIDERS = ("anthropic", "gemini", "openrouter", "azure", "ollama")


@pytest.fixture(scope="session")
def rondel_home(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """The home whose embedded engine all tests share. The engine is stopped at the end."""
    from rondel._python.runtime import close_runtimes
    from rondel._sync_client import close_clients
    from rondel_client.temporal.embedded.engine import EmbeddedEngine
    from rondel_formats.settings_files import load_settings

    home = tmp_path_factory.mktemp("rondel")
    yield home
    # Whatever is still open would start the engine again.
    close_runtimes()
    close_clients()
    EmbeddedEngine(load_settings({"RONDEL_HOME": str(home)})).stop()


@pytest.fixture
def scripted_model() -> Iterator[ScriptedModel]:
    from rondel.testing import ScriptedModel

    with ScriptedModel() as model:
        yield model


@pytest.fixture
def rondel_env(
    rondel_home: Path, scripted_model: ScriptedModel, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> dict[str, str]:
    """Points this process and its children at an empty store and `scripted_model`, and at no real provider."""
    env = scripted_model.env | {
        "RONDEL_HOME": str(rondel_home),
        "RONDEL_DATABASE_URL": f"sqlite:///{tmp_path / 'rondel.db'}",
        "RONDEL_TASK_QUEUE": f"test-{secrets.token_hex(4)}",
        "TEMPORAL_ADDRESS": "",
        "TEMPORAL_PROFILE": "",
    }
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "")
    tables = (
        f'[providers.{name}]\nbase_url = "{scripted_model.url}"\napi_key_env = "OPENAI_API_KEY"\n'
        for name in _PRESET_PROVIDERS
    )
    (rondel_home / "config.toml").write_text("".join(tables))
    return env


@pytest.fixture
def rondel_client(rondel_env: dict[str, str]) -> Iterator[Client]:
    """A client that is also a worker, so both `run` and `start` make progress."""
    from rondel import Client

    with Client(worker=True) as client:
        yield client
