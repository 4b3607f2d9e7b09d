"""What HTTP and MCP share: taking flows from someone who may not touch this machine's files or code."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rondel._client import AsyncRun, RunOptions, new_run
from rondel_client.control import operations
from rondel_client.control.operations import NewRun
from rondel_client.models import ForkPreview, RunStatus
from rondel_client.submit.fork_preview import preview_fork
from rondel_client.submit.forking import ForkOptions, prepare_fork
from rondel_client.submit.preparing import missing_functions, require_providers
from rondel_client.submit.validation import Validation, unknown_functions, validate
from rondel_core.errors import InputError, InvalidFlowError, Problem
from rondel_core.flow.queries import file_users
from rondel_core.messages.submission import Submission
from rondel_core.planning.plan import Finding
from rondel_formats.confinement import confined_templates
from rondel_formats.flows.loading import RemoteFlow, load_flow
from rondel_worker.runner import Session

FlowBody = str | dict[str, Any] | list[Any]
_NO_SHELL = "Shell steps and file tools need a server that was started with --allow-shell."
_NO_CODE = "This server loads no code for a caller. Start it with --app."


class Desk:
    def __init__(self, session: Session, *, allow_shell: bool) -> None:
        self.session = session
        self.closing = asyncio.Event()
        self._allow_shell = allow_shell

    def run(self, run_id: str) -> AsyncRun:
        return AsyncRun(self.session, run_id)

    async def validate(self, flow: FlowBody, dialect: str | None = None) -> Validation:
        """As `rondel validate`. What only this server would refuse is a warning: the flow itself is sound."""
        with confined_templates():
            report = await asyncio.to_thread(validate, RemoteFlow(flow), None, dialect, self.session.settings)
        if not report.valid:
            return report
        refusals = await asyncio.to_thread(self._refusals, flow, dialect)
        return report.model_copy(update={"warnings": [*refusals, *report.warnings]})

    async def start(self, flow: FlowBody, input: Any, options: RunOptions) -> tuple[RunStatus, bool]:
        """The run, and whether it is new."""
        await self._require_allowed(flow, options.get("dialect"))
        with confined_templates():
            new = await asyncio.to_thread(
                new_run, self.session.settings, (), RemoteFlow(flow), input, options
            )
        return await self._submit(new)

    async def fork(self, run_id: str, options: ForkOptions) -> tuple[RunStatus, bool]:
        return await self._submit(await self._prepare_fork(run_id, options))

    async def preview_fork(self, run_id: str, options: ForkOptions) -> ForkPreview:
        return await asyncio.to_thread(
            preview_fork, self.session.store, await self._prepare_fork(run_id, options)
        )

    async def _prepare_fork(self, run_id: str, options: ForkOptions) -> NewRun:
        session, sent = self.session, options.get("flow")
        if isinstance(sent, RemoteFlow):
            await self._require_allowed(sent.flow, None)
        with confined_templates():
            return await asyncio.to_thread(prepare_fork, session.store, session.settings, run_id, options)

    async def resume(self, run_id: str, max_wait: str | float | None) -> RunStatus:
        await asyncio.to_thread(operations.set_max_wait, self.session.store, run_id, max_wait)
        run = await asyncio.to_thread(self.session.reader.row, run_id)
        if run.status in ("running", "failed"):
            submission = await asyncio.to_thread(operations.submission_of, self.session.store, run)
            await asyncio.to_thread(self._require_workable, run_id, submission)
            await self.session.requeue(run_id)
        return await self.run(run_id).status()

    async def wait(self, run_id: str, seconds: float) -> RunStatus:
        """The run once it ends, or as it is when the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.session.wait(run_id)
        return await self.run(run_id).status()

    async def _submit(self, new: NewRun) -> tuple[RunStatus, bool]:
        is_new = await asyncio.to_thread(operations.existing, self.session.store, new) is None
        if is_new:
            await asyncio.to_thread(self._require_workable, new.id, new.submission)
            await self.session.submit(new)
        return await self.run(new.id).status(), is_new

    def _require_workable(self, run_id: str, submission: Submission) -> None:
        if submission.host and not self._allow_shell:
            raise InputError(_NO_SHELL, code="SHELL_NOT_ALLOWED")
        if missing := missing_functions(run_id, submission):
            raise InputError(f"There is no function `{missing[0]}`. {_NO_CODE}", code="FUNCTION_NOT_FOUND")
        require_providers(submission, self.session.settings)

    async def _require_allowed(self, flow: FlowBody | Mapping[str, Any], dialect: str | None) -> None:
        if refusals := await asyncio.to_thread(self._refusals, flow, dialect):
            raise InvalidFlowError(refusals)

    def _refusals(self, flow: FlowBody | Mapping[str, Any], dialect: str | None) -> list[Problem]:
        loaded = load_flow(RemoteFlow(flow), dialect)
        forbidden = [] if self._allow_shell else file_users(loaded.flow)
        shells = (
            Finding("SHELL_NOT_ALLOWED", _NO_SHELL, loaded.plan.locations[index]) for index in forbidden
        )
        return [*map(loaded.problem, shells), *unknown_functions(loaded, _NO_CODE)]
