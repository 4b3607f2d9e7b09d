"""The ways in which a step ends without a value."""

from __future__ import annotations

from typing import Literal

from rondel_core.billing.budgets import BUDGET
from rondel_core.messages.endings import Failure, StopReason
from rondel_core.messages.refs import Ref


class Failed(Exception):
    """A step has failed. An enclosing step may retry it, or go on without it."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.code)
        self.failure = failure
        self.stop_reason: StopReason = "budget" if failure.code == BUDGET else "failed"


class Halted(Exception):
    """This execution of the workflow must end. Only the top of the workflow handles this, and no step does."""

    def __init__(self, reason: StopReason | Literal["stale"], output: Ref = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.output = output


class Suspended(Exception):
    """Stops a branch before its next step, because the history is full or the fan-out is being abandoned."""


class Parked(Exception):
    """A branch waits for a provider's batch. It is entered again, with its frame, once the run's batches have ended."""

    def __init__(self, *, has_no_room: bool = False) -> None:
        super().__init__()
        self.has_no_room = has_no_room
        """The budget cannot reserve for another request, so it is no use to start more items now."""
