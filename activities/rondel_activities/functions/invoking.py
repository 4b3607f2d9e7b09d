"""Calling a function and storing what it returned.

Each call runs on its own thread, so it may block without stopping the worker's heartbeats.
"""

from __future__ import annotations

import asyncio
import contextvars
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from rondel_activities.builtin.file_tools import FILE_FUNCTIONS, inside
from rondel_activities.failures import Fault, as_fault
from rondel_activities.functions.prepared import PreparedCall
from rondel_activities.hooks.installing import install_hooks
from rondel_activities.hooks.watching import watching
from rondel_activities.tools.results import ToolResult
from rondel_core.config.mcp_servers import SERVER_FAILED
from rondel_core.errors import InputError, StepError
from rondel_core.flow.model import Step, TalkStep
from rondel_core.functions import CURRENT, Invocation, Returned
from rondel_core.messages.conversation import Attachment
from rondel_core.messages.python_values import flatten
from rondel_core.messages.refs import NewValues
from rondel_core.messages.results import CheckResult, FunctionResult
from rondel_core.messages.tasks import FunctionTask
from rondel_core.redaction import redact, redact_content, redact_data
from rondel_core.text import as_text, excerpt
from rondel_formats.attachments import read_attachment

Result = TypeVar("Result")


async def in_thread(invocation: Invocation, work: Callable[[], Result]) -> Result:
    """Run `work` on a new thread, and wait for its result.

    The thread is a daemon, so that a function that never returns cannot keep the process from exiting.
    """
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
        invocation.abandoned.cancel()
        raise


def invoke(task: FunctionTask, call: PreparedCall, new: NewValues) -> tuple[FunctionResult, str]:
    """Call the function. Returns its result, and a one-line summary for people who watch the run."""
    if task.role == "attach":
        return FunctionResult(value=new.add(_attachments(call.invocation, new))), ""
    if task.role == "tool":
        answer = _answer_of_tool(call)
        written = call.invocation.arguments.get("path") if call.function in FILE_FUNCTIONS.values() else None
        if (
            call.files
            and call.invocation.files
            and not call.invocation.abandoned.done()
            and (note := call.files.review_tool_call(written and str(written)))
        ):
            answer = replace(answer, text=f"{note.text}\n{answer.text}", failed=answer.failed or note.failed)
            call.invocation.warnings += [] if note.failed else [note.text]
        return answer.store(new), summary_of(redact_content(answer.text) or "(no output)")
    variables, unchanged = call.invocation.variables, NewValues()
    before = {name: unchanged.add_typed(value, name) for name, value in variables.items()}
    returned = _call(call)
    result = FunctionResult(stop=returned.stop)
    for name, value in variables.items():
        if not isinstance(name, str) or not name.isprintable() or len(name) > 200:
            raise Fault(
                f"A variable's name must be one short line of text, not {excerpt(repr(name), 60)}.",
                "UNSTORABLE_VALUE",
                "never",
            )
        if _stored(NewValues(), value, f"The variable `{name}`") != before.get(name, ...):
            result.variables[name] = _stored(new, value, f"The variable `{name}`")
    if task.role in ("condition", "guard"):
        if task.role == "guard" and task.last and not returned.passed:
            raise Fault(
                f"The guardrail rejected the output: {as_text(returned.feedback) or 'no reason given'}",
                "GUARDRAIL_FAILED",
                "outer",
            )
        result.verdict = CheckResult(
            returned.passed,
            feedback=_stored(new, returned.feedback, "The feedback"),
            marker_doubt=returned.marker_doubt,
        )
    elif task.role == "select":
        result.next_party = _party_index(call.step, returned.value)
    else:
        result.value = _stored(new, returned.value, f"The output of `{call.step.label}`")
    return result, summary_of(redact_data(flatten(returned.value)[0])) if task.role == "step" else ""


def summary_of(value: Any) -> str:
    return excerpt(as_text(value), 70)


def _call(call: PreparedCall) -> Returned:
    """Make the call. If it is of the user's own function, its calls of models are metered."""
    if call.command or call.is_remote or call.function in FILE_FUNCTIONS.values():
        return call.function.call(call.invocation)
    install_hooks()
    with watching(call.invocation):
        return call.function.call(call.invocation)


def _answer_of_tool(call: PreparedCall) -> ToolResult:
    try:
        returned = _call(call)
        if isinstance(returned.value, ToolResult):
            return returned.value
        return ToolResult(as_text(flatten(returned.value)[0]), failed=returned.failed)
    except Exception as error:
        if isinstance(error, StepError) and error.code == SERVER_FAILED:
            # Other errors go back to the model as the tool's answer. An MCP server that cannot be used fails
            # the step instead, because the model can do nothing about that.
            raise as_fault(error) from None
        return ToolResult(redact(f"Error: {type(error).__name__}: {error}"), failed=True)


def _attachments(invocation: Invocation, new: NewValues) -> list[Attachment]:
    try:
        paths = [inside(invocation.folder or Path(), str(path)) for path in invocation.arguments["paths"]]
        return [read_attachment(path, new) | {"after_text": True} for path in paths]
    except InputError as error:
        raise Fault(error.message, error.code) from None
    except (OSError, ValueError) as error:
        raise Fault(
            f"`attach`: {error}. Set `workspace` to the folder that holds the files.", "BAD_ATTACHMENT"
        ) from None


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
    return redact(f"{headline}\n{''.join(report.format()).rstrip()}")[:20_000] if report.stack else headline
