"""The checks behind `rondel doctor`. Each checks one thing that runs need, and says how to fix it."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from datetime import date
from typing import Any, Literal

import httpx2

from rondel_client.queries.operations import Queries
from rondel_client.temporal.embedded.binary import installed_binary
from rondel_client.temporal.embedded.engine import EmbeddedEngine
from rondel_client.temporal.executions import Executions
from rondel_client.temporal.link import TemporalLink
from rondel_core.config.loopback import keep_off_proxies
from rondel_core.config.providers import route_for
from rondel_core.config.settings import Settings
from rondel_core.config.webhooks import receiver_for
from rondel_core.errors import InputError, RondelError, StepError
from rondel_core.text import counted
from rondel_store import Store
from rondel_store.coordination import leases
from rondel_store.runs import notices, runs

Health = Literal["ok", "warning", "error"]
Diagnosed = tuple[Health, str]
_TOLERATED_SKEW = 5
_PROVIDER_SECONDS = 10


class Diagnosis:
    def __init__(self, settings: Settings, store: Store, temporal: TemporalLink) -> None:
        self._settings, self._store, self._temporal = settings, store, temporal

    async def store(self) -> Diagnosed:
        settings, driver, identity = self._settings, self._store.driver, self._store.identity()
        began = time.perf_counter()
        with self._store.write() as tx:
            tx.run("UPDATE rondel_migrations SET at = at")
            skew = abs(tx.now - time.time())
        found = (
            f"{driver.place} (id {identity}) takes a write in {(time.perf_counter() - began) * 1000:.0f} ms."
        )
        for name in settings.config.notify:
            with suppress(InputError), self._store.read() as tx:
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

    async def temporal(self) -> Diagnosed:
        if self._temporal.is_stopped:
            if damage := EmbeddedEngine(self._settings).damage():
                return "warning", (
                    f"The embedded engine's file is damaged ({damage}). Its next start sets it aside, "
                    "and runs go on from the store."
                )
            binary = installed_binary(self._settings)
            return (
                "ok",
                f"The embedded engine starts when needed, {f'from {binary}' if binary else 'after a download'}.",
            )
        client = await self._temporal.connection().client()
        await (await self._temporal.executions()).check()
        which = "The embedded engine" if self._settings.embedded else "The server"
        return (
            "ok",
            f"{which} at {client.service_client.config.target_host} answers for the namespace `{client.namespace}`.",
        )

    async def workers(self) -> Diagnosed:
        """Compare the workers that poll the queue in Temporal with the workers that have a lease in the
        store.
        """
        queue, workers = self._settings.task_queue, self._serving()
        executions = await self._running_executions()
        pollers = await executions.pollers(queue) if executions else set()
        ours = f"/{self._store.identity()}"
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
            detail = (
                f"None serves `{queue}`. `rondel run` needs none; for `rondel start`, run `rondel worker`."
            )
            return "ok" if self._settings.embedded else "warning", detail
        versions = ", ".join(sorted({about["version"] for about in workers.values()}))
        return "ok", f"{counted(len(workers), 'worker')} on `{queue}`, with Rondel {versions}."

    async def model(self) -> Diagnosed:
        route, workers = route_for(self._settings.default_model, self._settings), {}
        with suppress(RondelError):  # The store's own check reports a store that cannot be read.
            workers = self._serving()
        default = f"The default is `{route.name}`, at the provider `{route.provider}`"
        if retiring := route.shutdown_warning(date.today()):
            return "warning", f"{retiring} RONDEL_MODEL sets the default."
        if keyless := sorted(
            name for name, about in workers.items() if route.provider not in about["providers"]
        ):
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
        keep_off_proxies([base_url])
        try:
            async with httpx2.AsyncClient(timeout=_PROVIDER_SECONDS) as http:
                path, headers = "/models", {"Authorization": f"Bearer {route.key or 'none'}"}
                if route.protocol == "messages":
                    path, headers = "/v1/models", headers | {"anthropic-version": "2023-06-01"}
                listing = await http.get(f"{base_url.rstrip('/')}{path}", headers=headers)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            return (
                "error",
                f"{default}, which cannot be reached ({type(error).__name__}). Check its URL and the network.",
            )
        if listing.status_code == 401:
            # Not an error: a key may be allowed to chat but not to list, and some providers list by another header.
            return "warning", f"{default}, which refuses to list its models {key} (401). Check the key."
        if not listing.is_success:
            return "ok", f"{default}, which is up but lists no models. `--live` would try it {key}."
        return "ok", f"{default}, which answers, {key}."

    async def runs(self) -> Diagnosed:
        with self._store.read() as tx:
            live = runs.newest(tx, runs.Filter(status="running"))
        executions = await self._running_executions() if live else None
        mended = sum([await executions.reconcile(run) for run in live]) if executions else 0
        waiting = await asyncio.to_thread(Queries(self._store).runs, status="waiting")
        stranded = sum(run.waiting_for == "worker" for run in waiting)
        detail = f"{len(live):,} unfinished" + (
            f"; {mended:,} brought back in step with Temporal" if mended else ""
        )
        if stranded:
            return (
                "warning",
                f"{detail}; {stranded:,} with no worker. `rondel resume --all` goes on with them.",
            )
        return "ok", f"{detail}."

    def _serving(self) -> dict[str, dict[str, Any]]:
        with self._store.read() as tx:
            return leases.serving(tx, self._settings.task_queue)

    async def _running_executions(self) -> Executions | None:
        return None if self._temporal.is_stopped else await self._temporal.executions()
