"""Recording that a step failed."""

from __future__ import annotations

import time
from typing import Literal

from rondel_core.budgets import BUDGET
from rondel_core.errors import StepError
from rondel_core.logs import log
from rondel_core.messages import Failure, Outcome, Task
from rondel_core.redaction import redact
from rondel_core.refs import NewValues


class Fault(StepError):
    """A step's error, with who may try again."""

    def __init__(
        self,
        message: str,
        code: str,
        retry: Literal["yes", "outer", "never"] = "yes",
        owner: str | None = None,
    ) -> None:
        super().__init__(message, code=code)
        self.retry = retry
        self.owner = owner


def failed(task: Task, step: str | None, error: Exception, values: NewValues) -> Outcome:
    if isinstance(error, Fault):
        fault = error
    elif isinstance(error, StepError):
        fault = Fault(error.message, error.code, "never")
    else:
        log.error("unexpected error", exc_info=True)
        fault = Fault(f"Rondel raised {error!r}. Please report this.", "INTERNAL_ERROR", "never")
    log.info("step failed", code=fault.code, reason=fault.message)
    message = values.add(redact(fault.message))
    return Outcome(failure=Failure(fault.code, message, step, task.path or None, fault.retry, fault.owner))


def seconds_left(task: Task) -> float:
    return task.deadline[0] - time.time() if task.deadline else float("inf")


def out_of_time(task: Task) -> Fault:
    assert task.deadline is not None
    _, owner, is_budget = task.deadline
    if is_budget:
        return Fault("The budget's time has run out.", BUDGET, "never", owner)
    return Fault(f"`{owner}` ran past its `timeout`. Raise it to allow more time.", "TIMEOUT", owner=owner)
