"""A `for_each` whose items change files: each that passes is a commit, and each other leaves nothing."""

from __future__ import annotations

from rondel_core.messages.progress import IterationNote
from rondel_core.messages.refs import SEQUENCE, Ref, word
from rondel_core.messages.verdict import Miss, Verdict, combine
from rondel_workflows.interpreter.interruptions import Failed
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import BatchState, Frame, Variables
from rondel_workflows.interpreter.walker import InlineCheck, Visit
from rondel_workflows.steps.branch import for_this_run, is_on_the_branch, run_flow_stage
from rondel_workflows.steps.conditions import verdict_on

_NOTES_KEPT = 20


def makes_commits(visit: Visit) -> bool:
    return visit.node.loop.changes_files and is_on_the_branch(visit.place)


async def check_before_task(visit: Visit, state: BatchState, body: Frame, around: Place) -> None:
    """Run a task's check on the files that the task begins with, unless the result is known.

    A check that already holds cannot show that the task was done, and the report has to say so.
    """
    plan = visit.node.loop.plan
    if plan is None or plan.check is None or state.check_holds is not None or body.index or body.child:
        return
    loop = visit.node.steps[plan.check]
    frame = body.checking_first = body.checking_first or Frame(
        variables=Variables(diverged=around.variables.diverged)
    )
    assert frame.variables is not None
    place = (
        around.in_branch(frame.variables).of(loop).in_iteration(loop, 0, loop.loop.cap).judged_apart(frame)
    )
    checks = [each for each in loop.steps if each.only_checks]
    try:
        last = await visit.walker.sequence(checks, frame, place)
        verdict = await verdict_on(
            Visit(visit.walker, loop, frame, place), InlineCheck(loop), place, last, last, None
        )
    except Failed as failed:
        if failed.failure.owner is not None:
            raise
        await visit.effects.keep_failures(place.path)
        state.check_holds = False
        return
    await run_flow_stage(
        visit.effects, visit.node, for_this_run(around), "before", checks=_checks(visit, place)
    )
    state.check_holds = verdict.passed


async def commit_item(visit: Visit, state: BatchState, note: IterationNote, place: Place) -> None:
    """Commit an item that passed, or set aside the files of one that did not. This may change `note.verdict`."""
    node, bench, effects, plan = visit.node, place.workbench, visit.effects, visit.node.loop.plan
    assert bench is not None and note.verdict is not None
    summary = place.variables.names.get(plan.summary_from or "") if plan else note.value
    about = {"item": place.built_ins["item"], "summary": summary}
    commit, has_passed = None, not note.verdict.misses
    if has_passed:
        commit = (await run_flow_stage(effects, node, place, "item", **about))["commit"]
    if has_passed and plan and commit is None:
        note.verdict = combine(note.verdict, Verdict((Miss(node.index, place.path, "stalled"),)))
    ending = "unchanged" if has_passed else note.verdict.stop_reason_of_item
    told = await run_flow_stage(
        effects,
        node,
        for_this_run(place),
        "publish",
        "set_aside" if note.failure else "publish",
        commit=commit,
        ending=None if commit else word(ending),
        failure=note.failure and note.failure.message,
        checks=_checks(visit, place),
        held_before=state.check_holds,
        **about,
    )
    if commit:
        bench.commit, bench.files = commit, None
        # In a fork, a new commit changes what every later item begins with.
        visit.place.variables.diverged |= place.variables.diverged
    if plan:
        state.notes = [*state.notes, told["note"]][-_NOTES_KEPT:]
        is_known = plan.check is not None and not plan.check_varies
        state.check_holds = (bool(commit) or state.check_holds) if is_known else None


def notes_of(state: BatchState) -> dict[str, Ref]:
    return {"notes": [SEQUENCE, state.notes]}


def _checks(visit: Visit, place: Place) -> Ref:
    names = [each.variable for each in visit.node.descendants() if each.only_checks and each.variable]
    return place.read(names)
