"""Which of an agent's turns belong to the last iteration of a loop."""

from __future__ import annotations

from collections.abc import Iterable

from rondel_client.models import Turn
from rondel_core.address import Address


def last_iterations(turns: list[Turn], depths: Iterable[int]) -> list[Turn]:
    """For the loop at each of these depths, only its last iteration is kept, each time that the loop ran."""
    for depth in depths:
        places = [list(Address(turn.path).loops())[depth] for turn in turns]
        last = dict(places)
        turns = [turn for turn, (loop, number) in zip(turns, places, strict=True) if number == last[loop]]
    return turns
