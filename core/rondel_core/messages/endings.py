"""How a run, a loop or a step ends."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from rondel_core.messages.refs import Ref

StopReason = Literal[
    "passed", "finished", "max_iterations", "stalled", "budget", "stopped", "rejected", "cancelled", "failed"
]


UNMET: frozenset[str] = frozenset({"max_iterations", "stalled", "budget", "rejected"})
"""Stop reasons that are neither an error nor the result asked for."""


SHORTFALLS = UNMET | {"failed"}
"""Stop reasons that count an item of a `for_each` as failed."""


@dataclass
class Failure:
    code: str
    message: Ref
    """A reference to the message. The text stays out of Temporal's history, since it may quote the prompt."""
    step: str | None = None
    path: str | None = None
    retry: Literal["yes", "outer", "never"] = "yes"
    """Whether the failure may be retried.

    `outer` means that the step has used up its own `retries`, but a step around it may try again.
    """
    owner: str | None = None
    """If a time limit or a budget ran out: the path of the step that set it, or empty if the run did.

    The steps inside that step cannot catch the failure.
    """
    of_run: bool = False
    """Whether the failure has nothing to do with the step's input.

    Such a failure fails the whole run, and no item of a `for_each` is counted as failed.
    """
    inherited: bool = False
    """Whether a fork reused this failure from its original. If so, the fork has not diverged at this step."""
