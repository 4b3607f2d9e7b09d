"""Running a user's function: as a step, a condition, a guard, a choice of speaker, or a model's tool.

It runs on a thread, so it may block for as long as it likes while the worker goes on beating.
"""

from __future__ import annotations

import asyncio
import contextvars
import hashlib
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from structlog.contextvars import bind_contextvars

from rondel_activities import claims
from rondel_activities.asking import answer_to
from rondel_activities.failures import Fault, failed, out_of_time, seconds_left
from rondel_activities.flights import Flight, Later
from rondel_activities.services import Services, StoredRun
from rondel_activities.shell import run_command
from rondel_core.errors import StepError, UnavailableError
from rondel_core.flow import FILE_TOOLS, ApprovalStep, Call, CallStep, Part, ShellStep, Step, TalkStep
from rondel_core.flow_queries import conditions_of
from rondel_core.functions import CURRENT, Function, Invocation, Returned
from rondel_core.messages import FEEDBACK, TALK, Outcome, Task, Verdict
from rondel_core.names import RESERVED
from rondel_core.refs import NewValues
from rondel_core.replies import parse_json
from rondel_core.templates import render, render_value
from rondel_core.text import as_text, excerpt
from rondel_core.typed import flatten, restore
from rondel_store import Transaction, approvals, events, results
from rondel_store.results import Claim
from rondel_store.values import Values

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Prepared:
    step: Step
    name: str
    function: Function
    invocation: Invocation


async def run_call(services: Services, flight: Flight) -> Outcome | Later:
    task, new = flight.task, NewValues()
    step = (await services.run_of(task)).step(task.node)
    label, request_key = step.label, _request_key(task, step)

    if known := await services.writer.write(
        task.run, lambda tx: claims.known_outcome(tx, services, task, request_key)
    ):
        return known
    try:
        call = await services.read(task, lambda run, stored: _prepare(task, run, stored, services))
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
            outcome, summary = await in_thread(call.invocation, lambda: _invoke(task, call, new))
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


async def in_thread(invocation: Invocation, work: Callable[[], Result]) -> Result:
    """A daemon thread, since one that never returns must not keep the process from ending."""
    done: Future[Result] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        CURRENT.set(invocation)
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(
                error if isinstance(error, Fault) else Fault(_described(error), "FUNCTION_FAILED")
            )

    threading.Thread(
        target=contextvars.copy_context().run, args=(run,), name="rondel-call", daemon=True
    ).start()
    try:
        return await asyncio.wrap_future(done)
    except asyncio.CancelledError:
        for abandon in invocation.on_abandon:
            abandon()
        raise


def _request_key(task: Task, step: Step) -> str:
    """Equal for a fork's call and its original's if they would do the same. A loop's cap is no part of that."""
    what = (
        conditions_of(step)[task.position] if task.role == "condition" else None if step.children() else step
    )
    return NewValues().add(
        [what.model_dump(exclude={"talk"}) if isinstance(what, Part) else None, task.names, task.thread]
    )


def _prepare(task: Task, run: StoredRun, stored: Values, services: Services) -> _Prepared:
    step = run.step(task.node)
    key = hashlib.sha256(f"{task.run} {task.stamp} {task.address}".encode()).hexdigest()[:32]
    invocation = Invocation(
        task.run, key, services.store, names={"run": {"id": task.run}, **stored.restored(task.names)}
    )
    if task.role == "tool":
        return _prepare_tool(task, run, stored, invocation)
    if isinstance(step, ShellStep | ApprovalStep) and task.role == "step":
        return _prepare_built_in(step, run, run.variables(stored, task.names), invocation, services)
    call = _call_of(task, step)
    if call.context:
        invocation.variables = {
            name: value
            for name, value in invocation.names.items()
            if name not in RESERVED and name not in (TALK, FEEDBACK)
        }
    plain = run.variables(stored, task.names) if call.with_ else {}
    for name, template in call.with_.items():
        # A variable passed whole keeps its Python type.
        whole = (
            template.strip()[2:-2].strip()
            if isinstance(template, str) and template.strip().startswith("{{")
            else None
        )
        passed_whole = whole in invocation.names and template.strip().endswith("}}")
        invocation.arguments[name] = (
            invocation.names[whole or ""] if passed_whole else restore(render_value(template, plain), None)
        )
    return _Prepared(step, call.call, run.function(call.call), invocation)


def _prepare_built_in(
    step: ShellStep | ApprovalStep,
    run: StoredRun,
    names: dict[str, Any],
    invocation: Invocation,
    services: Services,
) -> _Prepared:
    if isinstance(step, ApprovalStep):
        invocation.arguments = {"text": render(step.approval, names)}
        return _Prepared(step, step.kind, Function(Returned), invocation)
    env = {name: as_text(render_value(value, names)) for name, value in step.env.items()}
    command = partial(
        run_command,
        step,
        env,
        render(step.stdin or "", names),
        run.folder(step.cwd, names),
        services.settings,
    )
    return _Prepared(step, step.kind, Function(command), invocation)


