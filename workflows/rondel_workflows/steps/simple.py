"""The steps that are not loops."""

from __future__ import annotations

from dataclasses import replace

from rondel_core.messages.refs import Ref
from rondel_core.messages.skeleton import Node
from rondel_core.messages.tasks import ATTACHED, FunctionTask, TurnTask
from rondel_workflows.interpreter.files import leave_unfinished_work
from rondel_workflows.interpreter.interruptions import Failed
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import Frame, Variables
from rondel_workflows.interpreter.walker import Visit, Walker
from rondel_workflows.steps.exchange import exchange, listed_tools


async def run_prompt(visit: Visit) -> Ref:
    node, place, inline = visit.node, visit.place, visit.inline
    check = inline.check(place, node.variable or "", "previous_result") if inline else None
    given = await listed_tools(visit)
    if node.attach_reads is not None:
        reading = FunctionTask(
            **visit.effects.step_fields(node, place, node.attach_reads, "attach"), role="attach"
        )
        given[ATTACHED] = (await visit.effects.call(reading, place, node)).value
    task = TurnTask(**visit.effects.step_fields(node, place, node.reads, given=given), check=check)
    result = await exchange(visit, place, node.label, task)
    visit.walker.set_all(place, result)
    place.variables.asked[node.variable or ""] = result.asked
    if inline and not result.variables.keys() & set(inline.loop.loop.check_reads):
        inline.verdict = result.verdict
    return result.value


async def run_call(visit: Visit) -> Ref:
    """Run a step that calls a function, runs a command or a coding agent, asks a person for approval or sleeps."""
    effects, node, place = visit.effects, visit.node, visit.place
    task = FunctionTask(**effects.step_fields(node, place, node.reads))
    while True:
        wakes = effects.wakes
        if not (result := await effects.call(task, place, node)).pending:
            break
        await effects.wait_for_wake(place.path, wakes, result.seconds_left)
    visit.walker.set_all(place, result)
    visit.frame.stop = result.stop
    return result.value


async def run_set(visit: Visit) -> Ref:
    return (await visit.effects.evaluate(visit.node, visit.place, "set", visit.node.reads)).value


async def run_if(visit: Visit) -> Ref:
    node, frame = visit.node, visit.frame
    if frame.branch is None:
        frame.branch = bool((await visit.effects.evaluate(node, visit.place, "if", node.reads)).value)
    return await visit.walker.sequence(node.steps if frame.branch else node.otherwise, frame, visit.place)


async def run_sub_flow(visit: Visit) -> Ref:
    node, frame, around = visit.node, visit.frame, visit.place
    if frame.variables is None:
        frame.variables = Variables((await visit.effects.evaluate(node, around, "with", node.reads)).value)
        frame.variables.diverged = around.variables.diverged
    place = replace(
        around,
        scopes=(frame.variables,),
        built_ins=around.read(["input"]),
        loop_names=(),
        public=False,
        only_shown=None,
    )
    try:
        value = await run_flow(visit.walker, node, frame, place)
    except Failed as failed:
        await visit.walker.ends_on_budget(around, failed)
        leave_unfinished_work(frame, around)
        cut_short = frame.child.loop if frame.child else None
        value = (cut_short and cut_short.kept) or frame.value
        frame.verdict = frame.verdict.with_ending(node.index, place.path, "budget", has_check=False)
    finally:
        around.variables.diverged = frame.variables.diverged
    if value is None and not node.aside:
        around.variables.passed_over = frame.variables.passed_over or around.variables.passed_over
    return value


async def run_flow(walker: Walker, node: Node, frame: Frame, place: Place) -> Ref:
    value = await walker.sequence(node.steps, frame, place)
    if node.output is None:
        return value
    return (await walker.effects.evaluate(node, place, "output", node.output)).value
