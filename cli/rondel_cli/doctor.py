"""`rondel doctor`: each link of the chain, and what to do about a broken one."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, Literal

import httpx2
from pydantic import BaseModel

from rondel_cli.listening import host_and_port
from rondel_cli.logs import log_options
from rondel_client.temporal.embedded.binary import installed_binary
from rondel_client.temporal.embedded.engine import EmbeddedEngine
from rondel_core.config.providers import route_for
from rondel_core.config.webhooks import receiver_for
from rondel_core.errors import InputError, RondelError, StepError
from rondel_core.text import counted
from rondel_formats.settings_files import load_settings
from rondel_store.coordination import leases
from rondel_store.runs import notices, runs
from rondel_worker.runner import Session

State = Literal["ok", "warning", "error"]
Verdict = tuple[State, str]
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
_TOLERATED_SKEW = 5
_PROVIDER_SECONDS = 10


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
        "workers": _workers,
        "model": _model,
        "runs": _runs,
    }
    checks: list[Check] = []
    for name, probe in probes.items():
        try:
            state, detail = await probe(session)
        except RondelError as error:
            same = next((check.name for check in checks if check.detail == error.message), None)
            state, detail = "error", f"As for `{same}`." if same else error.message
        checks.append(Check(name=name, state=state, detail=detail))
    await session.close()
    return checks


async def _settings(session: Session) -> Verdict:
    settings, path = session.settings, session.settings.config_path
    log_options(settings, None, None)
    if address := settings.get("RONDEL_MONITOR"):
        host_and_port(address, "RONDEL_MONITOR")
    for name in settings.env:
        if name not in _VARIABLES and (meant := get_close_matches(name, _VARIABLES, 1, cutoff=0.87)):
            return "warning", f"{name} is not a setting. Did you mean {meant[0]}?"
    return "ok", f"The home is {session.settings.home}, {'with' if path.exists() else 'with no'} {path.name}."


async def _store(session: Session) -> Verdict:
    settings, driver, identity = session.settings, session.store.driver, session.store.identity()
    began = time.perf_counter()
    with session.store.write() as tx:
        tx.run("UPDATE rondel_migrations SET at = at")
        skew = abs(tx.now - time.time())
    found = f"{driver.place} (id {identity}) takes a write in {(time.perf_counter() - began) * 1000:.0f} ms."
    for name in settings.config.notify:
        with suppress(InputError), session.store.read() as tx:
            if notices.is_gone(tx, (receiver := receiver_for(name, settings)).digest):
                return "warning", f"{found} {receiver.gone_message}"
    if skew > _TOLERATED_SKEW:
        return (
            "warning",
            f"{found} Its clock is {skew:.0f} s from this host's, so timeouts will be off. Run NTP on both.",
        )
    if settings.shares_temporal_but_no_store:
        return (
            "warning",
            f"{found} Temporal is shared, but other hosts cannot see this store. Set RONDEL_DATABASE_URL.",
        )
    return "ok", found


async def _temporal(session: Session) -> Verdict:
    if session.settings.embedded and EmbeddedEngine(session.settings).address is None:
        if damage := EmbeddedEngine(session.settings).damage():
            return "warning", (
                f"The embedded engine's file is damaged ({damage}). Its next start sets it aside, "
                "and runs go on from the store."
            )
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


async def _workers(session: Session) -> Verdict:
    """Temporal's view of the queue, against the store's."""
    queue, workers = session.settings.task_queue, _serving(session)
    executions = await session.running_executions()
    pollers = await executions.pollers(queue) if executions else set()
    ours = f"/{session.store.identity()}"
    if strangers := sorted(poller for poller in pollers if not poller.endswith(ours)):
        return "warning", (
            f"In the last minute, `{queue}` was polled by a worker with another store ({', '.join(strangers[:3])}). It "
            "cannot work on these runs, and slows them. "
            "Give it and this shell the same RONDEL_DATABASE_URL, or different RONDEL_TASK_QUEUEs."
        )
    if absent := workers.keys() - pollers:
        return "warning", (
            f"{counted(len(absent), 'worker')} on this store, but not on this Temporal ({min(absent)}), or too busy "
            "to ask it for work. Check that all have the same TEMPORAL_ADDRESS and TEMPORAL_NAMESPACE."
        )
    if not workers:
        detail = f"None serves `{queue}`. `rondel run` needs none; for `rondel start`, run `rondel worker`."
        return "ok" if session.settings.embedded else "warning", detail
    versions = ", ".join(sorted({about["version"] for about in workers.values()}))
    return "ok", f"{counted(len(workers), 'worker')} on `{queue}`, with Rondel {versions}."


def _serving(session: Session) -> dict[str, dict[str, Any]]:
    with session.store.read() as tx:
        return leases.serving(tx, session.settings.task_queue)


async def _model(session: Session) -> Verdict:
    route, workers = route_for(session.settings.default_model, session.settings), {}
    with suppress(RondelError):  # The store has its own line.
        workers = _serving(session)
    default = f"The default is `{route.name}`, at the provider `{route.provider}`"
    if keyless := sorted(name for name, about in workers.items() if route.provider not in about["providers"]):
        return (
            "warning",
            f"{default}, for which the worker {keyless[0]} has no key or endpoint. Set it there.",
        )
    try:
        base_url = route.require_usable()
    except StepError as error:
        if workers:
            return (
                "ok",
                f"{default}. The workers have its key; this shell has none, so use `start`, not `run`.",
            )
        return "warning", error.message
    key = f"with the key in {route.key_variable}" if route.key else "with no key"
    try:
        async with httpx2.AsyncClient(timeout=_PROVIDER_SECONDS) as http:
            headers = {"Authorization": f"Bearer {route.key or 'none'}"}
            listing = await http.get(f"{base_url.rstrip('/')}/models", headers=headers)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        return (
            "error",
            f"{default}, which cannot be reached ({type(error).__name__}). Check its URL and the network.",
        )
    if listing.status_code == 401:
        # Not an error: a key may be allowed to chat but not to list, and some providers list by another header.
        return "warning", f"{default}, which refuses to list its models {key} (401). Check the key."
    return "ok", f"{default}, which answers, {key}. No model was called."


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
