"""Which of an agent's turns belong to the last iteration of a loop."""

from __future__ import annotations

from collections.abc import Iterable

from rondel_client.models import Turn
from rondel_core.address import Address


def last_iterations(turns: list[Turn], depths: Iterable[int]) -> list[Turn]:
    """Keep only the turns that are in the last iteration of the loop at each of `depths` (0 is outermost).

    An inner loop may run several times, and the last iteration of each time is kept.
    """
    for depth in depths:
        places = [list(Address(turn.path).loops())[depth] for turn in turns]
        last = dict(places)
        turns = [turn for turn, (loop, number) in zip(turns, places, strict=True) if number == last[loop]]
    return turns
