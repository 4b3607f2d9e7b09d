"""What the workflow tells the store about a run's progress."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from rondel_core.address import Address
from rondel_core.messages.endings import Failure, StopReason
from rondel_core.messages.refs import Ref
from rondel_core.messages.verdict import Verdict

StepState = Literal["running", "completed", "skipped", "failed", "cancelled"]


@dataclass
class LoopNote:
    path: str
    id: str
    kind: str
    cap: int
    iterations: int = 0
    stop_reason: StopReason | None = None
    best_iteration: int | None = None
    scored: bool = False
    items: str | None = None
    available: int = 0
    """For a `for_each`: the key of its list, and that list's length before any limit."""
    marker_misses: int = 0
    marker_doubt: str | None = None
    """How many replies held the marker without passing, and the last one's `markers.Doubt`."""
    minimizes: bool = False


@dataclass
class IterationNote:
    loop: Address
    number: int
    value: Ref = None
    score: float | None = None
    stop_reason: StopReason | None = None
    """How an item of a `for_each` ended, or `failed` for a failed iteration of any loop."""
    failure: Failure | None = None
    verdict: Verdict | None = None
    """The verdict of the item, in a `for_each`."""


@dataclass
class ProgressNotes:
    """Progress to write to the store. It is sent with the next activity, which saves a round trip."""

    version: int = 0
    steps: dict[str, tuple[str, StepState, Ref]] = field(default_factory=dict)
    loops: dict[str, LoopNote] = field(default_factory=dict)
    iterations: list[IterationNote] = field(default_factory=list)
    variables: dict[str, Ref] = field(default_factory=dict)
    output: Ref = None
    """The best output so far, if that has changed."""

    def __bool__(self) -> bool:
        return bool(self.steps or self.loops or self.iterations or self.variables or self.output)
