"""`rondel doctor`: each link of the chain, and what to do about a broken one."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Literal

from pydantic import BaseModel

from rondel._session import Session
from rondel._settings import load_settings
from rondel_core.errors import RondelError, StepError
from rondel_core.providers import route_for
from rondel_core.text import counted
from rondel_store import leases, runs
from rondel_worker.binary import installed_binary
from rondel_worker.embedded import EmbeddedEngine

State = Literal["ok", "warning", "error"]
Verdict = tuple[State, str]


class Check(BaseModel):
    name: str
    state: State
    detail: str


async def examine() -> list[Check]:
    try:
        session = Session(load_settings())
    except RondelError as error:
        return [Check(name="settings", state="error", detail=error.message)]
    probes: dict[str, Callable[[Session], Awaitable[Verdict]]] = {
        "settings": _settings,
        "store": _store,
        "temporal": _temporal,
        "model": _model,
        "runs": _runs,
    }
    checks = []
    for name, probe in probes.items():
        try:
            state, detail = await probe(session)
        except RondelError as error:
            state, detail = "error", error.message
        checks.append(Check(name=name, state=state, detail=detail))
    await session.close()
    return checks


async def _settings(session: Session) -> Verdict:
    path = session.settings.config_path
    return "ok", f"The home is {session.settings.home}, {'with' if path.exists() else 'with no'} {path.name}."


async def _store(session: Session) -> Verdict:
    with session.store.write() as tx:
        workers = len(leases.live_workers(tx))
    return "ok", f"{session.store.driver.place} can be written; {counted(workers, 'live worker')}."


async def _temporal(session: Session) -> Verdict:
    if session.settings.embedded and EmbeddedEngine(session.settings).address is None:
        binary = installed_binary(session.settings)
        return (
            "ok",
            f"The embedded engine starts when needed, {f'from {binary}' if binary else 'after a download'}.",
        )
    client = await session.connection().client()
    await (await session.executions()).check()
    which = "The embedded engine" if session.settings.embedded else "The server"
    return (
        "ok",
        f"{which} at {client.service_client.config.target_host} answers for the namespace `{client.namespace}`.",
    )


async def _model(session: Session) -> Verdict:
    route = route_for(session.settings.default_model, session.settings)
    try:
        route.require_usable()
    except StepError as error:
        return "warning", error.message
    key = f"with the key in {route.key_variable}" if route.key else "with no key"
    return (
        "ok",
        f"The default is `{route.name}`, at the provider `{route.provider}`, {key}. It was not called.",
    )


async def _runs(session: Session) -> Verdict:
    with session.store.read() as tx:
        live = runs.newest(tx, runs.Filter(status="running"))
    executions = await session.running_executions() if live else None
    mended = sum([await executions.reconcile(run) for run in live]) if executions else 0
    waiting = await asyncio.to_thread(session.reader.runs, status="waiting")
    stranded = sum(run.waiting_for == "worker" for run in waiting)
    detail = f"{len(live):,} unfinished" + (
        f"; {mended:,} brought back in step with Temporal" if mended else ""
    )
    if stranded:
        return "warning", f"{detail}; {stranded:,} with no worker. `rondel resume --all` goes on with them."
    return "ok", f"{detail}."
