"""`rondel.approval` and `rondel.sleep`: how a durable function waits for a person, or for a time."""

from __future__ import annotations

import asyncio
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any

from rondel._python.flow_result import Fields
from rondel_core.errors import InputError
from rondel_core.functions import CURRENT, StepServices
from rondel_core.redaction import redact_content
from rondel_core.units import duration_option

Duration = str | float | timedelta


def approval(text: str, *, edit: str | None = None, timeout: Duration | None = None) -> Fields:
    """Inside a durable function: ask a person, and wait for the answer, through any restart.

    The answer has `approved`, `comment`, `by` and `timed_out`. With `edit`, the person sees that draft and may
    change it, and the answer's `text` is the result. Running out of `timeout` is a no.
    """
    _require_no_loop("approval")
    return _as_answer(_ask(text, edit, timeout).result())


async def approval_async(text: str, *, edit: str | None = None, timeout: Duration | None = None) -> Fields:
    """As `approval`, for an async function."""
    return _as_answer(await asyncio.wrap_future(_ask(text, edit, timeout)))


def sleep(duration: Duration) -> None:
    """Inside a durable function: wait for seconds, or for text such as `1h`. A restart does not lengthen the wait."""
    _require_no_loop("sleep")
    _sleep(duration).result()


async def sleep_async(duration: Duration) -> None:
    """As `sleep`, for an async function."""
    await asyncio.wrap_future(_sleep(duration))


def _ask(text: str, edit: str | None, timeout: Duration | None) -> Future[dict[str, Any]]:
    if not (isinstance(text, str) and text.strip() and isinstance(edit, str | None)):
        raise InputError(
            "An approval takes its question as text, and `edit` is the text that may be changed."
        )
    question = {"text": redact_content(text)} | ({} if edit is None else {"draft": edit})
    return _meter("approval").ask(question, None if timeout is None else _seconds("timeout", timeout))


def _as_answer(given: dict[str, Any]) -> Fields:
    return Fields({"text": None} | given)


def _sleep(duration: Duration) -> Future[Any]:
    # A length that was worked out from the clock may have run out already.
    is_over = (
        duration <= timedelta(0)
        if isinstance(duration, timedelta)
        else isinstance(duration, int | float) and duration <= 0
    )
    return _meter("sleep").sleep(0 if is_over else _seconds("duration", duration))


def _seconds(name: str, given: Duration) -> float:
    return duration_option(name, given.total_seconds() if isinstance(given, timedelta) else given)


def _meter(name: str) -> StepServices:
    invocation = CURRENT.get()
    if invocation is None or not invocation.is_durable:
        raise InputError(
            f"rondel.{name}() works only inside a @rondel.durable function. A flow has the step `{name}`."
        )
    if invocation.recorded_calls:
        raise InputError(
            f"rondel.{name}() cannot wait inside a @rondel.function, which a restart would run again from its top. "
            "Wait in the durable function, before or after that call."
        )
    return invocation.meter


def _require_no_loop(name: str) -> None:
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise InputError(f"rondel.{name}() would block the event loop. Write: await rondel.{name}_async(...)")
