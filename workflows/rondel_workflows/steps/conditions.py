"""Deciding whether a loop is done."""

from __future__ import annotations

from dataclasses import replace

from rondel_core.messages import refs
from rondel_core.messages.endings import StopReason
from rondel_core.messages.refs import Ref
from rondel_core.messages.results import CheckResult
from rondel_core.messages.skeleton import Node
from rondel_core.messages.tasks import REQUEST, SUBJECT, TALK, FunctionTask
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.walker import InlineCheck, Visit
from rondel_workflows.steps.judging import majority_of, take_votes


def inline_check_for(node: Node) -> InlineCheck | None:
    tests = node.loop.conditions
    return InlineCheck(node) if node.loop.scored or (tests and tests[0].kind == "check") else None


async def verdict_on(
    visit: Visit, inline: InlineCheck | None, place: Place, last: Ref, kept: Ref, asked: Ref
) -> CheckResult:
    """Evaluate a loop's conditions in order, up to the first that does not hold. `last` is the body's last
    value.
    """
    node, tests = visit.node, visit.node.loop.conditions
    first = (inline.verdict or await _check(visit, place, last, 0)) if inline else CheckResult(passed=True)
    verdict = first
    for position, test in enumerate(tests):
        if not verdict.passed:
            break
        given = {"text": last, "previous_result": last} if node.kind == "talk" else {}
        part = f"until{position}"
        if test.kind == "judge":
            given |= {SUBJECT: kept, REQUEST: asked or place.read(["input"]).get("input")}
            here = replace(place, path=place.path.step("judge"))
            verdict = majority_of(await take_votes(visit, here, test, given, part, position))
        elif test.kind == "call":
            fields = visit.effects.step_fields(node, place, test.reads, part, given | talk_so_far(visit))
            result = await visit.effects.call(
                FunctionTask(**fields, role="condition", position=position), place, node
            )
            visit.walker.set_all(place, result)
            verdict = result.verdict or CheckResult()
        elif position and tests[position - 1].kind != "check":
            verdict = await _check(visit, place, last, position)
    if verdict.marker_doubt and (state := visit.frame.loop):
        state.marker_misses, state.marker_doubt = state.marker_misses + 1, verdict.marker_doubt
    return CheckResult(
        verdict.passed and bool(tests), first.score, first.bare or verdict.bare, verdict.feedback or last
    )


def talk_so_far(visit: Visit) -> dict[str, Ref]:
    if (state := visit.frame.talk) is None:
        return {}
    return {TALK: {"transcript": [refs.TURNS, state.heard or state.thread]}}


async def _check(visit: Visit, place: Place, last: Ref, first: int) -> CheckResult:
    check = InlineCheck(visit.node).check(place, subject=last, first=first)
    return (
        await visit.effects.evaluate(visit.node, place, f"check{first}", [], check=check)
    ).verdict or CheckResult()


def reason_at_cap(node: Node) -> StopReason:
    return "max_iterations" if node.loop.conditions else "finished"