def _call_of(task: Task, step: Step) -> Call:
    if task.role == "condition":
        condition = conditions_of(step)[task.position]
        assert isinstance(condition, Call)
        return condition
    if isinstance(step, CallStep) and task.role == "step":
        return step
    name = step.talk.select if isinstance(step, TalkStep) and task.role == "select" else step.guard
    return Call.model_validate({"call": name, "context": True})


def _prepare_tool(task: Task, run: StoredRun, stored: Values, invocation: Invocation) -> _Prepared:
    """What the model got wrong goes back to it as the tool's answer."""
    asked = stored.conversation(task.thread)[-1].tool_calls[task.position]["function"]
    offered = run.tools(task.node, task.party)
    if asked["name"] in FILE_TOOLS:
        invocation.folder = run.folder(
            run.tool_options(task.node, task.party).workspace, run.variables(stored, task.names)
        )
    call = _Prepared(
        run.step(task.node), asked["name"], offered.get(asked["name"], Function(Returned)), invocation
    )
    if asked["name"] not in offered:
        return _answering(
            call, f"Error: there is no tool `{asked['name']}`. The tools are: {', '.join(offered)}."
        )
    try:
        invocation.arguments = {**parse_json(asked["arguments"].strip() or "{}")}
    except (ValueError, TypeError) as error:
        return _answering(call, f"Error: the arguments must be one JSON object ({error}).")
    return call


def _answering(call: _Prepared, text: str) -> _Prepared:
    return _Prepared(call.step, call.name, Function(lambda _: Returned(text)), call.invocation)


async def _once_approved(services: Services, task: Task, call: _Prepared) -> _Prepared | Outcome:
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
    return call if answer["approved"] else _answering(call, refusal)


def _invoke(task: Task, call: _Prepared, new: NewValues) -> tuple[Outcome, str]:
    """The outcome, and a line about it for people who are watching."""
    if task.role == "tool":
        try:
            text = as_text(flatten(call.function.call(call.invocation).value)[0]) or "(no output)"
        except Exception as error:
            text = f"Error: {type(error).__name__}: {error}"
        return Outcome(value=_stored(new, text, "The tool's result")), excerpt(text, 70)
    variables, unchanged = call.invocation.variables, NewValues()
    before = {name: unchanged.add_typed(value, name) for name, value in variables.items()}
    returned = call.function.call(call.invocation)
    outcome = Outcome(stop=returned.stop)
    for name, value in variables.items():
        if not isinstance(name, str) or not name.isprintable() or len(name) > 200:
            raise Fault(
                f"A variable's name must be one short line of text, not {excerpt(repr(name), 60)}.",
                "UNSTORABLE_VALUE",
                "never",
            )
        written = NewValues()
        if (ref := _stored(written, value, f"The variable `{name}`")) != before.get(name, ...):
            outcome.variables[name] = ref
            new |= written
    if task.role in ("condition", "guard"):
        if task.role == "guard" and task.last and not returned.passed:
            raise Fault(
                f"The guardrail rejected the output: {as_text(returned.feedback) or 'no reason given'}",
                "GUARDRAIL_FAILED",
                "outer",
            )
        outcome.verdict = Verdict(returned.passed, feedback=_stored(new, returned.feedback, "The feedback"))
    elif task.role == "select":
        outcome.count = _party_index(call.step, returned.value)
    else:
        outcome.value = _stored(new, returned.value, f"The output of `{call.step.label}`")
    return outcome, excerpt(as_text(flatten(returned.value)[0]), 70) if task.role == "step" else ""


def _party_index(step: Step, chosen: Any) -> int:
    assert isinstance(step, TalkStep)
    names = [party.name for party in step.talk.parties]
    if chosen in names or (type(chosen) is int and 0 <= chosen < len(names)):
        return names.index(chosen) if chosen in names else int(chosen)
    raise Fault(
        f"`select` chose {excerpt(repr(chosen), 60)}, but the parties are: {', '.join(names)}.",
        "FUNCTION_FAILED",
    )


def _stored(new: NewValues, value: Any, what: str) -> Any:
    try:
        return new.add_typed(value, what)
    except StepError as error:
        raise Fault(error.message, error.code, "never") from None


def _described(error: BaseException) -> str:
    """The exception, and its traceback from the user's own first frame."""
    report = traceback.TracebackException.from_exception(error)
    frames = [
        (frame.f_globals.get("__name__") or "").partition(".")[0]
        for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    ours = ("rondel", "rondel_activities", "rondel_core", "concurrent", "asyncio")
    del report.stack[: next((n for n, package in enumerate(frames) if package not in ours), len(frames))]
    headline = "".join(report.format_exception_only()).strip()
    return f"{headline}\n{''.join(report.format()).rstrip()}"[:20_000] if report.stack else headline
