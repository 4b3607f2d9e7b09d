"""The asynchronous client."""

from __future__ import annotations

import asyncio
import builtins
import warnings
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack, overload

from rondel_client.control import operations
from rondel_client.control.operations import NewRun
from rondel_client.models import (
    Cost,
    Diff,
    Event,
    ForkPreview,
    Item,
    Iteration,
    LoopStats,
    RunStatus,
    RunSummary,
    Turn,
)
from rondel_client.queries.filters import RunFilter, event_types
from rondel_client.submit import user_code
from rondel_core.config.settings import Settings
from rondel_formats.settings_files import load_settings
from rondel_worker.runner import Session

if TYPE_CHECKING:
    from rondel_client.submit.forking import ForkOptions
    from rondel_client.submit.validation import Validation
    from rondel_formats.flows.loading import FlowSource


class RunOptions(TypedDict, total=False):
    variables: Mapping[str, Any] | None
    id: str | None
    """Starting again with the same id, flow, input and variables gives the same run."""
    model: str | None
    """Replaces every model in the flow."""
    tags: Mapping[str, str] | None
    max_usd: float | None
    max_calls: int | None
    max_wait: str | float | None
    """How long a call waits out an outage, a rate limit or a spent quota, such as `8h`."""
    limit: int | None
    """Run only the first items of a `for_each`."""
    notify: Sequence[str]
    """Names of `[notify.NAME]` tables in config.toml."""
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

    async def resume(self, *, detach: bool = False, max_wait: str | float | None = None) -> RunStatus:
        """Work on an interrupted or failed run in this process, from its last recorded step to its end.

        With `detach`, hand it to the workers and return at once.
        """
        await asyncio.to_thread(operations.set_max_wait, self._session.store, self.id, max_wait)
        if detach:
            await self._session.requeue(self.id)
        else:
            await self._session.revive(self.id)
            await self._session.work(self.id)
        return await self.status()

    async def transcript(self, *, after: int = 0, prompts: bool = False) -> list[Turn]:
        return await asyncio.to_thread(self._session.reader.transcript, self.id, after, prompts=prompts)

    async def cost(self) -> Cost:
        return await asyncio.to_thread(self._session.reader.cost, self.id)

    def follow(
        self, *, after: int = 0, types: Collection[str] | None = None, steps: Collection[str] | None = None
    ) -> AsyncIterator[Event]:
        """Events as they happen, until the run ends. `after` is the `seq` of the last one already seen."""
        return self._session.follow(self.id, after, event_types(types), steps)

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

    async def pause(self) -> RunStatus:
        """Let the calls in flight finish, and send no more until `unpause`."""
        await asyncio.to_thread(operations.set_paused, self._session.store, self.id, True)
        return await self.status()

    async def unpause(self) -> RunStatus:
        await asyncio.to_thread(operations.set_paused, self._session.store, self.id, False)
        return await self.status()

    async def steer(self, text: str) -> RunStatus:
        """Add a note to the next turn's prompt, once."""
        await asyncio.to_thread(operations.steer, self._session.store, self.id, text)
        return await self.status()

    async def items(self, *, failed: bool = False, loop: str | None = None) -> list[Item]:
        """A `for_each`'s results, beside its items."""
        return await asyncio.to_thread(self._session.reader.items, self.id, failed=failed, loop=loop)

    async def iterations(self, *, loop: str | None = None) -> list[Iteration]:
        """What each iteration of a loop scored and cost."""
        return await asyncio.to_thread(self._session.reader.iterations, self.id, loop)

    async def diff(self, first: int, second: int, *, loop: str | None = None) -> Diff:
        """How one iteration's draft differs from another's."""
        return await asyncio.to_thread(self._session.reader.diff, self.id, first, second, loop)

    async def delete(self) -> None:
        """Remove the run's text. Its costs and scores stay, and so do its forks."""
        await asyncio.to_thread(operations.delete, self._session.store, [self.id])

    @overload
    async def fork(
        self, *, detach: bool = False, dry_run: Literal[False] = False, **options: Unpack[ForkOptions]
    ) -> AsyncRun: ...

    @overload
    async def fork(self, *, dry_run: Literal[True], **options: Unpack[ForkOptions]) -> ForkPreview: ...

    async def fork(
        self, *, detach: bool = False, dry_run: bool = False, **options: Unpack[ForkOptions]
    ) -> AsyncRun | ForkPreview:
        """A new run that reuses this one's turns, unbilled, up to the first that differs.

        This process works on it, unless `detach` hands it to the workers. `dry_run` only says what it would do.
        """
        from rondel_client.submit.fork_preview import preview_fork
        from rondel_client.submit.forking import prepare_fork

        new = await asyncio.to_thread(
            prepare_fork, self._session.store, self._session.settings, self.id, options
        )
        if dry_run:
            return await asyncio.to_thread(preview_fork, self._session.store, new)
        await (self._session.submit(new) if detach else self._session.open(new))
        for warning in new.warnings:
            warnings.warn(warning, stacklevel=2)
        if not detach:
            self._session.work_in_background(new.id)
        return AsyncRun(self._session, new.id)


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
            user_code.load_module(module, Path.cwd())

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
        self, *, limit: int | None = None, before: str | None = None, **only: Unpack[RunFilter]
    ) -> builtins.list[RunSummary]:
        """Runs, newest first. For the next page, give the last one's id as `before`."""
        return await asyncio.to_thread(self._session.reader.runs, limit=limit, before=before, **only)

    async def cost(self, *, by: str | None = None, **only: Unpack[RunFilter]) -> Cost:
        """The ledger of all the runs that fit. `by` is `model`, `flow`, `day`, `run` or `tag:KEY`."""
        return await asyncio.to_thread(self._session.reader.cost, by=by, **only)

    async def stats(self, **only: Unpack[RunFilter]) -> builtins.list[LoopStats]:
        """What each further iteration gained and cost, for each loop of the runs that fit."""
        return await asyncio.to_thread(self._session.reader.stats, **only)

    async def prune(self, older_than: str | float = "30d", *, dry_run: bool = False) -> builtins.list[str]:
        """Delete the text of the runs that ended longer ago than that. Gives their ids."""
        return await asyncio.to_thread(operations.prune, self._session.store, older_than, dry_run=dry_run)

    async def validate(
        self, flow: FlowSource, *, variables: Mapping[str, Any] | None = None, dialect: str | None = None
    ) -> Validation:
        from rondel_client.submit.validation import validate

        return await asyncio.to_thread(
            validate, flow, variables, dialect, self._session.settings, check_functions=bool(self._modules)
        )

    async def _serve_if_asked(self) -> None:
        if self._worker:
            await self._session.serve(allow_shell=self._allow_shell)

    def _prepare(self, flow: FlowSource, input: Any, options: RunOptions) -> NewRun:
        new = new_run(self._session.settings, self._modules, flow, input, options)
        for warning in new.warnings:
            warnings.warn(warning, stacklevel=1)
        return new


def new_run(
    settings: Settings, modules: Sequence[str], flow: FlowSource, input: Any, options: RunOptions
) -> NewRun:
    from rondel_client.submit.preparing import open_flow, prepare_run, require_known_options

    require_known_options(options, RunOptions, "a run")
    loaded, own, app = open_flow(flow, modules, options.get("dialect"))
    chosen: dict[str, Any] = {key: value for key, value in options.items() if key != "dialect"}
    chosen["variables"] = own | dict(options.get("variables") or {})
    return prepare_run(loaded, settings, input, app=app, **chosen)
