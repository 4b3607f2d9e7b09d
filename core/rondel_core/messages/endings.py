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
    """By reference, since a provider's error may quote the prompt."""
    step: str | None = None
    path: str | None = None
    retry: Literal["yes", "outer", "never"] = "yes"
    """`outer`: the step used up its own `retries`, but a step around it may try again."""
    owner: str | None = None
    """The path of the step whose time or budget ran out, or empty for the run. Steps inside it cannot catch the failure."""
    of_run: bool = False
    """It is no fault of the step's input, so the run fails, and no item counts as failed."""
    inherited: bool = False
    """A fork took it from its original, so the fork has not differed by it."""
