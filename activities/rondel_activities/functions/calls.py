"""Running a user's function: as a step, a condition, a guard, a choice of speaker, or a model's tool."""

from __future__ import annotations

import time
from contextlib import nullcontext
from dataclasses import replace

from structlog.contextvars import bind_contextvars

from rondel_activities.execution import claims
from rondel_activities.execution.context import Services
from rondel_activities.execution.in_flight import Flight, Later
from rondel_activities.failures import Fault, as_fault, failed, out_of_time, seconds_left
from rondel_activities.functions.approvals import answer_to
from rondel_activities.functions.arguments import Prepared, answering, prepare
from rondel_activities.functions.invoking import in_thread, invoke
from rondel_core.errors import StepError, UnavailableError
from rondel_core.flow.model import ApprovalStep, CallStep, Part, ShellStep, Step
from rondel_core.flow.queries import conditions_of
from rondel_core.functions import FUNCTIONS, Function, Returned
from rondel_core.messages.activities import Outcome, Task
from rondel_core.messages.refs import NewValues
from rondel_core.text import as_text
from rondel_store import Transaction
from rondel_store.runs import approvals, events, results
from rondel_store.runs.results import Claim


async def run_call(services: Services, flight: Flight) -> Outcome | Later:
    task = flight.task
    step = (await services.run_of(task)).step(task.node)
    request_key = _request_key(task, step)

    def look(tx: Transaction) -> Outcome | Claim:
        return claims.known_outcome(tx, services, task, request_key) or claims.current_claim(
            tx, services, task
        )

    if isinstance(seen := await services.writer.write(task.run, look), Outcome):
        return seen
    try:
        call = await services.read(task, lambda run, stored: prepare(task, run, stored, services))
        if isinstance(ready := await _once_approved(services, task, call), Outcome):
            return ready
    except UnavailableError:
        raise
    except Exception as error:
        fault = as_fault(error)
        return await services.writer.write(
            task.run,
            lambda tx: services.admit(tx, task) or claims.record_failure(tx, task, step.label, fault),
        )
    # A run that a function started answers for nothing: that function is in flight, and waits for it.
    runs_code = task.run not in FUNCTIONS.nested_runs and not (
        isinstance(step, ApprovalStep) and task.role == "step"
    )
    async with flight.holding(
        services.quarantine.for_function(seen.deaths) if runs_code else nullcontext()
    ) as may_go:
        if not may_go:
            return Later("CALL_CLOSED", claims.SOON)
        taken = await claims.take_for_function(
            services, flight, step.label, request_key, seen.deaths, runs_code=runs_code
        )
        if not isinstance(taken, Claim):
            return taken
        bind_contextvars(attempt=taken.attempts)
        return await _run_and_record(services, flight, ready, request_key)


async def _run_and_record(
    services: Services, flight: Flight, call: Prepared, request_key: str
) -> Outcome | Later:
    task, label, new = flight.task, call.step.label, NewValues()
    own_timeout = (
        call.step.timeout if isinstance(call.step, CallStep | ShellStep) and task.role == "step" else None
    )
    summary, began = "", time.monotonic()
    try:
        async with flight.within(min(own_timeout or float("inf"), seconds_left(task))):
            outcome, summary = await in_thread(call.invocation, lambda: invoke(task, call, new))
    except TimeoutError:
        if flight.cut_by:
            await claims.insist(
                services, flight, lambda tx: results.release(tx, task.run, task.address, services.worker_id)
            )
            return Later("CALL_CLOSED", claims.SOON)
        late = Fault(f"`{label}` ran past its `timeout`. Raise it to allow more time.", "TIMEOUT")
        new = NewValues()  # The abandoned thread may still be writing to the first.
        outcome = failed(task, label, out_of_time(task) if seconds_left(task) <= 0.01 else late, new)
    except StepError as error:
        outcome = failed(task, label, error, new)
    tool = call.name if task.role == "tool" else None
    if tool:
        services.tell_observers(
            lambda observer: observer.tool_ended(task, call.name, time.monotonic() - began)
        )

    def conclude(tx: Transaction) -> Outcome | Later:
        ended = claims.conclude(tx, services, task, outcome, new, request_key)
        if ended is outcome and not outcome.failure and (tool or (task.role == "step" and call.step.listed)):
            events.add(tx, task.run, "call_ended", label, task.path, tool=tool, summary=summary)
        return ended

    return await claims.insist(services, flight, conclude)


def _request_key(task: Task, step: Step) -> str:
    """Equal for a fork's call and its original's if they would do the same. A loop's cap is no part of that."""
    what = (
        conditions_of(step)[task.position] if task.role == "condition" else None if step.children() else step
    )
    return NewValues().add(
        [what.model_dump(exclude={"talk"}) if isinstance(what, Part) else None, task.names, task.thread]
    )


async def _once_approved(services: Services, task: Task, call: Prepared) -> Prepared | Outcome:
    """The call to make now, or the outcome of one that must wait."""
    step, needed = call.step, call.function.needs_approval
    if isinstance(step, ApprovalStep) and task.role == "step":
        given = await answer_to(services, task, step.label, call.invocation.arguments, step.timeout)
        if isinstance(given, Outcome):
            return given
        return replace(
            call, function=Function(lambda _: Returned(given, stop=step.required and not given["approved"]))
        )
    if needed is None or task.role != "tool":
        return call
    asked_before = await services.read(
        task, lambda _, stored: approvals.get(stored.tx, task.run, task.address)
    )
    if not asked_before and not await in_thread(call.invocation, lambda: needed(call.invocation)):
        return call
    arguments = call.invocation.arguments
    question = {"text": f"{call.name}({as_text(arguments)})", "tool": call.name, "arguments": arguments}
    if isinstance(answer := await answer_to(services, task, step.label, question), Outcome):
        return answer
    refusal = f"The user rejected this call, so it was not run. {answer['comment'] or ''}".strip()
    return call if answer["approved"] else answering(call, refusal)
