"""Where Temporal calls in. Temporal retries a raising activity for ever, so no error may reach it.

An outage of the store is waited out. Any other error ends as a failure of the run, which can be resumed.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, TypeVar

from structlog.contextvars import bind_contextvars, get_contextvars
from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from rondel_activities.execution import claiming
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.in_flight import RetryAfter
from rondel_activities.failures import NOT_ERRORS, Fault, as_fault, failed, warn_of_outage
from rondel_core.errors import UnavailableError
from rondel_core.functions import CURRENT
from rondel_core.logs import log
from rondel_core.messages.codec import decode, encode
from rondel_core.messages.endings import Failure
from rondel_core.messages.refs import NewValues, word
from rondel_core.messages.results import NoResult
from rondel_core.messages.sealing import BrokenSealError, for_result, for_task
from rondel_core.messages.tasks import ActivityTask, FinishTask
from rondel_store import Transaction
from rondel_store.runs import runs, values

AnyTask = TypeVar("AnyTask", bound=ActivityTask)


def define_activity(
    context: WorkerContext,
    kind: type[AnyTask],
    handle: Callable[[AnyTask], Awaitable[object]],
) -> Callable[..., Any]:
    """Wrap `handle` as the Temporal activity for one kind of task.

    `handle` gives the task's result, a `NoResult` or a `RetryAfter`.
    """

    async def answer(message: bytes) -> bytes | RetryAfter:
        CURRENT.set(None)  # A worker that was started inside a step has inherited that step's context.
        try:
            task = decode(kind, message)
            bind_contextvars(run=task.run, step=None, iteration=None, attempt=None)
            ended = await handle(task)
            return ended if isinstance(ended, RetryAfter) else encode(ended)
        except (UnavailableError, *NOT_ERRORS):
            raise
        except BaseException as error:  # A panic in a Rust library is no `Exception`.
            return encode(await _fail_run(context, kind, message, error))

    @activity.defn(name=kind.activity)
    async def run(raw: RawValue) -> RawValue:
        try:
            message = context.seal.open(raw, for_task(activity.info().workflow_id, kind.activity))
            ended = await answer(message)
        except BrokenSealError:
            raise ApplicationError(
                "The task lacks the seal of this engine's owner.",
                non_retryable=True,
                category=ApplicationErrorCategory.BENIGN,
            ) from None
        except UnavailableError as error:
            warn_of_outage(error)
            ended = RetryAfter(error.code, 1)
        except asyncio.CancelledError:
            # Temporal has moved on, as it does while a process is frozen. The SDK would log a traceback.
            if not ((why := activity.cancellation_details()) and (why.not_found or why.timed_out)):
                raise
            ended = RetryAfter("ATTEMPT_OVER", claiming.SOON)
        if not isinstance(ended, RetryAfter):
            return context.seal.close(ended, for_result(message))
        # A local activity is only ever tried again on this same worker, and each wait adds to the history.
        if activity.info().is_local:
            return context.seal.close(encode(NoResult(elsewhere=True)), for_result(message))
        # Only the code is raised. This error goes into Temporal's history, and a provider's message can quote
        # the prompt.
        raise ApplicationError(
            ended.code,
            type=ended.code,
            next_retry_delay=timedelta(seconds=ended.seconds),
            category=ApplicationErrorCategory.BENIGN,
        )

    return run


async def _fail_run(
    context: WorkerContext, kind: type[ActivityTask], message: bytes, error: BaseException
) -> NoResult:
    try:
        task, fault, step = decode(kind, message), as_fault(error, of_run=True), get_contextvars().get("step")
        return await context.writer.write(task.run, lambda tx: _store_fault(tx, context, task, step, fault))
    except UnavailableError:
        raise
    except Exception:
        log.error("a failure could not be stored", exc_info=True)
        # The reason names only the error's type, since the reason goes into Temporal's history.
        reason = f"Rondel raised {type(error).__name__}, and could not store why. The worker's log says."
        return NoResult(failure=Failure("INTERNAL_ERROR", word(reason), retry="never", owner="", of_run=True))


def _store_fault(
    tx: Transaction, context: WorkerContext, task: ActivityTask, step: str | None, fault: Fault
) -> NoResult:
    """Store an unforeseen error as a failure of the run.

    The task's progress notes are not written, since they may have caused the error. A resume sends them
    again.
    """
    run = context.run_row(tx, task, lock=True)
    if halt := context.halt_for(run, task):
        return halt
    new = NewValues()
    result = failed(task, step, fault, new)
    values.save(tx, task.run, new)
    if isinstance(task, FinishTask):
        runs.end(tx, task.run, "failed", early=True, failure=result.failure)
    return result
