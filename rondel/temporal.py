"""Rondel inside a Temporal application of your own.

Give `RondelPlugin()` to a `Worker`, and that worker's workflows can `await run_flow(...)`.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar, Unpack

from temporalio import workflow
from temporalio.common import RetryPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import ChildWorkflowError, WorkflowAlreadyStartedError
from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from rondel._child_runs import OUTCOME, SUBMIT, Children, FlowOutcome
from rondel_client.submit.new_run import ChildRun
from rondel_client.submit.preparing import RunOptions
from rondel_core.messages.payloads import as_payload, as_summary
from rondel_core.messages.workflow import WORKFLOW

__all__ = ["FlowOutcome", "RondelPlugin", "run_flow"]

Answer = TypeVar("Answer")
_ACTIVITY_TIMEOUT = timedelta(minutes=2)
_PATIENTLY = RetryPolicy(maximum_interval=timedelta(seconds=10))


class RondelPlugin(SimplePlugin):
    """Makes a worker's process serve Rondel's queue too, over the same connection.

    Rondel's turns have a queue and slots of their own, so they cannot starve the worker's activities.
    The arguments are those of `rondel worker` and of `Client`.
    """

    def __init__(
        self,
        *,
        app: str | Sequence[str] = (),
        allow_shell: bool = False,
        concurrency: int | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._children = Children([app] if isinstance(app, str) else list(app), env, concurrency, allow_shell)
        super().__init__("rondel", workflow_runner=_with_rondel_passed_through)

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        config["activities"] = [*config.get("activities", ()), self._children.submit, self._children.outcome]
        return super().configure_worker(config)

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        async with self._children.serving(worker.client):
            await next(worker)


async def run_flow(
    flow: str | Mapping[str, Any] | list[Any], input: Any = None, **options: Unpack[RunOptions]
) -> FlowOutcome:
    """Run a flow as a child of the calling workflow, and wait for its end. Cancelling the caller cancels the run.

    `flow` is a path on the worker, a flow's text, or its data. A failed run is returned; a bad flow or bad
    variables raise `ActivityError`. The arguments and the outcome are in the caller's history.
    """
    options["id"] = options.get("id") or workflow.uuid4().hex[-12:]
    child = await _ask(SUBMIT, {"flow": flow, "input": input, "options": options}, ChildRun)
    if child.start is not None:
        try:
            await workflow.execute_child_workflow(
                WORKFLOW,
                as_payload(child.start.encode()),
                id=child.workflow_id,
                task_queue=child.queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
                static_summary=as_summary(child.flow),
            )
        except (ChildWorkflowError, WorkflowAlreadyStartedError):
            # Unless the caller itself was cancelled, ignore the error and read the outcome from the store.
            # `resume` may have continued the run in another workflow.
            if workflow.cancellation_reason() is not None:
                raise asyncio.CancelledError from None
    return await _ask(OUTCOME, options["id"], FlowOutcome)


async def _ask(activity: str, argument: Any, kind: type[Answer]) -> Answer:
    answer: Answer = await workflow.execute_activity(
        activity,
        argument,
        result_type=kind,
        start_to_close_timeout=_ACTIVITY_TIMEOUT,
        retry_policy=_PATIENTLY,
    )
    return answer


def _with_rondel_passed_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules("rondel"))
