"""Running a user's function: as a step, a condition, a guard, a choice of speaker, or a model's tool."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from dataclasses import replace
from functools import partial

from structlog.contextvars import bind_contextvars

from rondel_activities.agents.running import AgentCommand
from rondel_activities.agents.usage_limits import UsageLimitError, wait_out
from rondel_activities.builtin.command_value import last_words
from rondel_activities.builtin.file_tools import FILE_FUNCTIONS, READING_FUNCTIONS
from rondel_activities.builtin.timing_turns import INSIDE_A_TIMING, turn_to_time
from rondel_activities.execution import claiming
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.in_flight import RetryAfter, Work
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault, failed, out_of_time
from rondel_activities.functions.arguments import prepare
from rondel_activities.functions.invoking import in_thread, invoke, summary_of
from rondel_activities.functions.live_output import showing_output
from rondel_activities.functions.metered_commands import MeteredCommand
from rondel_activities.functions.prepared import PreparedCall, refusing
from rondel_activities.functions.redacting import RedactedValues, warning_of_redactions
from rondel_activities.functions.tools import ToolAccess
from rondel_activities.functions.waiting import answer_to, sleep_out
from rondel_activities.gateway.meter import StepMeter
from rondel_activities.gateway.recorder import InterruptedPassError, ParkedError
from rondel_activities.repository.workbench import SetupError, Use, on_workbench, rules_of
from rondel_activities.tools.mcp_servers import McpServers
from rondel_core.errors import StepError
from rondel_core.flow.model import ApprovalStep, CallStep, CodingAgentStep, ShellStep, SleepStep, Step
from rondel_core.flow.parts import Part
from rondel_core.functions import NESTED_RUNS, Function, Returned
from rondel_core.messages.refs import NewValues
from rondel_core.messages.results import FunctionResult, NoResult
from rondel_core.messages.skeleton import ROOT
from rondel_core.messages.tasks import FunctionTask
from rondel_core.optimizing.paths import is_in
from rondel_core.text import as_text
from rondel_store import Transaction
from rondel_store.coordination import claims
from rondel_store.coordination.claims import Claim
from rondel_store.runs import approvals, events, results
from rondel_store.runs.values import Values

_NO_CALLS = (
    "The program made no call through Rondel. If it called a model, it did not use OPENAI_BASE_URL or "
    "ANTHROPIC_BASE_URL, and that call is not on the bill."
)
_DECIDE_A_CALL = {"only", "protect", "setup", "writable", "pass_env", "sandbox"}
_METERED_TRY_SECONDS = 3600
"""The least timeout of a metered command inside an `optimize`, unless the step sets its own.

