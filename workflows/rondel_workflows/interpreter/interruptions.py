"""The three ways in which a step ends without a value."""

from __future__ import annotations

from typing import Literal

from rondel_core.billing.budgets import BUDGET
from rondel_core.messages.endings import Failure, StopReason
from rondel_core.messages.refs import Ref


class Failed(Exception):
    """A step around it may retry, or go on."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.code)
        self.failure = failure
        self.stop_reason: StopReason = "budget" if failure.code == BUDGET else "failed"


class Halted(Exception):
    """The run is over for this execution. Nothing catches it but the top."""

    def __init__(self, reason: StopReason | Literal["stale"], output: Ref = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.output = output


class Suspended(Exception):
    """The history is long enough. Every branch stops at its next step, to go on in a new one."""
