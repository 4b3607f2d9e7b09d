"""The asynchronous client."""

from __future__ import annotations

import asyncio
import builtins
import warnings
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, Unpack, overload

from rondel_client.control.operations import ResumeOptions
from rondel_client.models import (
    Comparison,
    Cost,
    Diff,
    DryRun,
    Event,
    ForkPreview,
    Item,
    Iteration,
    LoopStats,
    RunStatus,
    RunSummary,
    Try,
    Turn,
)
from rondel_client.queries.filters import RunFilter, event_types
from rondel_client.submit import user_code
from rondel_client.submit.forking import ForkOptions
from rondel_client.submit.new_run import NewRun
from rondel_client.submit.preparing import Runnable, RunOptions
from rondel_client.submit.validation import Validation
from rondel_core.errors import InputError
from rondel_core.registry import is_compilable
from rondel_formats.flows.loading import FlowSource
from rondel_formats.settings_files import load_settings
from rondel_worker.runner import Runner


class AsyncRun:
    """A handle on one run. It stays valid whatever process works on the run."""

    def __init__(self, runner: Runner, run_id: str, *, is_typed: bool = False) -> None:
        """With `is_typed`, its output and variables are Python values, as its code made them, and not JSON."""
        self._runner, self._service, self._is_typed = runner, runner.service, is_typed
        self.id = run_id

    def __repr__(self) -> str:
        return f"AsyncRun({self.id!r})"

    async def status(self) -> RunStatus:
        return await asyncio.to_thread(self._service.queries.status, self.id, restored=self._is_typed)

    async def result(self, *, timeout: float | None = None) -> RunStatus:
        """Wait for the end. A failed run is returned, not raised. Raises `TimeoutError` after `timeout` seconds."""
        async with asyncio.timeout(timeout):
            ended = await self._service.following.wait(self.id)
        return await self.status() if self._is_typed else ended

    wait = result

    async def resume(
        self,
        *,
        detach: bool = False,
        max_wait: str | float | None = None,
        economy: str | float | None = None,
        replay: bool | None = None,
        strict: bool | None = None,
        compact: bool = False,
        drop_last: int | None = None,
        allow_differing: bool = False,
        allow_changed_files: bool = False,
    ) -> RunStatus:
        """Work on an interrupted or failed run in this process, from its last recorded step to its end.

        With `detach`, hand it to the workers and return at once. With `compact`, its conversations are
        summarised from now on when they outgrow the context. The last three options are for a run of your own
        code, and say what is replayed to it.
        """
        options = ResumeOptions(
            max_wait, replay, strict, compact, drop_last, allow_differing, allow_changed_files, economy
        )
        if detach:
            return await self._service.control.resume(self.id, options)
        await self._runner.resume(self.id, options)
        await self._runner.work(self.id)
        return await self.status()

    async def transcript(self, *, after: int = 0, prompts: bool = False) -> list[Turn]:
        return await asyncio.to_thread(self._service.queries.transcript, self.id, after, prompts=prompts)

    async def cost(self) -> Cost:
        return await asyncio.to_thread(self._service.queries.cost, self.id)

    def follow(
        self, *, after: int = 0, types: Collection[str] | None = None, steps: Collection[str] | None = None
    ) -> AsyncIterator[Event]:
        """Yield events as they happen, until the run ends.

        To skip events that were already seen, pass the last event's `seq` as `after`.
        """
        return self._service.following.events(self.id, after, event_types(types), steps)

    async def cancel(self) -> RunStatus:
        """Close the calls in flight and send no more. The transcript and the bill are kept.

        If the run has a provider's batch, this waits until that is cancelled and billed, which can take minutes.
        """
        await self._service.control.cancel(self.id)
        await self._runner.settle_batches(self.id)
        return await self.status()

    async def approve(
        self,
        *,
        request: str | None = None,
        comment: str | None = None,
        by: str | None = None,
        text: str | None = None,
    ) -> RunStatus:
        """Approve the pending request. If several are pending, `request` gives the id of the one to approve.

        `text` replaces the draft that is being approved.
        """
        return await self._service.control.answer(self.id, True, request, comment, by, text)

    async def reject(
        self, *, request: str | None = None, comment: str | None = None, by: str | None = None
    ) -> RunStatus:
        return await self._service.control.answer(self.id, False, request, comment, by)

    async def pause(self) -> RunStatus:
        """Let the calls in flight finish, and send no more until `unpause`."""
        return await self._service.control.pause(self.id)

    async def unpause(self) -> RunStatus:
        return await self._service.control.unpause(self.id)

    async def hurry(self) -> RunStatus:
        """Stop waiting for providers' batches. Finished answers are kept, and the rest go as usual."""
        return await self._service.control.hurry(self.id)

    async def steer(self, text: str) -> RunStatus:
        """Add a note to the next turn's prompt, once."""
        return await self._service.control.steer(self.id, text)

    async def items(
        self, *, failed: bool = False, loop: str | None = None, after: int = 0, limit: int | None = None
    ) -> list[Item]:
        """Return the items of a `for_each`, each with its result.

        For the next page, pass the last item's `index` as `after`.
        """
        return await asyncio.to_thread(
            self._service.queries.items, self.id, failed=failed, loop=loop, after=after, limit=limit
        )

    async def iterations(self, *, loop: str | None = None) -> list[Iteration]:
        """What each iteration of a loop scored and cost."""
        return await asyncio.to_thread(self._service.queries.iterations, self.id, loop)

    async def tries(self, *, loop: str | None = None) -> list[Try]:
        """The tries of an `optimize`, and why each was kept or not."""
        return await asyncio.to_thread(self._service.queries.tries, self.id, loop)

    async def diff(
        self,
        first: int | str | None = None,
        second: int | str | None = None,
        *,
        loop: str | None = None,
        item: int | None = None,
    ) -> Diff:
        """Show how the drafts of two iterations differ.

        In an `optimize`, name a try by its iteration and candidate, such as `"2.1"`. In a flow with `repo`,
        `item` shows what one item changed.
        """
        return await asyncio.to_thread(self._service.queries.diff, self.id, first, second, loop, item)

    async def delete(self) -> None:
        """Remove the run's text. Its costs and scores stay, and so do its forks."""
        await self._service.control.delete(self.id)
        await self._runner.settle_batches(self.id)

    @overload
    async def fork(
        self, *, detach: bool = False, dry_run: Literal[False] = False, **options: Unpack[ForkOptions]
    ) -> AsyncRun: ...

    @overload
    async def fork(self, *, dry_run: Literal[True], **options: Unpack[ForkOptions]) -> ForkPreview: ...

    async def fork(
        self, *, detach: bool = False, dry_run: bool = False, **options: Unpack[ForkOptions]
    ) -> AsyncRun | ForkPreview:
        """Start a new run that reuses this run's turns, at no cost, up to the first turn that differs.

        This process works on the new run, unless `detach` hands it to the workers. With `dry_run`, nothing is
        started, and a preview of the fork is returned.
        """
        if dry_run:
            return await asyncio.to_thread(self._service.submit.preview_fork, self.id, options)
        new = await asyncio.to_thread(self._service.submit.prepare_fork, self.id, options)
        await (self._service.submit.hand_over(new) if detach else self._runner.start(new))
        warn_of(new)
        if not detach:
            self._runner.work_in_background(new.id)
        return AsyncRun(self._runner, new.id, is_typed=self._is_typed)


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
        self._runner = Runner(load_settings(env))
        self._service = self._runner.service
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
        """Stop this client's work and close its connections. Unfinished runs can be resumed later."""
        await self._runner.close()

    async def start(self, flow: Runnable, input: Any = None, **options: Unpack[RunOptions]) -> AsyncRun:
        """Submit a run to the shared queue and return at once. It needs a worker to make progress.

        `flow` may be an `AgentFlow`, an `Agent` or a durable function. Any worker that has its module runs it.
        """
        new = await asyncio.to_thread(self._prepare, flow, input, options)
        if is_compilable(flow) and not (
            self._worker or (new.submission.app and new.submission.app.flow_name)
        ):
            raise InputError(
                f"No worker could find `{new.flow.name}`, since no module holds it in a variable. Define it at the "
                "top level of a module, or work on it in this process with `run`.",
                code="FUNCTION_NOT_FOUND",
            )
        await self._serve_if_asked()
        await self._service.submit.hand_over(new)
        return AsyncRun(self._runner, new.id, is_typed=is_compilable(flow))

    async def run(self, flow: Runnable, input: Any = None, **options: Unpack[RunOptions]) -> RunStatus:
        """Start a run and work on it in this process until it ends."""
        new = await asyncio.to_thread(self._prepare, flow, input, options)
        await self._runner.start(new)
        await self._runner.work(new.id)
        return await AsyncRun(self._runner, new.id, is_typed=is_compilable(flow)).status()

    async def dry_run(self, flow: Runnable, input: Any = None, **options: Unpack[RunOptions]) -> DryRun:
        """Preview the items that a run's `for_each` loops would go through. Nothing is stored or sent."""
        new = await asyncio.to_thread(self._service.submit.prepare, flow, input, options, self._modules)
        return await asyncio.to_thread(self._service.submit.dry_run, new)

    async def compare(
        self, first: str, second: str, *, key: str | None = None, loop: str | None = None
    ) -> Comparison:
        """Compare the batches of two runs. Items are matched by their content, or by the field `key`."""
        return await asyncio.to_thread(self._service.queries.compare, first, second, key=key, loop=loop)

    async def get(self, id: str) -> AsyncRun:
        """Return a handle on an existing run. Raises `RunNotFoundError` if there is no such run."""
        await asyncio.to_thread(self._service.queries.has_ended, id)
        return AsyncRun(self._runner, id)

    async def resume(self, id: str) -> RunStatus:
        return await (await self.get(id)).resume()

    async def list(
        self, *, limit: int | None = None, before: str | None = None, **only: Unpack[RunFilter]
    ) -> builtins.list[RunSummary]:
        """List runs, newest first. For the next page, pass the last run's id as `before`."""
        return await asyncio.to_thread(self._service.queries.runs, limit=limit, before=before, **only)

    async def cost(self, *, by: str | None = None, **only: Unpack[RunFilter]) -> Cost:
        """Return the calls and total cost of the runs that fit the filters.

        `by` groups the costs by `model`, `flow`, `day`, `run` or `tag:KEY`.
        """
        return await asyncio.to_thread(self._service.queries.cost, by=by, **only)

    async def stats(self, **only: Unpack[RunFilter]) -> builtins.list[LoopStats]:
        """Return what each iteration gained and cost, for each loop of the runs that fit the filters."""
        return await asyncio.to_thread(self._service.queries.stats, **only)

    async def prune(self, older_than: str | float = "30d", *, dry_run: bool = False) -> builtins.list[str]:
        """Delete the text of the runs that ended more than `older_than` ago, and return their ids."""
        return await self._service.control.prune(older_than, dry_run=dry_run)

    async def validate(
        self, flow: FlowSource, *, variables: Mapping[str, Any] | None = None, dialect: str | None = None
    ) -> Validation:
        return await asyncio.to_thread(
            self._service.submit.validate, flow, variables, dialect, check_functions=bool(self._modules)
        )

    async def _serve_if_asked(self) -> None:
        if self._worker:
            await self._runner.serve(allow_shell=self._allow_shell)

    def _prepare(self, flow: Runnable, input: Any, options: RunOptions) -> NewRun:
        if is_compilable(flow):
            user_code.require_not_importing()
        warn_of(new := self._service.submit.prepare(flow, input, options, self._modules))
        return new


def warn_of(new: NewRun) -> None:
    for warning in new.warnings:
        warnings.warn(warning, stacklevel=3)
