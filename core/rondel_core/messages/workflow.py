"""The workflow's names in Temporal, and its argument."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rondel_core.messages.refs import Ref
from rondel_core.messages.skeleton import Node

WORKFLOW = "rondel.run"


PROGRESS_QUERY = "progress"


WAKE_SIGNAL = "wake"
SEAL_FUNCTION = "rondel.seal"
"""The name under which a worker gives its `Seal` to the workflow."""


@dataclass
class WorkflowInput:
    run: str
    stamp: str
    epoch: int
    plan: Node
    inputs: dict[str, Ref] = field(default_factory=dict)
    input: Ref = None
    recorded: int = 0
    """How many results an earlier epoch left, to be looked up before anything is scheduled."""
    activities_per_history: int = 500
    forked: bool = False
    local_turns: bool = False
    deadline: float | None = None
    """When the run's time budget ends."""
    state: Any = None
    """The interpreter's own state, across continue-as-new."""
    parked: tuple[int, str] | None = None
    """In place of a `state` that is too large: how many pieces of it the store has, and their digest."""
    format: int = 0
    """The `FORMAT` of the Rondel that started it. No other goes on with this workflow."""
    tasks: int = 0
    """How many tasks the epoch's earlier histories made."""
