"""The operations that make a run. Every flow is opened and checked, then prepared as a run, then stored."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from rondel_client.models import DryRun, ForkPreview
from rondel_client.submit.coding_agents import require_coding_agents
from rondel_client.submit.dry_run import dry_run
from rondel_client.submit.fork_preview import preview_fork
from rondel_client.submit.forking import ForkOptions, prepare_fork
from rondel_client.submit.new_run import ChildRun, NewRun, create, existing
from rondel_client.submit.parentage import with_parent
from rondel_client.submit.preparing import (
    OpenedFlow,
    Runnable,
    RunOptions,
    open_flow,
    prepare_run,
    repo_option,
    require_known_options,
)
from rondel_client.submit.readiness import RemoteCallers, require_prices
from rondel_client.submit.reusing import reusing
from rondel_client.submit.validation import Validation, validate
from rondel_client.temporal.link import TemporalLink
from rondel_core.config.settings import Settings
from rondel_core.errors import InvalidFlowError, UnavailableError
from rondel_core.flow.model import Flow
from rondel_core.messages.codec import encode
from rondel_core.registry import REGISTRY
from rondel_formats.confinement import confined_templates
from rondel_formats.flows.loading import FlowSource, RemoteFlow, RepoEdit, load_flow
from rondel_store import Store
from rondel_store.runs.runs import RunRow


class Submit:
    def __init__(
        self, settings: Settings, store: Store, temporal: TemporalLink, remote: RemoteCallers | None
    ) -> None:
        self._settings, self._store, self._temporal, self._remote = settings, store, temporal, remote

    def validate(
        self,
        source: FlowSource,
        variables: Mapping[str, Any] | None = None,
        dialect: str | None = None,
        *,
        check_functions: bool = False,
    ) -> Validation:
        with confined_templates(self._remote is not None):
            return validate(
                self._marked(source),
                variables,
                dialect,
                self._settings,
                check_functions=check_functions,
                remote=self._remote,
            )

    def convert(self, source: FlowSource, dialect: str | None = None) -> Flow:
        return load_flow(self._marked(source), dialect).flow

    def open(
        self,
        source: Runnable,
        modules: Sequence[str] = (),
        dialect: str | None = None,
        repo: RepoEdit | None = None,
    ) -> OpenedFlow:
        opened = open_flow(
            self._marked(cast(FlowSource, source)), () if self._remote else modules, dialect, repo
        )
        if self._remote and (refusals := self._remote.refusals(opened.checked)):
            raise InvalidFlowError(refusals)
        return opened

    def prepare(
        self, flow: Runnable | OpenedFlow, input: Any, options: RunOptions, modules: Sequence[str] = ()
    ) -> NewRun:
        require_known_options(options, RunOptions, "a run")
        opened = (
            flow
            if isinstance(flow, OpenedFlow)
            else self.open(flow, modules, options.get("dialect"), repo_option(options.get("repo")))
        )
        if opened.program and opened is not flow:
            opened.program.require_input_fits(input)
        with confined_templates(self._remote is not None):
            new = prepare_run(opened, self._settings, input, options)
        if (source := options.get("reuse")) is not None:
            new = reusing(new, self._store, self._settings, source)
        return self._completed(new, is_named=options.get("id") is not None)

    def _completed(self, new: NewRun, *, is_named: bool) -> NewRun:
        new = with_parent(new, self._store, self._settings, is_named=is_named)
        require_coding_agents(new.flow, new.submission, self._settings)
        return new

    def dry_run(self, new: NewRun) -> DryRun:
        with confined_templates(self._remote is not None):
            return dry_run(self._store, self._settings, new)

    def prepare_fork(self, run_id: str, options: ForkOptions) -> NewRun:
        with confined_templates(self._remote is not None):
            new = prepare_fork(self._store, self._settings, run_id, options, self.open)
        return self._completed(new, is_named=options.get("id") is not None)

    def preview_fork(self, run_id: str, options: ForkOptions) -> ForkPreview:
        with confined_templates(self._remote is not None):
            new = prepare_fork(self._store, self._settings, run_id, options, self.open)
        if self._remote:
            self._remote.require_allowed(new.id, new.flow, new.submission)
        require_prices(new.flow, new.submission, self._settings)
        return preview_fork(self._store, new)

    async def hand_over(self, new: NewRun) -> bool:
        """Give a run to the workers of the shared queue. Returns False if the run existed already."""
        if (found := await asyncio.to_thread(existing, self._store, new)) and found.ended:
            return False
        if self._remote and not found:
            await asyncio.to_thread(
                self._remote.require_ready, new.id, new.flow, new.submission, self._settings
            )
        if new.program:
            REGISTRY.remember(new.id, new.flow, new.program)
        executions = await self._temporal.executions()
        run = await self._create_on_shared_queue(new)
        # The run is stored. If Temporal is down, a worker or a `wait` launches it later.
        with suppress(UnavailableError):
            await executions.launch(run)
        return found is None

    async def as_child(self, new: NewRun) -> ChildRun:
        """Store a run that the user's workflow, its `parent`, will start."""
        run = await self._create_on_shared_queue(new)
        start = await asyncio.to_thread((await self._temporal.executions()).start_of, run)
        is_theirs = run.parent == new.parent and not run.ended
        return ChildRun(run.flow, run.workflow_id, run.queue, encode(start).decode() if is_theirs else None)

    async def _create_on_shared_queue(self, new: NewRun) -> RunRow:
        return await asyncio.to_thread(
            create, self._store, new, self._settings.queue_for(new.submission.host)
        )

    def _marked(self, source: FlowSource) -> FlowSource:
        return RemoteFlow(cast(Any, source)) if self._remote else source