The usual timeout there is a multiple of the time that the best try took, which does not allow for a
provider's outages and rate limits.
"""


async def run_call(
    context: WorkerContext,
    meter_for: Callable[[FunctionTask, StoredRun], StepMeter],
    servers: McpServers,
    task: FunctionTask,
    work: Work,
) -> FunctionResult | NoResult | RetryAfter:
    run = await context.run_of(task)
    step, meter = run.step(task.node), meter_for(task, run)
    request_key = _request_key(task, run)

    def look(tx: Transaction) -> FunctionResult | NoResult | Claim:
        is_new = task.may_reuse and results.get(tx, task.run, task.address, FunctionResult) is None
        known = claiming.known_result(tx, context, task, request_key)
        if is_new and isinstance(known, FunctionResult):
            _tell_of_end(tx, task, step, None, summary_of(Values(tx, task.run).resolve(known.value)))
        return known or claiming.current_claim(tx, context, task, step.label)

    if isinstance(seen := await context.writer.write(task.run, look), FunctionResult | NoResult):
        return seen
    access = ToolAccess(servers, asyncio.get_running_loop(), context.settings, was_begun=seen.attempts > 0)
    try:
        call = await context.read(
            task, lambda run, stored: prepare(task, run, stored, context, meter, access)
        )
        if isinstance(ready := await _once_approved(context, task, call), FunctionResult | NoResult):
            return ready
    except Exception as error:
        return await claiming.fail_unclaimed(context, task, step.label, error)
    # `runs_code` marks a call that could crash this worker, and so is subject to the quarantine. A call in a
    # run that a function started is exempt: that function is in flight and waits for the run, so making the
    # call wait for the function could deadlock.
    only_waits = isinstance(step, ApprovalStep | SleepStep) and task.role == "step"
    is_elsewhere = ready.is_remote or run.submission.own_code == "program"
    runs_code = not (task.run in NESTED_RUNS or only_waits or is_elsewhere)
    quarantine = context.quarantine.for_function(seen.deaths) if runs_code else nullcontext()
    async with AsyncExitStack() as held:
        if not await held.enter_async_context(work.holding(_turn_for(context, task, ready), quarantine)):
            return RetryAfter("CALL_CLOSED", claiming.SOON)
        # A function may run for days. Once it gets further than before, it holds nothing else back.
        meter.on_progress = held.aclose
        taken = await claiming.take_for_function(
            context, task, work, step.label, request_key, seen.deaths, runs_code=runs_code
        )
        if not isinstance(taken, Claim):
            return taken
        bind_contextvars(attempt=taken.attempts)
        return await _run_and_record(context, task, run, work, ready, meter, request_key, taken)


async def _run_and_record(
    context: WorkerContext,
    task: FunctionTask,
    run: StoredRun,
    work: Work,
    call: PreparedCall,
    meter: StepMeter,
    request_key: str,
    claim: Claim,
) -> FunctionResult | NoResult | RetryAfter:
    label = call.step.label
    new: NewValues = RedactedValues()
    result: FunctionResult | NoResult
    own_timeout = _timeout_of(task, call.step)
    do = partial(invoke, task, call, new)
    if task.workbench:
        do = partial(
            on_workbench,
            do,
            call.files,
            _use_of_copy(task, run, call),
            new,
            call.invocation,
            partial(_after_failed_setup, call, new),
        )
    do = partial(warning_of_redactions, do, label, call.invocation.warnings)
    summary, began = "", time.monotonic()
    metered = None
    if call.command and call.command.step.metered:
        metered = MeteredCommand(context, task, run, call.command, call.invocation)

    agent = call.command if isinstance(call.command, AgentCommand) else None

    def note_end(tx: Transaction) -> None:
        if agent:
            agent.note_end(tx, task, label, was_cut_before=claim.attempts > 1 + claim.failures)
        if metered:
            metered.note_end(tx)
        meter.note_end(tx, **(metered.report if metered else {}))

    def let_go(tx: Transaction) -> None:
        claims.release(tx, task.run, task.address, context.worker_id)
        if metered or agent:
            note_end(tx)

    try:
        try:
            if metered:
                await metered.before()
            seconds = min(own_timeout or float("inf"), context.seconds_left(task))
            async with work.within(seconds), showing_output(context, task, label, call.command):
                result, summary = await meter.result_after_calls_end(in_thread(call.invocation, do))
        finally:
            await meter.close(work.cut_by or "the step's end")
            if metered:
                await metered.after()
        if run.submission.own_code == "program" and not meter.made_calls:
            await asyncio.to_thread(meter.flag_bill, _NO_CALLS)
    except InterruptedPassError as interruption:
        await claiming.write_until_stored(context, work, let_go)
        if isinstance(interruption, ParkedError):
            return FunctionResult(pending=True, seconds_left=interruption.seconds_left)
        return RetryAfter("CALL_CLOSED", claiming.SOON)
    except TimeoutError:
        if work.cut_by:
            await claiming.write_until_stored(context, work, let_go)
            return RetryAfter("CALL_CLOSED", claiming.SOON)
        meter.ran_out_of_time = True
        is_default = own_timeout and own_timeout != call.step.timeout
        limit = (
            f"the {own_timeout:.0f} s that a try is given. Set `timeout`"
            if is_default
            else "its `timeout`. Raise it"
        )
        late = Fault(f"`{label}` ran past {limit} to allow more time.{await _printed_by(call)}", "TIMEOUT")
        # Use fresh values, because the abandoned thread may still be writing to the old ones.
        new = NewValues()
        result = failed(task, label, out_of_time(task) if context.seconds_left(task) <= 0.01 else late, new)
    except UsageLimitError as limit:
        waiting = partial(
            wait_out, context=context, task=task, run=run, claim=claim, limit=limit, before=note_end
        )
        return await claiming.write_until_stored(context, work, waiting)
    except StepError as error:
        if metered and metered.should_start_again(claim.attempts):
            await claiming.write_until_stored(context, work, let_go)
            return RetryAfter("CALL_CLOSED", 1)
        new = NewValues()
        result = failed(task, label, error, new)
    tool = call.name if task.role == "tool" else None
    if tool:
        context.tell_observers(
            lambda observer: observer.tool_ended(task, call.name, time.monotonic() - began)
        )

    def conclude(tx: Transaction) -> FunctionResult | NoResult | RetryAfter:
        ended = claiming.conclude(tx, context, task, result, new, request_key)
        if ended is result:
            note_end(tx)
            for warning in () if is_in("probe", task.path) else call.invocation.warnings:
                events.warn(tx, task.run, label, task.path, warning)
        if ended is result and isinstance(result, FunctionResult):
            _tell_of_end(tx, task, call.step, tool, summary)
        return ended

    return await claiming.write_until_stored(context, work, conclude)


def _tell_of_end(tx: Transaction, task: FunctionTask, step: Step, tool: str | None, summary: str) -> None:
    if tool or (task.role == "step" and step.listed):
        events.add(
            tx, task.run, "call_ended", step.label, task.path, tool=tool, summary=summary, node=task.node
        )


async def _printed_by(call: PreparedCall) -> str:
    """For the error of a command that was cut short. An agent prints events, and `exec` keeps its output itself."""
    if call.command is None or call.command.is_users_own or isinstance(call.command, AgentCommand):
        return ""
    said = last_words(*await asyncio.to_thread(call.command.printed))
    return said and f" It had printed:\n{said}"


def _turn_for(
    context: WorkerContext, task: FunctionTask, call: PreparedCall
) -> AbstractAsyncContextManager[None]:
    """If the call may be timed, by Rondel or by itself: its turn on this host. The wait is no part of its time."""
    bench, command = task.workbench, call.command
    is_timed = bool(command and command.step.timed)
    is_in_a_timing = bench and bench.is_timing and not isinstance(call.step, ApprovalStep | SleepStep)
    if task.run in NESTED_RUNS or not (is_timed or is_in_a_timing):
        return nullcontext()
    if command:
        command.env = {**command.env, INSIDE_A_TIMING: "1"}
    owner = bench.owner if bench and bench.candidate is None else task.address
    return turn_to_time(context.settings.home, f"{task.run} {owner}")


def _use_of_copy(task: FunctionTask, run: StoredRun, call: PreparedCall) -> Use:
    only_reads = task.role in ("attach", "list_tools") or call.function in READING_FUNCTIONS
    is_an_agent = bool(call.command and (call.command.step.metered or isinstance(call.command, AgentCommand)))
    return Use(
        may_write=not only_reads,
        needs_setup=not (only_reads or call.function in FILE_FUNCTIONS.values()),
        is_a_models=is_an_agent or task.role == "tool",
        is_the_whole_run=run.submission.own_code is not None,
    )


def _after_failed_setup(call: PreparedCall, new: NewValues, error: SetupError) -> FunctionResult:
    """A check whose `setup` fails has not passed, and the model gets to see why. Any other step fails."""
    if not (call.command and call.command.use.reads_status):
        raise error
    value = {"ok": False, "exit_code": error.ended.code, "stdout": "", "stderr": error.message}
    return FunctionResult(value=new.add(value))


def _timeout_of(task: FunctionTask, step: Step) -> float | None:
    own = (
        step.timeout
        if isinstance(step, CallStep | ShellStep | CodingAgentStep) and task.role == "step"
        else None
    )
    if own or not (task.workbench and task.workbench.timeout):
        return own
    is_metered = isinstance(step, CodingAgentStep) or (isinstance(step, ShellStep) and step.metered)
    return max(task.workbench.timeout, _METERED_TRY_SECONDS if is_metered else 0)


def _request_key(task: FunctionTask, run: StoredRun) -> str:
    """A hash of what the call is asked to do. A fork reuses its original's result if the hashes are equal.

    The settings of a step that holds other steps are left out, so changing a loop's cap does not prevent
    reuse.
    """
    step, bench = run.step(task.node), task.workbench
    what = step.conditions()[task.position] if task.role == "condition" else None if step.children() else step
    asked = [
        what.model_dump(exclude={"talk", "compact"}) if isinstance(what, Part) else None,
        task.names,
        task.thread,
    ]
    if bench and bench.checkout:
        asked += [bench.commit, bench.files]
        deciding = _DECIDE_A_CALL if bench.node == ROOT else {"setup"}
        if rules := rules_of(run, bench.node).model_dump(include=deciding, exclude_defaults=True):
            asked.append(rules)
    if bench and bench.checkout and bench.candidate is None:
        # A `measure` step may need files that an earlier one built, and no result records those files. So the
        # hash covers all of `measure` and the inputs: if any of that changes, every step runs again.
        steps = {"confirm" if is_in("confirm", task.path) else "measure"}
        asked += [run.step(bench.node).model_dump(include={"optimize": steps}), run.submission.inputs]
    return NewValues().add(asked)


async def _once_approved(
    context: WorkerContext, task: FunctionTask, call: PreparedCall
) -> PreparedCall | FunctionResult | NoResult:
    """Wait out a sleep or get any approval that the call needs, and return the call to make.

    For an approval step or a rejected tool call, the returned call only reports the answer. If there is no
    answer yet, the task's result is returned instead.
    """
    step, needed = call.step, call.function.needs_approval
    if isinstance(step, ApprovalStep) and task.role == "step":
        given = await answer_to(context, task, step.label, call.invocation.arguments, step.timeout)
        if isinstance(given, FunctionResult | NoResult):
            return given
        return replace(
            call, function=Function(lambda _: Returned(given, stop=step.required and not given["approved"]))
        )
    if isinstance(step, SleepStep) and task.role == "step":
        return await sleep_out(context, task, step) or call
    if needed is None or task.role != "tool":
        return call
    asked_before = await context.read(
        task, lambda _, stored: approvals.get(stored.tx, task.run, task.address)
    )
    if not asked_before and not await in_thread(call.invocation, lambda: needed(call.invocation)):
        return call
    arguments = call.invocation.arguments
    question = {"text": f"{call.name}({as_text(arguments)})", "tool": call.name, "arguments": arguments}
    if isinstance(answer := await answer_to(context, task, step.label, question), FunctionResult | NoResult):
        return answer
    refusal = f"The user rejected this call, so it was not run. {answer['comment'] or ''}".strip()
    return call if answer["approved"] else refusing(call, refusal)
