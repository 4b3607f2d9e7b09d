"""Recording that a step failed."""

from __future__ import annotations

import asyncio
import time
from dataclasses import replace
from functools import lru_cache
from typing import Literal

from rondel_core.billing.budgets import BUDGET
from rondel_core.errors import RondelError, StepError, UnavailableError
from rondel_core.logs import log
from rondel_core.messages.endings import Failure
from rondel_core.messages.refs import NewValues
from rondel_core.messages.results import NoResult
from rondel_core.messages.tasks import ActivityTask, StepTask
from rondel_core.redaction import redact

_FAULTS_OF_THE_RUN = frozenset(
    {
        *(
            "AUTHENTICATION_FAILED",
            "QUOTA_EXHAUSTED",
            "NO_API_KEY",
            "NO_ENDPOINT",
            "MODEL_NOT_FOUND",
            "UNPRICED_MODEL",
        ),
        *("RATE_LIMITED", "PROVIDER_UNAVAILABLE", "PROVIDER_UNREACHABLE", "CONNECTION_LOST", "BAD_RESPONSE"),
        *("NO_CAPACITY", "REPLY_INCOMPLETE"),
        *("FUNCTION_CLASH", "FLOW_CHANGED"),
        *("FUNCTION_NOT_FOUND", "SHELL_NOT_ALLOWED", "TOO_MANY_OPEN_FILES", "VALUE_MISSING", "STORE_ERROR"),
        *("GIT_FAILED", "MCP_SERVER_FAILED"),
    }
)
"""Faults of the account, the provider or the worker. Every other item would meet them too."""
_FAULTS_OF_A_NAME = frozenset({"MODEL_NOT_FOUND", "UNPRICED_MODEL"})
NOT_ERRORS = (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt)


class Fault(StepError):
    """A step's error, with who may try again."""

    def __init__(
        self,
        message: str,
        code: str,
        retry: Literal["yes", "outer", "never"] = "yes",
        owner: str | None = None,
        *,
        of_run: bool | None = None,
    ) -> None:
        """`of_run` says whether the error fails the whole run, and not only its step. By default `code`
        decides.
        """
        super().__init__(message, code=code)
        self.retry = retry
        self.owner = owner
        self.of_run = code in _FAULTS_OF_THE_RUN if of_run is None else of_run


def as_fault(error: BaseException, *, of_run: bool | None = None) -> Fault:
    if isinstance(error, Fault):
        return error
    if isinstance(error, RondelError):
        return Fault(error.message, error.code, "never", of_run=of_run)
    log.error("unexpected error", exc_info=True)
    # It fails the run, so that no `on_error` can turn a fault of Rondel's into a null.
    return Fault(f"Rondel raised {error!r}. Please report this.", "INTERNAL_ERROR", "never", of_run=True)


def for_model_of_item(fault: Fault) -> Fault:
    """Adjust a fault for a batch item that chose its own model: an unknown or unpriced model fails only that
    item.
    """
    fault.of_run &= fault.code not in _FAULTS_OF_A_NAME
    return fault


def failed(task: ActivityTask, step: str | None, error: BaseException, values: NewValues) -> NoResult:
    fault = as_fault(error)
    log.info("step failed", code=fault.code, reason=fault.message)
    path = task.path if isinstance(task, StepTask) else None
    failure = Failure(
        fault.code, values.add(redact(fault.message)), step, path or None, fault.retry, fault.owner
    )
    return NoResult(
        failure=replace(failure, retry="never", owner="", of_run=True) if fault.of_run else failure
    )


def out_of_time(task: StepTask) -> Fault:
    assert task.deadline is not None
    _, owner, is_budget = task.deadline
    if is_budget:
        return Fault("The budget's time has run out.", BUDGET, "never", owner)
    return Fault(f"`{owner}` ran past its `timeout`. Raise it to allow more time.", "TIMEOUT", owner=owner)


def warn_of_outage(error: UnavailableError) -> None:
    """Log that the store is unavailable, at most once in 30 s, so that retries do not flood the log."""
    _warn_once(error.code, error.message, int(time.time() // 30))


@lru_cache(maxsize=1024)
def _warn_once(code: str, reason: str, period: int) -> None:
    log.warning(
        "this worker has another store" if code == "WRONG_STORE" else "waiting for the store", reason=reason
    )
