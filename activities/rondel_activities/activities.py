"""The activities that the workflow calls.

A step's failure is a result like any other. An activity raises only to be started again.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from temporalio import activity

from rondel_activities.evaluation import evaluate_step, with_verdict
from rondel_activities.execution import claiming
from rondel_activities.execution.boundary import define_activity
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.in_flight import RetryAfter, WorkInFlight
from rondel_activities.failures import Fault, out_of_time
from rondel_activities.functions.calls import run_call
from rondel_activities.gateway.meter import StepMeter
from rondel_activities.gateway.server import Gateway
from rondel_activities.optimizing.stages import OptimizeStages
from rondel_activities.protocols.transport import Endpoints
from rondel_activities.recording import finish, record
from rondel_activities.repository.flow_stages import FlowStages
from rondel_activities.repository.stages import run_stage
from rondel_activities.tools.mcp_servers import McpServers
from rondel_activities.turns.turn import take_turn
from rondel_core.errors import StepError
from rondel_core.flow.queries import functions_of
from rondel_core.messages.results import FunctionResult, NoResult, TurnResult
from rondel_core.messages.skeleton import ROOT
from rondel_core.messages.tasks import (
    EvaluateTask,
    FinishTask,
    FunctionTask,
    RecallTask,
    RecordedTask,
    RecordTask,
    Result,
    StageTask,
    TurnTask,
)
from rondel_store import Transaction
from rondel_store.coordination import claims, leases
from rondel_store.runs import results, runs

_LONGEST_WAIT_FOR_A_FUNCTION = 5


class Activities:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self.endpoints, self._gateway = Endpoints(context.worker_id.rpartition("/")[2]), Gateway()
        self.in_flight = WorkInFlight()

        self._mcp_servers = McpServers(context.settings)

    def definitions(self) -> list[Callable[..., Any]]:
        context = self._context
        return [
            define_activity(context, TurnTask, self.turn),
            define_activity(context, FunctionTask, self.call),
            define_activity(context, StageTask, self.stage),
            define_activity(context, RecallTask, self.recall),
            define_activity(context, EvaluateTask, partial(evaluate_step, context)),
            define_activity(context, RecordTask, partial(record, context)),
            define_activity(context, FinishTask, partial(finish, context)),
        ]

    async def close(self) -> None:
        await self.in_flight.close()
        await self._gateway.close()
        await self._mcp_servers.close()
        await self.endpoints.close()

    async def turn(self, task: TurnTask) -> TurnResult | NoResult | RetryAfter:
        do = partial(take_turn, self._context, self.endpoints, task)
        ended = await self._refusal(task) or await self.in_flight.join(task, do)
        return await with_verdict(self._context, task, ended) if isinstance(ended, TurnResult) else ended

    async def call(self, task: FunctionTask) -> FunctionResult | NoResult | RetryAfter:
        meter_for = partial(StepMeter, self._context, self._gateway, self.endpoints)
        do = partial(run_call, self._context, meter_for, self._mcp_servers, task)
        return await self._refusal(task) or await self.in_flight.join(task, do)

    async def stage(self, task: StageTask) -> FunctionResult | NoResult | RetryAfter:
        is_optimizes = (
            task.node != ROOT and (await self._context.run_of(task)).step(task.node).kind == "optimize"
        )
        do = partial(run_stage, self._context, OptimizeStages if is_optimizes else FlowStages, task)
        return await self._refusal(task) or await self.in_flight.join(task, do)

    async def recall(self, task: RecallTask) -> TurnResult | dict[str, Any] | NoResult:
        def look_up(tx: Transaction) -> TurnResult | dict[str, Any] | NoResult:
            if halt := self._context.admit(tx, task):
                return halt
            found: Any = results.get(tx, task.run, task.address, TurnResult if task.check else dict)
            return NoResult(missing=True) if found is None else found

        found = await self._context.writer.write(task.run, look_up)
        return await with_verdict(self._context, task, found) if isinstance(found, TurnResult) else found

    async def _refusal(self, task: RecordedTask[Result]) -> Result | NoResult | RetryAfter | None:
        """Say why this worker will not run the task here, or give None if it will.

        A worker without --allow-shell refuses every task of a flow that touches files, model turns included,
        so that no money is spent on a run that it cannot finish.
        """
        context, info, step = self._context, activity.info(), await self._context.name_step(task)
        waited = max(0, (info.started_time - info.current_attempt_scheduled_time).total_seconds())
        context.tell_observers(lambda observer: observer.work_arrived(waited))
        if info.is_local and info.task_queue in context.limited_queues:
            return RetryAfter("LIMITED", 0)
        if not runs.is_own_queue(info.task_queue) and (
            left := await self._leave_if_lacking(task, info.attempt)
        ):
            return left
        if info.task_queue in context.shell_queues or not (await context.run_of(task)).submission.host:
            return None
        allowed_elsewhere = leases.shell_mark(info.task_queue)
        if await context.read(task, lambda _, stored: leases.is_served(stored.tx, allowed_elsewhere)):
            return RetryAfter("SHELL_NOT_ALLOWED", 0.2)
        message = "The flow has shell steps, file tools or files to attach, and no worker here was started with --allow-shell."
        return await claiming.fail_unclaimed(context, task, step, Fault(message, "SHELL_NOT_ALLOWED"))

    async def _leave_if_lacking(
        self, task: RecordedTask[Result], attempt: int
    ) -> Result | NoResult | RetryAfter | None:
        """Leave the task to another worker if this one lacks a function that the step needs, and say so in the store."""
        context, run = self._context, await self._context.run_of(task)
        if task.node == ROOT or not (names := functions_of(run.step(task.node))):
            return None
        try:
            await context.off_the_loop(lambda: [run.function(name) for name in names])
        except StepError as error:
            reason = error.message
        else:
            return None

        def leave(tx: Transaction) -> Result | NoResult | RetryAfter:
            if halt := context.admit(tx, task):
                return halt
            if known := results.get(tx, task.run, task.address, task.result_type):
                return known
            label = run.step(task.node).label
            if context.seconds_left(task, tx) <= 0:
                return claiming.record_failure(tx, task, label, out_of_time(task))
            if claiming.current_claim(tx, context, task, label).worker_id is None:
                claims.note_lacking(tx, task.run, task.address, reason)
            return RetryAfter("FUNCTION_NOT_FOUND", min(_LONGEST_WAIT_FOR_A_FUNCTION, attempt / 20))

        return await context.writer.write(task.run, leave)
