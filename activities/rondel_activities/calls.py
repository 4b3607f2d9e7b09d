"""Running a user's function: as a step, a condition, a guard, a choice of speaker, or a model's tool."""

from __future__ import annotations

import time
from dataclasses import replace

from structlog.contextvars import bind_contextvars

from rondel_activities import claims
from rondel_activities.asking import answer_to
from rondel_activities.call_setup import Prepared, answering, prepare
from rondel_activities.failures import Fault, failed, out_of_time, seconds_left
from rondel_activities.flights import Flight, Later
from rondel_activities.invoking import in_thread, invoke
from rondel_activities.services import Services
from rondel_core.errors import StepError, UnavailableError
from rondel_core.flow import ApprovalStep, CallStep, Part, ShellStep, Step
from rondel_core.flow_queries import conditions_of
from rondel_core.functions import Function, Returned
from rondel_core.messages import Outcome, Task
from rondel_core.refs import NewValues
from rondel_core.text import as_text
from rondel_store import Transaction, approvals, events, results
from rondel_store.results import Claim


async def run_call(services: Services, flight: Flight) -> Outcome | Later:
    task, new = flight.task, NewValues()
    step = (await services.run_of(task)).step(task.node)
    label, request_key = step.label, _request_key(task, step)

    if known := await services.writer.write(
        task.run, lambda tx: claims.known_outcome(tx, services, task, request_key)
    ):
        return known
    try:
        call = await services.read(task, lambda run, stored: prepare(task, run, stored, services))
        if isinstance(ready := await _once_approved(services, task, call), Outcome):
            return ready
        call = ready
    except UnavailableError:
        raise
    except Exception as error:
        outcome = failed(task, label, error, new)
        return await services.writer.write(
            task.run, lambda tx: services.admit(tx, task) or claims.record(tx, task, outcome, new)
        )

    taken = await claims.take(services, flight, label, request_key)
    if not isinstance(taken, Claim):
        return taken
    bind_contextvars(attempt=taken.attempts)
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
    for observer in services.observers if task.role == "tool" else ():
        observer.tool_ended(task, call.name, time.monotonic() - began)

    def conclude(tx: Transaction) -> Outcome | Later:
        ended = claims.conclude(tx, services, task, outcome, new, request_key)
        if (
            ended is outcome
            and not outcome.failure
            and (task.role == "tool" or (task.role == "step" and call.step.listed))
        ):
            events.add(
                tx,
                task.run,
                "call_ended",
                label,
                task.path,
                tool=call.name if task.role == "tool" else None,
                summary=summary,
            )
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
