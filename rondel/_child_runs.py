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

from rondel_client.submit import user_code
from rondel_client.submit.new_run import ChildRun
from rondel_core.errors import InputError, RondelError
from rondel_formats.settings_files import load_settings
from rondel_worker.runner import Runner

SUBMIT, OUTCOME = "rondel.submit", "rondel.outcome"
_LARGEST_OUTPUT_BYTES = 1_000_000  # Temporal refuses a payload of 2 MB.


@dataclass(frozen=True)
class FlowOutcome:
    id: str
    status: str
    stop_reason: str | None
    output: Any
    output_omitted: bool
    """True if the output is over 1 MB and was left out. Read it with `Client`, in an activity."""
    error_code: str | None
    usd: str | None
    """The run's cost in dollars, as an exact decimal. None if a call's price is unknown."""
    verdict: str | None = None
    """`passed`, `done`, `not_passed`, `failed` or `cancelled`."""


class Children:
    def __init__(
        self, modules: list[str], env: Mapping[str, str] | None, concurrency: int | None, allow_shell: bool
    ) -> None:
        self._modules, self._concurrency, self._allow_shell = modules, concurrency, allow_shell
        self._env = env
        self._runners: list[Runner] = []

    @asynccontextmanager
    async def serving(self, theirs: Client) -> AsyncIterator[None]:
        for module in self._modules:
            user_code.load_module(module, Path.cwd())
        # Rondel's client shares the application's connection and data converter, so the application's codec
        # applies. Its plugins and interceptors are left out, because they were written for its own workflows.
        client = Client(
            theirs.service_client, namespace=theirs.namespace, data_converter=theirs.data_converter
        )
        self._runners.append(runner := Runner(load_settings(self._env), client))
        try:
            await runner.retry_while_unavailable(
                lambda: runner.serve(self._concurrency, allow_shell=self._allow_shell)
            )
            yield
            await runner.drain()
        finally:
            self._runners.remove(runner)
            await runner.close()

    @activity.defn(name=SUBMIT)
    async def submit(self, asked: dict[str, Any]) -> ChildRun:
        submit = self._runners[0].service.submit
        with _as_temporal_errors():
            new = await asyncio.to_thread(
                submit.prepare, asked["flow"], asked["input"], asked["options"], self._modules
            )
            return await submit.as_child(replace(new, parent=activity.info().workflow_id))

    @activity.defn(name=OUTCOME)
    async def outcome(self, run_id: str) -> FlowOutcome:
        with _as_temporal_errors():
            run = await asyncio.to_thread(self._runners[0].service.queries.status, run_id)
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
            run.verdict,
        )


@contextmanager
def _as_temporal_errors() -> Iterator[None]:
    try:
        yield
    except RondelError as error:
        raise ApplicationError(
            error.message, type=error.code, non_retryable=isinstance(error, InputError)
        ) from None
