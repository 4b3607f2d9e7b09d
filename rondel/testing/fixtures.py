"""pytest fixtures. Flows run on a real Temporal server, in a home of their own, against a scripted model."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from rondel import Client
    from rondel.testing import ScriptedModel

_PRESET_PROVIDERS = ("anthropic", "gemini", "openrouter", "azure", "ollama")
_OTHER_ADDRESSES = (
    *(
        "TEMPORAL_ADDRESS",
        "TEMPORAL_PROFILE",
        "AZURE_OPENAI_ENDPOINT",
        "OPENAI_API_BASE",
        "RONDEL_GATEWAY_URL",
    ),
    *("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"),
)
"""Variables that could point a test at a real server.

`scripted_model` sets each to an empty string, because a `.env` file could set a variable that was removed.
"""


@pytest.fixture(scope="session")
def rondel_home(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """The home whose embedded engine all tests share. The engine is stopped at the end."""
    from rondel._python.runtime import close_runtimes
    from rondel._sync_client import close_clients
    from rondel_client.temporal.embedded.engine import EmbeddedEngine
    from rondel_formats.settings_files import load_settings

    home = tmp_path_factory.mktemp("rondel")
    yield home
    # Close runtimes and clients first, because any that stayed open would start the engine again.
    close_runtimes()
    close_clients()
    EmbeddedEngine(load_settings({"RONDEL_HOME": str(home)})).stop()


@pytest.fixture
def scripted_model(
    rondel_home: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> Iterator[ScriptedModel]:
    """A `ScriptedModel` that this process and its children use in place of any real provider.

    The test also gets an empty store and a task queue of its own.
    """
    from rondel.testing import ScriptedModel

    with ScriptedModel() as model:
        for name, value in (dict.fromkeys(_OTHER_ADDRESSES, "") | model.env).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("RONDEL_HOME", str(rondel_home))
        monkeypatch.setenv("RONDEL_DATABASE_URL", f"sqlite:///{tmp_path / 'rondel.db'}")
        monkeypatch.setenv("RONDEL_TASK_QUEUE", f"test-{secrets.token_hex(4)}")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", model.url.removesuffix("/v1"))
        monkeypatch.setenv("ANTHROPIC_API_KEY", model.env["OPENAI_API_KEY"])
        tables = (
            f'[providers.{name}]\nbase_url = "{model.url}"\napi_key_env = "OPENAI_API_KEY"\n'
            for name in _PRESET_PROVIDERS
        )
        (rondel_home / "config.toml").write_text("".join(tables))
        yield model


@pytest.fixture
def rondel_env(scripted_model: ScriptedModel) -> dict[str, str]:
    """The variables that `scripted_model` has set, for a process that does not inherit them."""
    names = (
        "RONDEL_HOME",
        "RONDEL_DATABASE_URL",
        "RONDEL_TASK_QUEUE",
        "TEMPORAL_ADDRESS",
        "TEMPORAL_PROFILE",
    )
    return scripted_model.env | {name: os.environ[name] for name in names}


@pytest.fixture
def rondel_client(rondel_env: dict[str, str]) -> Iterator[Client]:
    """A client that is also a worker, so both `run` and `start` make progress."""
    from rondel import Client

    with Client(worker=True) as client:
        yield client
