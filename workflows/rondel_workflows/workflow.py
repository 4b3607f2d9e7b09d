"""The one Temporal workflow: it runs any flow, and records how the run ended."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from rondel_core.messages import refs
from rondel_core.messages.codec import from_data, to_data
from rondel_core.messages.endings import Failure
from rondel_core.messages.payloads import pack, unpack
from rondel_core.messages.workflow import PROGRESS_QUERY, WAKE_SIGNAL, WORKFLOW, WorkflowInput
from rondel_workflows.interpreter.effects import Effects
from rondel_workflows.interpreter.interruptions import Failed, Halted, Suspended
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import Frame, State, Variables
from rondel_workflows.interpreter.walker import Walker
from rondel_workflows.steps.fan_out import run_for_each, run_parallel
from rondel_workflows.steps.optimize import run_optimize
from rondel_workflows.steps.repeat import run_repeat
from rondel_workflows.steps.simple import run_call, run_flow, run_if, run_prompt, run_set, run_sub_flow
from rondel_workflows.steps.talk import run_talk

_KINDS = {
    "prompt": run_prompt,
    "repeat": run_repeat,
    "optimize": run_optimize,
    "talk": run_talk,
    "for_each": run_for_each,
    "parallel": run_parallel,
    "if": run_if,
    "set": run_set,
    "call": run_call,
    "shell": run_call,
    "approval": run_call,
    "flow": run_sub_flow,
}


# No sandbox: it would pass all of these modules through, and no user's code runs here.
# TypeError is what a start with the wrong number of arguments raises.
@workflow.defn(name=WORKFLOW, sandboxed=False, failure_exception_types=[TypeError])
class RunWorkflow:
    def __init__(self) -> None:
        self._effects: Effects | None = None

    @workflow.run
    async def run(self, raw: RawValue) -> dict[str, str]:
        self._start, self._state = _read_start(raw)
        self._effects = effects = Effects(self._start, self._state.version)
        try:
            return {"stop_reason": await self._interpret(effects)}
        except Halted as halted:
            if workflow.cancellation_reason() is not None:
                await effects.finish_early("cancelled")
                raise asyncio.CancelledError from None
            if halted.reason != "stale":
                effects.notes.output = halted.output or effects.notes.output
                await effects.finish_early(halted.reason)
            return {"stop_reason": halted.reason}
        except Failed as failed:
            failure = failed.failure
            if failed.stop_reason == "budget":
                await effects.finish_early("budget")
                return {"stop_reason": "budget"}
        except (Exception, asyncio.CancelledError) as error:
            if workflow.cancellation_reason() is not None:
                await effects.finish_early("cancelled")
                raise asyncio.CancelledError from None
            if isinstance(error, asyncio.CancelledError):
                raise
            # Left to Temporal, this task would be retried for ever and the run would look alive.
            failure = Failure(
                "INTERNAL_ERROR", refs.word(f"The interpreter raised {error!r}. Please report this.")
            )
        await effects.finish_early("failed", failure=failure)
        effects.log("run failed", failure.step, code=failure.code)
        raise ApplicationError(
            f"The run failed at {failure.path or 'its top level'}. `rondel status {self._start.run}` says why.",
            type=failure.code,
            non_retryable=True,
        )

    @workflow.signal(name=WAKE_SIGNAL)
    def wake(self) -> None:
        """Says only that the store has news."""
        if self._effects:
            self._effects.wakes += 1

    @workflow.query(name=PROGRESS_QUERY)
    def progress(self) -> dict[str, Any]:
        steps, root = self._start.plan.steps, self._state.root
        return {
            "run": self._start.run,
            "epoch": self._start.epoch,
            "step": steps[root.index].id if root.index < len(steps) else None,
            "steps_done": root.index,
            "steps": len(steps),
            "turns_in_flight": self._effects.running if self._effects else {},
        }

    async def _interpret(self, effects: Effects) -> str:
        start, root = self._start, self._state.root
        variables = root.variables = root.variables or Variables(dict(start.inputs))
        place = Place((variables,), {"input": start.input}, public=True, shown=True)
        place = place.until((start.deadline, "", True)) if start.deadline else place
        try:
            output = await run_flow(Walker(effects, _KINDS), start.plan, root, place)
        except Suspended:
            await effects.flush()
            if workflow.cancellation_reason() is not None:
                raise asyncio.CancelledError from None
            state = State(root, effects.version)
            workflow.continue_as_new(pack(replace(start, recorded=effects.recorded, state=to_data(state))))
        reason = variables.stop_reason or "finished"
        await effects.finish(reason, output)
        effects.log("run ended", stop_reason=reason)
        return reason


def _read_start(raw: RawValue) -> tuple[WorkflowInput, State]:
    try:
        start = unpack(WorkflowInput, raw)
        return start, State(Frame()) if start.state is None else from_data(State, start.state)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        raise ApplicationError(
            f"This is not a Rondel start ({'.'.join(map(str, fault['loc'])) or 'argument'}: {fault['msg']}). "
            "Start runs with `rondel start` or `rondel.Client`.",
            type="MALFORMED_START",
            non_retryable=True,
        ) from None
