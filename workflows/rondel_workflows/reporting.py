"""What every kind of loop tells the store and the flow about itself."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from rondel_core import refs
from rondel_core.messages import LoopNote, StopReason
from rondel_workflows.signals import Failed
from rondel_workflows.state import LoopState
from rondel_workflows.walker import Visit


def note_loop(visit: Visit, state: LoopState, stop_reason: StopReason | None = None) -> None:
    node, path = visit.node, visit.place.path
    cap = node.loop.cap or state.count
    visit.effects.notes.loops[path] = LoopNote(
        path, node.id, node.kind, cap, state.iteration, stop_reason, state.kept_iteration, node.loop.scored
    )


@contextmanager
def reporting(visit: Visit, state: LoopState) -> Iterator[None]:
    """Wraps a loop's iterations. The body sets `state.stop_reason` or raises."""
    try:
        yield
    except Failed:
        _ended(visit, state, "failed")
        raise
    assert state.stop_reason is not None
    _ended(visit, state, state.stop_reason)
    visit.place.variables.stop_reason = state.stop_reason


def _ended(visit: Visit, state: LoopState, reason: StopReason) -> None:
    note_loop(visit, state, reason)
    visit.place.variables.loops[visit.node.id] = {
        "stop_reason": refs.word(reason),
        "iterations": state.iteration,
        "best_iteration": state.kept_iteration,
    }
    visit.effects.log("loop ended", visit.node.id, state.iteration, stop_reason=reason)
