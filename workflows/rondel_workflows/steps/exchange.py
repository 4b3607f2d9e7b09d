"""Getting one answer from a model, through as many tool rounds and repairs as that takes.

It keeps no frame. Entered again, it finds its finished turns and tool calls recorded.
"""

from __future__ import annotations

from dataclasses import replace

from rondel_core.messages.refs import Ref
from rondel_core.messages.results import TurnResult
from rondel_core.messages.skeleton import Node
from rondel_core.messages.tasks import FunctionTask, TurnTask
from rondel_workflows.interpreter.effects import Effects
from rondel_workflows.interpreter.place import Place


async def exchange(effects: Effects, node: Node, place: Place, voice: str, first: TurnTask) -> TurnResult:
    """`first` is the turn that asks the question. Each later one gets its number as part of its address."""
    task = first
    while True:
        turn = await effects.run(task, place, f"{voice} (repair {task.repairs})" if task.repairs else voice)
        if turn.unreadable:
            task = replace(task, repairs=task.repairs + 1, tool_results=[])
        elif turn.tool_calls:
            results = await _run_tools(effects, node, place, task, turn)
            task = replace(task, rounds=task.rounds + 1, tool_results=results)
        else:
            return turn
        task = replace(
            task, thread=turn.thread, part=f"{first.part}.{task.repairs + task.rounds}".lstrip(".")
        )


async def _run_tools(
    effects: Effects, node: Node, place: Place, task: TurnTask, turn: TurnResult
) -> list[Ref]:
    """In order. Those that need approval are all asked for before any is waited on."""
    results: dict[int, Ref] = {}
    fields = effects.step_fields(node, place, node.tool_reads)
    tool = FunctionTask(**fields, role="tool", thread=turn.thread, party=task.party)
    while True:
        wakes, seconds_left = effects.wakes, None
        for position in (each for each in range(turn.tool_calls) if each not in results):
            part = f"{task.part}.tool{position}".lstrip(".")
            result = await effects.call(replace(tool, part=part, position=position), place, node)
            seconds_left = result.seconds_left
            if not result.pending:
                results[position] = result.value
        if len(results) == turn.tool_calls:
            return [results[position] for position in range(turn.tool_calls)]
        await effects.wait_for_wake(place.path, wakes, seconds_left)
