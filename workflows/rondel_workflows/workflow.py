"""The one Temporal workflow: it runs any flow, and records how the run ended."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ActivityError, ApplicationError
from temporalio.worker import Interceptor, WorkflowInterceptorClassInput

from rondel_core.messages.codec import decode, encode
from rondel_core.messages.endings import Failure
from rondel_core.messages.refs import Ref, word
from rondel_core.messages.sealing import BrokenSealError, Seal, for_start
from rondel_core.messages.submission import FORMAT
from rondel_core.messages.tasks import Deadline
from rondel_core.messages.verdict import Verdict
from rondel_core.messages.workflow import PROGRESS_QUERY, SEAL_FUNCTION, WAKE_SIGNAL, WORKFLOW, WorkflowInput
from rondel_workflows.interpreter.effects import Effects
from rondel_workflows.interpreter.files import leave_unfinished_work
from rondel_workflows.interpreter.handover import next_start, position_of
from rondel_workflows.interpreter.interruptions import Failed, Halted, Parked, Suspended
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import Frame, Variables
from rondel_workflows.interpreter.walker import Walker
from rondel_workflows.steps.branch import commit_the_rest, open_branch
from rondel_workflows.steps.fan_out import run_for_each, run_parallel
from rondel_workflows.steps.judging import run_judge
from rondel_workflows.steps.optimizing.loop import run_optimize
from rondel_workflows.steps.repeat import run_repeat
from rondel_workflows.steps.simple import run_call, run_flow, run_if, run_prompt, run_set, run_sub_flow
from rondel_workflows.steps.talk import run_talk

_KINDS = {
    "prompt": run_prompt,
    "judge": run_judge,
    "repeat": run_repeat,
    "optimize": run_optimize,
    "talk": run_talk,
    "for_each": run_for_each,
    "parallel": run_parallel,
    "if": run_if,
    "set": run_set,
    "call": run_call,
    "shell": run_call,
    "coding_agent": run_call,
    "approval": run_call,
    "sleep": run_call,
    "flow": run_sub_flow,
}


# No sandbox: it would pass all of these modules through, and no user's code runs here.
# TypeError is what a start with the wrong number of arguments raises.
@workflow.defn(name=WORKFLOW, sandboxed=False, failure_exception_types=[TypeError])
class RunWorkflow:
    def __init__(self) -> None:
        self._effects: Effects | None = None
        self._root = Frame()

    @workflow.run
    async def run(self, raw: RawValue) -> dict[str, str]:
        self._seal: Seal = workflow.extern_functions().get(SEAL_FUNCTION, Seal)()
        self._start = _read_start(raw, self._seal)
        self._effects = effects = Effects(self._start, self._seal)
        try:
            return {"stop_reason": await self._interpret(effects)}
        except (Exception, asyncio.CancelledError) as error:
            verdict = self._root.verdict_so_far()
            if workflow.cancellation_reason() is not None:
                await effects.finish_early("cancelled", verdict)
                raise asyncio.CancelledError from None
            if isinstance(error, asyncio.CancelledError):
                raise
            if isinstance(error, BrokenSealError | ActivityError):
                # Our activities never fail, so someone else answered one. The store is told nothing of it.
                raise ApplicationError("A task was answered from outside.", type="DISTURBED") from None
            return {"stop_reason": await self._end_early(effects, error, verdict)}

    async def _end_early(self, effects: Effects, error: Exception, verdict: Verdict) -> str:
        """Record the end of a run that an exception stopped. Gives the stop reason, or raises if the run has
        failed.
        """
        if isinstance(error, Halted):
            if (reason := error.reason) != "stale":
                effects.notes.output = error.output or effects.notes.output
                await effects.finish_early(reason, verdict)
            return reason
        if isinstance(error, Failed) and error.stop_reason == "budget":
            await effects.finish_early("budget", verdict)
            return "budget"
        # Left to Temporal, an unforeseen error would be retried for ever, and the run would look alive.
        unforeseen = Failure("INTERNAL_ERROR", word(f"The interpreter raised {error!r}. Please report this."))
        failure = error.failure if isinstance(error, Failed) else unforeseen
        await effects.finish_early("failed", verdict, failure)
        effects.log("run failed", failure.step, code=failure.code)
        raise ApplicationError(
            f"The run failed at {failure.path or 'its top level'}. `rondel status {self._start.run}` says why.",
            type=failure.code,
            non_retryable=True,
        )

    @workflow.signal(name=WAKE_SIGNAL)
    def wake(self) -> None:
        """Wake the branches that wait for an approval, a batch or the end of a pause. They read what happened from
        the store.
        """
        if self._effects:
            self._effects.wakes += 1

    @workflow.query(name=PROGRESS_QUERY)
    def progress(self) -> dict[str, Any]:
        steps, root = self._start.plan.steps, self._root
        return {
            "run": self._start.run,
            "epoch": self._start.epoch,
            "step": steps[root.index].id if root.index < len(steps) else None,
            "steps_done": root.index,
            "steps": len(steps),
            "turns_in_flight": self._effects.running if self._effects else {},
        }

    async def _interpret(self, effects: Effects) -> str:
        start = self._start
        root = self._root = await position_of(start, effects)
        root.variables = root.variables or Variables(dict(start.inputs))
        place = Place((root.variables,), root, {"input": start.input}, public=True, shown=True)
        place = place.until(Deadline(start.deadline, "", is_budget=True)) if start.deadline else place
        try:
            output = await self._run_steps(effects, place)
        except Suspended:
            await effects.flush()
            following = await next_start(start, root, effects)
            if workflow.cancellation_reason() is not None:
                raise asyncio.CancelledError from None
            workflow.continue_as_new(
                self._seal.close(encode(following), for_start(workflow.info().workflow_id))
            )
        reason = root.verdict.stop_reason_of_run()
        await effects.finish(reason, output, root.verdict)
        effects.log("run ended", stop_reason=reason)
        return reason

    async def _run_steps(self, effects: Effects, place: Place) -> Ref:
        plan, root, walker = self._start.plan, self._root, Walker(effects, _KINDS)
        if not plan.has_repo:
            return await self._walk(walker, place)
        root.workbench = root.workbench or await open_branch(effects, plan, place)
        place = replace(place, workbench=root.workbench)
        try:
            output = await self._walk(walker, place)
        except (Failed, Halted) as end:
            if (end.stop_reason if isinstance(end, Failed) else end.reason) in ("budget", "stopped"):
                leave_unfinished_work(root, place)
                await commit_the_rest(effects, plan, place)
            raise
        await commit_the_rest(effects, plan, place)
        return output

    async def _walk(self, walker: Walker, place: Place) -> Ref:
        while True:
            try:
                return await run_flow(walker, self._start.plan, self._root, place)
            except Parked:
                await walker.effects.wait_for_batches()


def _read_start(raw: RawValue, seal: Seal) -> WorkflowInput:
    try:
        start = decode(WorkflowInput, seal.open(raw, for_start(workflow.info().workflow_id)))
        if start.format == FORMAT:
            return start
        fault = "another release of Rondel made it"
    except BrokenSealError:
        fault = "it lacks the seal of this engine's owner"
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        fault = f"{'.'.join(map(str, first['loc'])) or 'argument'}: {first['msg']}"
    raise ApplicationError(
        f"This is not a Rondel start ({fault}). Start runs with `rondel start` or `rondel.Client`.",
        type="MALFORMED_START",
        non_retryable=True,
    )


class GivingSeal(Interceptor):
    """A worker's interceptor that hands the seal to the workflow. The seal must not be an argument, since
    arguments are stored in the history.
    """

    def __init__(self, seal: Seal) -> None:
        self._seal = seal

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> None:
        input.unsafe_extern_functions[SEAL_FUNCTION] = lambda: self._seal
