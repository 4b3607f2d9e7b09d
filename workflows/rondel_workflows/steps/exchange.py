"""Getting one answer from a model, through as many tool rounds, repairs and summaries as that takes."""

from __future__ import annotations

from dataclasses import replace

from rondel_core.messages.refs import Ref
from rondel_core.messages.results import TurnResult
from rondel_core.messages.skeleton import Node
from rondel_core.messages.tasks import LISTED, FunctionTask, TurnTask
from rondel_workflows.interpreter.effects import Effects
from rondel_workflows.interpreter.interruptions import Parked
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.walker import Visit


async def exchange(visit: Visit, place: Place, voice: str, first: TurnTask) -> TurnResult:
    """Run turns until the model gives an answer.

    `first` is the turn that asks the question. Each later turn gets its number as part of its address.

    Entered again after a failure, it finds its finished turns and tool calls recorded.
    """
    effects, frame = visit.effects, visit.frame
    task, frame.turn = frame.turn or first, None
    while True:
        aside = " (summary)" if task.compaction else f" (repair {task.repairs})" if task.repairs else ""
        try:
            turn = await effects.run(task, place, f"{voice}{aside}")
        except Parked:
            frame.turn = task if task.rounds else None
            raise
        if turn.compacting:
            task = replace(task, compacting=task.compacting + 1, tool_results=[])
        elif turn.unreadable:
            task = replace(task, repairs=task.repairs + 1, compacting=0, tool_results=[])
        elif turn.tool_calls:
            results = await _run_tools(effects, visit.node, place, task, turn)
            task = replace(task, rounds=task.rounds + 1, compacting=0, tool_results=results)
        else:
            return turn
        parts = (
            first.part,
            str(task.repairs + task.rounds),
            f"compact{task.compacting}" if task.compacting else "",
        )
        task = replace(
            task, thread=turn.thread, compaction=turn.compaction, part=".".join(filter(None, parts))
        )
        if turn.tool_calls:
            effects.advanced, frame.turn = True, task
            effects.checkpoint()
            frame.turn = None


async def listed_tools(visit: Visit) -> dict[str, Ref]:
    """List the tools of the step's MCP servers.

    The list is recorded, so the step's requests stay the same if a server changes.
    """
    node, place = visit.node, visit.place
    if not node.lists_tools:
        return {}
    listing = FunctionTask(**visit.effects.step_fields(node, place, [], "tools"), role="list_tools")
    return {LISTED: (await visit.effects.call(listing, place, node)).value}


async def _run_tools(
    effects: Effects, node: Node, place: Place, task: TurnTask, turn: TurnResult
) -> list[Ref]:
    """Run a reply's tool calls in order, and give their results.

    Every approval that the calls need is requested before any is waited for.
    """
    results: dict[int, Ref] = {}
    listed = {LISTED: task.names[LISTED]} if LISTED in task.names else {}
    fields = effects.step_fields(node, place, node.tool_reads, given=listed)
    tool = FunctionTask(**fields, role="tool", thread=turn.thread, party=task.party)
    while True:
        wakes, time_limits = effects.wakes, []
        for position in (each for each in range(turn.tool_calls) if each not in results):
            part = f"{task.part}.tool{position}".lstrip(".")
            result = await effects.call(replace(tool, part=part, position=position), place, node)
            if not result.pending:
                results[position] = result.value
            elif result.seconds_left is not None:
                time_limits.append(result.seconds_left)
        if len(results) == turn.tool_calls:
            return [results[position] for position in range(turn.tool_calls)]
        await effects.wait_for_wake(place.path, wakes, min(time_limits, default=None))
