"""What every kind of loop tells the store and the flow about itself."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rondel_core.messages import refs
from rondel_core.messages.endings import StopReason
from rondel_core.messages.progress import LoopNote
from rondel_core.messages.refs import Ref
from rondel_core.messages.skeleton import LoopSkeleton
from rondel_core.optimizing.keeping import Goal
from rondel_workflows.interpreter.interruptions import Failed, Halted
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import BatchState, Frame, LoopState
from rondel_workflows.interpreter.walker import Visit


def note_loop(visit: Visit, state: LoopState, stop_reason: StopReason | None = None) -> None:
    node, path = visit.node, visit.place.path
    batch = state if isinstance(state, BatchState) else BatchState()
    visit.effects.notes.loops[path] = LoopNote(
        path,
        node.id,
        node.kind,
        node.loop.cap or batch.count,
        state.iteration,
        stop_reason,
        state.kept_iteration,
        node.loop.scored,
        batch.items,
        batch.available,
        state.marker_misses,
        state.marker_doubt,
        node.loop.minimizes,
    )


def goal_of(loop: LoopSkeleton) -> Goal:
    return Goal(
        loop.minimizes, loop.min_gain, gain_is_share=bool(loop.optimize and loop.optimize.gain_is_share)
    )


@contextmanager
def reporting(visit: Visit, state: LoopState) -> Iterator[None]:
    """Report how a loop ended, and set its counters. The `with` block must set `state.stop_reason` or raise."""
    try:
        yield
    except Failed as failed:
        _ended(visit, state, failed.stop_reason)
        raise
    except Halted:
        _set_counters(visit, state)
        raise
    assert state.stop_reason is not None
    _ended(visit, state, state.stop_reason)


def with_loop_names(visit: Visit, place: Place, body: Frame, index: int, items: dict[str, Ref]) -> Place:
    """Give a place in which the iteration's item and index hide any variables of the same names."""
    counter = {visit.node.loop.index_as: index} if visit.node.loop.index_as else {}
    body.loop_names = items | counter | body.loop_names
    return replace(place, loop_names=(body.loop_names, *place.loop_names))


def _set_counters(visit: Visit, state: LoopState) -> None:
    """Set the variables for the loop's count and its last index, once the loop has ended.

    The index is not set if the flow or an outer loop uses that name itself.
    """
    loop, place = visit.node.loop, visit.place
    if loop.count_as:
        visit.walker.set(place, loop.count_as, state.iteration)
    name = loop.index_as
    if not name or not state.iteration or (visit.node.kind == "for_each" and not loop.share_variables):
        return
    is_own = any(each.names.get(name) is not None and name not in each.last_indexes for each in place.scopes)
    if not is_own and place.loop_holding(name) is None:
        visit.walker.set(place, name, state.iteration - 1)
        place.variables.last_indexes = sorted({*place.variables.last_indexes, name})


def _ended(visit: Visit, state: LoopState, reason: StopReason) -> None:
    note_loop(visit, state, reason)
    _set_counters(visit, state)
    visit.place.variables.loops[visit.node.id] = {
        "stop_reason": refs.word(reason),
        "iterations": state.iteration,
        "best_iteration": state.kept_iteration,
    }
    visit.effects.log("loop ended", visit.node.id, state.iteration, stop_reason=reason)
