"""What every kind of loop tells the store and the flow about itself."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rondel_core.messages import refs
from rondel_core.messages.endings import StopReason
from rondel_core.messages.progress import LoopNote
from rondel_workflows.interpreter.interruptions import Failed, Halted
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import LoopState
from rondel_workflows.interpreter.walker import Visit


def note_loop(visit: Visit, state: LoopState, stop_reason: StopReason | None = None) -> None:
    node, path = visit.node, visit.place.path
    cap = node.loop.cap or state.count
    visit.effects.notes.loops[path] = LoopNote(
        path,
        node.id,
        node.kind,
        cap,
        state.iteration,
        stop_reason,
        state.kept_iteration,
        node.loop.scored,
        state.items,
        state.available,
        state.marker_misses,
        state.marker_doubt,
        node.loop.minimizes,
    )


@contextmanager
def reporting(visit: Visit, state: LoopState) -> Iterator[None]:
    """Wraps a loop's iterations. The body sets `state.stop_reason` or raises."""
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


def with_index(visit: Visit, place: Place, index: int) -> Place:
    if (name := visit.node.loop.index_as) is None:
        return place
    visit.walker.set(place, name, index)
    return replace(place, built_ins=place.built_ins | {name: index})


def _set_counters(visit: Visit, state: LoopState) -> None:
    loop, place = visit.node.loop, visit.place
    if loop.count_as:
        visit.walker.set(place, loop.count_as, state.iteration)
    for name in (loop.index_as, loop.item_as):
        if name and name in place.built_ins:  # A loop around this one uses the same name.
            visit.walker.set(place, name, place.built_ins[name])


def _ended(visit: Visit, state: LoopState, reason: StopReason) -> None:
    note_loop(visit, state, reason)
    _set_counters(visit, state)
    visit.place.variables.loops[visit.node.id] = {
        "stop_reason": refs.word(reason),
        "iterations": state.iteration,
        "best_iteration": state.kept_iteration,
    }
    visit.effects.log("loop ended", visit.node.id, state.iteration, stop_reason=reason)
