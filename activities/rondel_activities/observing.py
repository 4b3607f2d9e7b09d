"""What a worker tells its metrics and traces. None of it holds a prompt or a reply."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rondel_activities.protocols.completion import Completion
from rondel_core.config.providers import ModelRoute
from rondel_core.messages.tasks import StepTask
from rondel_store.billing.ledger import Settlement
from rondel_store.runs.runs import RunRow


@dataclass(frozen=True)
class RequestReport:
    task: StepTask
    flow: str
    step: str
    attempt: int
    route: ModelRoute
    body: dict[str, Any]
    completion: Completion
    settlement: Settlement
    error: str | None
    seconds: float


class Observer:
    def work_arrived(self, waited: float) -> None:
        """An activity has reached this worker, after so many seconds in the queue."""

    def request_ended(self, report: RequestReport) -> None:
        """Called once for each ledger row that this worker settles."""

    def turn_recorded(self, flow: str, model: str) -> None:
        """Called once for each turn that this worker adds to a transcript."""

    def tool_ended(self, task: StepTask, name: str, seconds: float) -> None:
        """A function that a model asked for has returned."""

    def run_ended(self, run: RunRow) -> None:
        """A run has ended. `run` is its row with the final status."""

    def close(self) -> None:
        """Send whatever is still held. It may block."""
