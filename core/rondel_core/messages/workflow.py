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
    """How many results earlier epochs recorded that are yet to be recalled.

    While some remain, the workflow looks for a recorded result before it schedules a task.
    """
    activities_per_history: int = 500
    forked: bool = False
    local_turns: bool = False
    deadline: float | None = None
    """When the run's time budget ends."""
    state: Any = None
    """The interpreter's own state, across continue-as-new."""
    parked: tuple[int, str] | None = None
    """If the state was too large to pass in `state`: the number of its pieces in the store, and their digest.
    """
    format: int = 0
    """The `FORMAT` of the Rondel that started the workflow. A Rondel with another format does not continue
    it.
    """
    batch_round: int = 0
    """0 until a turn has waited for a provider's batch. It then goes up each time that the batches have ended."""
    tasks: int = 0
    """How many tasks the epoch made before its latest continue-as-new, so that their numbering carries on."""
