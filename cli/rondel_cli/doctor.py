"""`rondel doctor`: checking each thing that a run depends on, and saying how to fix what is broken."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from difflib import get_close_matches
from functools import partial

from pydantic import BaseModel

from rondel_cli.listening import host_and_port
from rondel_cli.logs import log_options
from rondel_client.diagnosis import Diagnosed, Health
from rondel_client.service import Service
from rondel_core.config.settings import Settings
from rondel_core.errors import RondelError
from rondel_formats.settings_files import load_settings

_VARIABLES = (
    "RONDEL_HOME",
    "RONDEL_MODEL",
    "RONDEL_DATABASE_URL",
    "RONDEL_TASK_QUEUE",
    "RONDEL_API_TOKEN",
    "RONDEL_MONITOR",
    "RONDEL_LOG_LEVEL",
    "RONDEL_LOG_FORMAT",
    "RONDEL_IDLE_SECONDS",
    "RONDEL_START_SECONDS",
    "RONDEL_TEMPORAL_BIN",
    "RONDEL_TEMPORAL_UI_PORT",
    "TEMPORAL_ADDRESS",
    "TEMPORAL_NAMESPACE",
    "OPENAI_API_KEY",
    "OPENAI_BASE_URL",
)


class CheckResult(BaseModel):
    name: str
    state: Health
    detail: str


async def examine(*, live: bool = False) -> list[CheckResult]:
    try:
        service = Service(load_settings())
    except RondelError as error:
        return [CheckResult(name="settings", state="error", detail=error.message)]
    diagnosis = service.diagnosis
    probes: dict[str, Callable[[], Awaitable[Diagnosed]]] = {
        "settings": partial(_settings, service.settings),
        "store": diagnosis.store,
        "temporal": diagnosis.temporal,
        "workers": diagnosis.workers,
        "model": diagnosis.model,
        "runs": diagnosis.runs,
    }
    checks: list[CheckResult] = []
    for name, probe in probes.items():
        try:
            state, detail = await probe()
        except RondelError as error:
            same = next((check.name for check in checks if check.detail == error.message), None)
            state, detail = "error", f"As for `{same}`." if same else error.message
        checks.append(CheckResult(name=name, state=state, detail=detail))
    await service.close()
    return checks + await _live_checks(service.settings) if live else checks


async def _live_checks(settings: Settings) -> list[CheckResult]:
    from rondel_cli.live_check import LiveCheck

    checks: list[CheckResult] = []
    try:
        async for name, (state, detail) in LiveCheck(settings).results():
            checks.append(CheckResult(name=name, state=state, detail=detail))
    except RondelError as error:
        checks.append(CheckResult(name="live", state="error", detail=error.message))
    return checks


async def _settings(settings: Settings) -> Diagnosed:
    path = settings.config_path
    log_options(settings, None, None)
    if address := settings.get("RONDEL_MONITOR"):
        host_and_port(address, "RONDEL_MONITOR")
    for name in settings.env:
        if name not in _VARIABLES and (meant := get_close_matches(name, _VARIABLES, 1, cutoff=0.87)):
            return "warning", f"{name} is not a setting. Did you mean {meant[0]}?"
    return "ok", f"The home is {settings.home}, {'with' if path.exists() else 'with no'} {path.name}."
