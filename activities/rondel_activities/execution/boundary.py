"""Where Temporal calls in. It starts an activity that raises again without end, so no error may reach it.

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

from rondel_activities.execution import claims
from rondel_activities.execution.context import Services
from rondel_activities.execution.in_flight import Later
from rondel_activities.failures import NOT_ERRORS, Fault, as_fault, failed, warn_of_outage
from rondel_core.errors import UnavailableError
from rondel_core.logs import log
from rondel_core.messages.activities import Failure, Finish, Order, Outcome, Task
from rondel_core.messages.payloads import pack, unpack
from rondel_core.messages.refs import NewValues, word
from rondel_store import Transaction
from rondel_store.runs import runs, values

Ordered = TypeVar("Ordered", bound=Order)


def define_activity(
    services: Services,
    name: str,
    kind: type[Ordered],
    handle: Callable[[Ordered], Awaitable[Outcome | Later]],
) -> Callable[..., Any]:
    async def answer(raw: RawValue) -> RawValue | Later:
        try:
            order = unpack(kind, raw)
            bind_contextvars(run=order.run, step=None, iteration=None, attempt=None)
            ended = await handle(order)
            return ended if isinstance(ended, Later) else pack(ended)
        except (UnavailableError, *NOT_ERRORS):
            raise
        except BaseException as error:  # A panic in a Rust library is no `Exception`.
            return pack(await _fail_run(services, kind, raw, error))

    @activity.defn(name=name)
    async def run(raw: RawValue) -> RawValue:
        try:
            ended = await answer(raw)
        except UnavailableError as error:
            warn_of_outage(error)
            # A local activity is only ever tried again on this same worker.
            ended = pack(Outcome(elsewhere=True)) if activity.info().is_local else Later(error.code, 1)
        except asyncio.CancelledError:
            # Temporal has moved on, as it does while a process is frozen. The SDK would log a traceback.
            if not ((why := activity.cancellation_details()) and (why.not_found or why.timed_out)):
                raise
            ended = Later("ATTEMPT_OVER", claims.SOON)
        if not isinstance(ended, Later):
            return ended
        # The code alone: a provider's message can quote the prompt, and this goes into the history.
        raise ApplicationError(
            ended.code,
            type=ended.code,
            next_retry_delay=timedelta(seconds=ended.seconds),
            category=ApplicationErrorCategory.BENIGN,
        )

    return run


async def _fail_run(services: Services, kind: type[Order], raw: RawValue, error: BaseException) -> Outcome:
    try:
        order, fault, step = unpack(kind, raw), as_fault(error, of_run=True), get_contextvars().get("step")
        return await services.writer.write(
            order.run, lambda tx: _store_fault(tx, services, order, step, fault)
        )
    except UnavailableError:
        raise
    except Exception:
        log.error("a failure could not be stored", exc_info=True)
        # Only its type, since this goes into the history.
        message = f"Rondel raised {type(error).__name__}, and could not store why. The worker's log says."
        return Outcome(failure=Failure("INTERNAL_ERROR", word(message), retry="never", owner="", of_run=True))


def _store_fault(
    tx: Transaction, services: Services, order: Order, step: str | None, fault: Fault
) -> Outcome:
    """The order's notes are left out, as they may be what raised. A resume sends them all again."""
    run = services.run_row(tx, order, lock=True)
    if halt := services.halt_for(run, order):
        return halt
    task, new = order if isinstance(order, Task) else Task(order.run, order.stamp, order.epoch), NewValues()
    outcome = failed(task, step, fault, new)
    values.save(tx, order.run, new)
    if isinstance(order, Finish):
        runs.end(tx, order.run, "failed", early=True, failure=outcome.failure)
    return outcome
