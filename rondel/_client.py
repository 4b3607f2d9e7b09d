"""The asynchronous client."""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from rondel._python import apps
from rondel._session import Session
from rondel._settings import load_settings
from rondel_client.control import NewRun
from rondel_client.models import Cost, Event, RunStatus, RunSummary, Turn

if TYPE_CHECKING:
    from rondel._flows.loading import FlowSource
    from rondel._flows.report import Validation


class RunOptions(TypedDict, total=False):
    variables: Mapping[str, Any] | None
    id: str | None
    """Starting again with the same id, flow, input and variables gives the same run."""
    model: str | None
    """Replaces every model in the flow."""
    tags: Mapping[str, str] | None
    dialect: str | None
    """`native`, `zen`, `runtype` or `iterate`, if the content should not decide."""


class AsyncRun:
    """A handle on one run. It stays valid whatever process works on the run."""

    def __init__(self, session: Session, run_id: str) -> None:
        self._session = session
        self.id = run_id

    def __repr__(self) -> str:
        return f"AsyncRun({self.id!r})"

    async def status(self) -> RunStatus:
        return await asyncio.to_thread(self._session.reader.status, self.id)

    async def result(self, *, timeout: float | None = None) -> RunStatus:
        """Wait for the end. A failed run is returned, not raised. Raises `TimeoutError` after `timeout` seconds."""
        async with asyncio.timeout(timeout):
            await self._session.wait(self.id)
        return await self.status()

    wait = result

    async def resume(self) -> RunStatus:
        """Work on an interrupted or failed run in this process, from its last recorded step to its end."""
        await self._session.revive(self.id)
        await self._session.work(self.id)
        return await self.status()

    async def transcript(self, *, after: int = 0) -> list[Turn]:
        return await asyncio.to_thread(self._session.reader.transcript, self.id, after)

    async def cost(self) -> Cost:
        return await asyncio.to_thread(self._session.reader.cost, self.id)

    def follow(
        self, *, after: int = 0, types: Collection[str] | None = None, steps: Collection[str] | None = None
    ) -> AsyncIterator[Event]:
        """Events as they happen, until the run ends. `after` is the `seq` of the last one already seen."""
        return self._session.follow(self.id, after, types, steps)

    async def cancel(self) -> RunStatus:
        """Close the calls in flight and send no more. The transcript and the bill are kept."""
        await self._session.cancel(self.id)
        return await self.status()

    async def approve(
        self, *, request: str | None = None, comment: str | None = None, by: str | None = None
    ) -> RunStatus:
        """Say yes to the pending approval; `request` is its id, if there are several."""
        await self._session.answer(self.id, True, request, comment, by)
        return await self.status()

    async def reject(
        self, *, request: str | None = None, comment: str | None = None, by: str | None = None
    ) -> RunStatus:
        await self._session.answer(self.id, False, request, comment, by)
        return await self.status()


class AsyncClient:
    """Starts and reads runs.

    With `worker=True` this process also serves the shared queue. `app` names modules or files with functions.
    `allow_shell` lets that worker run commands and file tools. `env` overrides
    environment variables for this client alone.
    """

    def __init__(
        self,
        *,
        worker: bool = False,
        app: str | Sequence[str] = (),
        allow_shell: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._session = Session(load_settings(env))
        self._worker = worker
        self._allow_shell = allow_shell
        self._modules = [app] if isinstance(app, str) else list(app)
        for module in self._modules:
            apps.load_module(module, Path.cwd())

    async def __aenter__(self) -> Self:
        try:
            await self._serve_if_asked()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Runs that are not finished stay resumable."""
        await self._session.close()

    async def start(self, flow: FlowSource, input: Any = None, **options: Unpack[RunOptions]) -> AsyncRun:
        """Submit a run to the shared queue and return at once. It needs a worker to make progress."""
        new = await asyncio.to_thread(self._prepare, flow, input, options)
        await self._serve_if_asked()
        return AsyncRun(self._session, (await self._session.submit(new)).id)

    async def run(self, flow: FlowSource, input: Any = None, **options: Unpack[RunOptions]) -> RunStatus:
        """Start a run and work on it in this process until it ends."""
        run = await self._session.open(await asyncio.to_thread(self._prepare, flow, input, options))
        await self._session.work(run.id)
        return await AsyncRun(self._session, run.id).status()

    async def get(self, id: str) -> AsyncRun:
        """Raises `RunNotFoundError` if there is no such run."""
        return AsyncRun(self._session, (await asyncio.to_thread(self._session.reader.row, id)).id)

    async def resume(self, id: str) -> RunStatus:
        return await (await self.get(id)).resume()

    async def list(
        self,
        *,
        status: str | None = None,
        flow: str | None = None,
        tags: Mapping[str, str] | None = None,
        limit: int | None = None,
    ) -> builtins.list[RunSummary]:
        """Runs, newest first."""
        return await asyncio.to_thread(
            self._session.reader.runs, status=status, flow=flow, tags=tags, limit=limit
        )

    async def cost(self, *, flow: str | None = None, tags: Mapping[str, str] | None = None) -> Cost:
        """The ledger of all the runs that fit."""
        return await asyncio.to_thread(self._session.reader.cost, flow=flow, tags=tags)

    async def validate(
        self, flow: FlowSource, *, variables: Mapping[str, Any] | None = None, dialect: str | None = None
    ) -> Validation:
        from rondel._flows.report import validate

        return await asyncio.to_thread(validate, flow, variables, dialect, self._session.settings)

    async def _serve_if_asked(self) -> None:
        if self._worker:
            await self._session.serve(allow_shell=self._allow_shell)

    def _prepare(self, flow: FlowSource, input: Any, options: RunOptions) -> NewRun:
        from rondel._flows.preparing import open_flow, prepare_run

        loaded, own, app = open_flow(flow, self._modules, options.get("dialect"))
        chosen: dict[str, Any] = {key: options.get(key) for key in ("id", "model", "tags")}
        chosen["variables"] = own | dict(options.get("variables") or {})
        return prepare_run(loaded, self._session.settings, input, app=app, **chosen)
