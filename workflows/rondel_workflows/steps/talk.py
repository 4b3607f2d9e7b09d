"""`talk`: parties take turns in one conversation."""

from __future__ import annotations

from dataclasses import replace

from rondel_core.messages import refs
from rondel_core.messages.refs import Ref
from rondel_core.messages.skeleton import EVERYTHING
from rondel_core.messages.tasks import FunctionTask, TurnTask
from rondel_workflows.interpreter.state import TalkState
from rondel_workflows.interpreter.walker import Visit
from rondel_workflows.steps.conditions import inline_check_for, reason_at_cap, talk_so_far, verdict_on
from rondel_workflows.steps.exchange import exchange, listed_tools
from rondel_workflows.steps.loop_progress import note_loop, reporting


async def run_talk(visit: Visit) -> Ref:
    node, place = visit.node, visit.place
    state = visit.frame.talk = visit.frame.talk or TalkState()
    if state.thread is None:
        state.thread = (await visit.effects.evaluate(node, place, "topic", node.loop.opening_reads)).thread
    with reporting(visit, state):
        listed = await listed_tools(visit)
        while state.stop_reason is None:
            visit.effects.checkpoint()
            await _take_turn(visit, state, listed)
            visit.effects.advanced = True
            visit.walker.show(node, place, _value(state))
    return _value(state)


async def _take_turn(visit: Visit, state: TalkState, listed: dict[str, Ref]) -> None:
    node, loop = visit.node, visit.node.loop
    rounds_done, party = divmod(state.turns, len(loop.parties))
    if state.iteration == rounds_done:
        state.iteration += 1
        note_loop(visit, state)
    place = visit.place.in_iteration(node, state.iteration, loop.cap)
    part = ""
    if loop.selects:
        # With `select`, a party may speak twice in a round, so the address includes the turn's number in the
        # round.
        part = f"turn{party}"
        given = {"previous_result": state.kept or place.variables.last, **talk_so_far(visit)}
        fields = visit.effects.step_fields(node, place, [EVERYTHING], f"select{party}", given)
        chosen = await visit.effects.call(FunctionTask(**fields, role="select"), place, node)
        visit.walker.set_all(place, chosen)
        party = chosen.next_party
    name, inline = loop.parties[party], inline_check_for(node)
    place = replace(place, path=place.path.step(name), attempt=part)
    check = inline.check(place, "text") if inline else None
    task = TurnTask(
        **visit.effects.step_fields(node, place, node.reads, given=listed),
        party=party,
        base=state.thread,
        check=check,
    )
    result = await exchange(visit, place, name, task)
    if inline:
        inline.verdict = result.verdict
    state.heard = result.thread
    verdict = await verdict_on(visit, inline, place, result.value, result.value, result.asked)
    state.thread, state.heard = result.thread, None
    state.turns += 1
    if not verdict.bare or state.kept is None:
        state.kept, state.kept_iteration = result.value, state.iteration
    state.agreed = [each for each in state.agreed if each != party]
    if verdict.passed:
        state.agreed.append(party)
    if verdict.passed and (not loop.by_all or len(state.agreed) == len(loop.parties)):
        state.stop_reason = "passed"
    elif state.turns >= loop.cap * len(loop.parties):
        state.stop_reason = reason_at_cap(node)


def _value(state: TalkState) -> Ref:
    return {
        "final": state.kept,
        "transcript": [refs.TURNS, state.thread],
        "rounds": state.iteration,
        "stopped": state.stop_reason == "passed",
    }
