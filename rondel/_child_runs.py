"""The activities with which a user's workflow starts a run as its child, and reads how it ended."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from rondel._client import new_run
from rondel_client.control import operations
from rondel_client.submit import user_code
from rondel_core.errors import InputError, RondelError
from rondel_core.messages.codec import encode
from rondel_formats.settings_files import load_settings
from rondel_worker.runner import Session
from rondel_worker.startup import once_servers_answer

SUBMIT, OUTCOME = "rondel.submit", "rondel.outcome"
_LARGEST_OUTPUT_BYTES = 1_000_000  # Temporal refuses a payload of 2 MB.


@dataclass(frozen=True)
class Child:
    flow: str
    workflow_id: str
    queue: str
    start: str | None
    """None if the run was there already, and is not this workflow's to start."""


@dataclass(frozen=True)
class FlowOutcome:
    id: str
    status: str
    stop_reason: str | None
    output: Any
    output_omitted: bool
    """The output is over 1 MB. Read it with `Client`, in an activity."""
    error_code: str | None
    usd: str | None
    """An exact decimal; null if a price is unknown."""


class Children:
    def __init__(
        self, modules: list[str], env: Mapping[str, str] | None, concurrency: int | None, allow_shell: bool
    ) -> None:
        self._modules, self._concurrency, self._allow_shell = modules, concurrency, allow_shell
        self._env = env
        self._sessions: list[Session] = []

    @asynccontextmanager
    async def serving(self, theirs: Client) -> AsyncIterator[None]:
        for module in self._modules:
            user_code.load_module(module, Path.cwd())
        # Their codec applies. Their plugins and interceptors were written for their own workflows.
        client = Client(
            theirs.service_client, namespace=theirs.namespace, data_converter=theirs.data_converter
        )
        self._sessions.append(session := Session(load_settings(self._env), client))
        try:
            await once_servers_answer(
                session, lambda: session.serve(self._concurrency, allow_shell=self._allow_shell)
            )
            yield
            await session.drain()
        finally:
            self._sessions.remove(session)
            await session.close()

    @activity.defn(name=SUBMIT)
    async def submit(self, asked: dict[str, Any]) -> Child:
        session, parent = self._sessions[0], activity.info().workflow_id
        with _as_temporal_errors():
            new = await asyncio.to_thread(
                new_run, session.settings, self._modules, asked["flow"], asked["input"], asked["options"]
            )
            queue = session.settings.queue_for(new.submission.host)
            run = await asyncio.to_thread(
                operations.submit, session.store, replace(new, parent=parent), queue
            )
            start = await asyncio.to_thread((await session.executions()).start_of, run)
        ours = run.parent == parent and not run.ended
        return Child(run.flow, run.workflow_id, run.queue, encode(start).decode() if ours else None)

    @activity.defn(name=OUTCOME)
    async def outcome(self, run_id: str) -> FlowOutcome:
        with _as_temporal_errors():
            run = await asyncio.to_thread(self._sessions[0].reader.status, run_id)
        if run.ended_at is None:
            raise ApplicationError(
                "The run goes on.", type="RUN_NOT_ENDED", category=ApplicationErrorCategory.BENIGN
            )
        omitted = len(json.dumps(run.output)) > _LARGEST_OUTPUT_BYTES
        return FlowOutcome(
            run.id,
            run.status,
            run.stop_reason,
            None if omitted else run.output,
            omitted,
            run.error.code if run.error else None,
            None if run.cost.usd is None else f"{run.cost.usd:f}",
        )


@contextmanager
def _as_temporal_errors() -> Iterator[None]:
    try:
        yield
    except RondelError as error:
        raise ApplicationError(
            error.message, type=error.code, non_retryable=isinstance(error, InputError)
        ) from None
