"""Getting one answer from a model, through as many tool rounds and repairs as that takes.

It keeps no frame. Entered again, it finds its finished turns and tool calls recorded.
"""

from __future__ import annotations

from typing import Any

from rondel_core.messages.activities import Outcome
from rondel_core.messages.refs import Ref
from rondel_core.messages.skeleton import Node
from rondel_workflows.interpreter.effects import Effects
from rondel_workflows.interpreter.place import Place


async def exchange(
    effects: Effects,
    node: Node,
    place: Place,
    voice: str,
    reads: list[str],
    part: str = "",
    party: int | None = None,
    **details: Any,
) -> Outcome:
    thread, repairs, rounds = None, 0, 0
    results: list[Ref] = []
    while True:
        turn_part = f"{part}.{repairs + rounds}".lstrip(".") if repairs + rounds else part
        outcome = await effects.turn(
            node,
            place,
            f"{voice} (repair {repairs})" if repairs else voice,
            reads,
            part=turn_part,
            party=party,
            thread=thread,
            tool_results=results,
            repairs=repairs,
            rounds=rounds,
            **details,
        )
        if outcome.unreadable:
            repairs, results = repairs + 1, []
        elif outcome.count:
            rounds += 1
            results = await _run_tools(effects, node, place, outcome, f"{turn_part}.tool".lstrip("."), party)
        else:
            return outcome
        thread = outcome.thread


async def _run_tools(
    effects: Effects, node: Node, place: Place, asked: Outcome, part: str, party: int | None
) -> list[Ref]:
    """In order. Those that need approval are all asked for before any is waited on."""
    results: dict[int, Ref] = {}
    while True:
        wakes, seconds_left = effects.wakes, None
        for position in (each for each in range(asked.count) if each not in results):
            outcome = await effects.call(
                node,
                place,
                "tool",
                node.tool_reads,
                part=f"{part}{position}",
                thread=asked.thread,
                position=position,
                party=party,
            )
            seconds_left = outcome.seconds_left
            if not outcome.pending:
                results[position] = outcome.value
        if len(results) == asked.count:
            return [results[position] for position in range(asked.count)]
        await effects.wait_for_wake(place.path, wakes, seconds_left)
