"""Rondel runs loops of LLM turns that must not be lost.

A recorded call is never sent again, and every request that is sent is on the bill, whatever crashes.

    from rondel import Client

    with Client() as client:
        run = client.run("tagline.yaml", variables={"product": "a kettle"}, id="kettle-1")
        print(run.output, run.stop_reason, run.cost.usd)

Kill that program and start it again, and it goes on from the turn that was in flight.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rondel._client import AsyncClient, AsyncRun
    from rondel._flows.report import Validation
    from rondel._sync_client import Client, Run
    from rondel_client.models import Cost, Event, RunStatus, RunSummary, Turn
    from rondel_core.errors import (
        InputError,
        InvalidFlowError,
        RondelError,
        RunNotFoundError,
        UnavailableError,
    )

__all__ = [
    "AsyncClient",
    "AsyncRun",
    "Client",
    "Cost",
    "Event",
    "InputError",
    "InvalidFlowError",
    "RondelError",
    "Run",
    "RunNotFoundError",
    "RunStatus",
    "RunSummary",
    "Turn",
    "UnavailableError",
    "Validation",
]

# Names load on first use, so that `rondel status` does not wait for what only `rondel run` needs.
_HOMES = {
    "rondel._client": "AsyncClient AsyncRun",
    "rondel._flows.report": "Validation",
    "rondel._sync_client": "Client Run",
    "rondel_client.models": "Cost Event RunStatus RunSummary Turn",
    "rondel_core.errors": "InputError InvalidFlowError RondelError RunNotFoundError UnavailableError",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'rondel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
