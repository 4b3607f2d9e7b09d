"""`repeat`: run the body until a condition holds or the cap is reached, and keep the best."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from rondel_core.messages import refs
from rondel_core.messages.progress import IterationNote
from rondel_core.messages.refs import Ref
from rondel_core.messages.results import CheckResult
from rondel_core.messages.skeleton import LoopSkeleton
from rondel_core.messages.tasks import REASONS
from rondel_core.messages.verdict import Miss, Verdict
from rondel_workflows.interpreter.files import files_now, go_back_to, leave_unfinished_work, note_files_before
from rondel_workflows.interpreter.interruptions import Failed
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import Frame, RepeatState
from rondel_workflows.interpreter.walker import Visit
from rondel_workflows.steps.conditions import inline_check_for, reason_at_cap, verdict_on
from rondel_workflows.steps.loop_progress import goal_of, note_loop, reporting, with_loop_names

_DRAFTS_REMEMBERED = 200


async def run_repeat(visit: Visit) -> Ref:
    node, frame, place = visit.node, visit.frame, visit.place
    state = frame.repeat = frame.repeat or RepeatState()
    with reporting(visit, state):
        while state.stop_reason is None:
            if frame.child is None:
                frame.child = Frame()
                state.iteration += 1
                note_loop(visit, state)
            try:
                await _iterate(visit, state, frame.child)
            except Failed as failed:
                if failed.stop_reason == "budget":
                    _keep_unchecked(visit, state, frame.child)
                await visit.walker.ends_on_budget(place, failed)
                leave_unfinished_work(frame, place)
            frame.child = None
            if state.stop_reason is None and state.iteration >= node.loop.cap:
                state.stop_reason = reason_at_cap(node)
            so_far = [refs.SO_FAR, place.path, state.iteration]
            visit.walker.show(node, place, so_far if node.loop.collect else state.kept)
    go_back_to(state.kept_files, place)
    if state.kept_iteration is None and state.stop_reason == "finished":  # Every iteration failed.
        place.count(Verdict((Miss(node.index, place.path, "failed"),)))
    if node.loop.collect:
        return await visit.effects.collect(place.path, state.iteration)
    return state.kept


async def _iterate(visit: Visit, state: RepeatState, body: Frame) -> None:
    node, loop = visit.node, visit.node.loop
    place = replace(
        visit.place.in_iteration(
            node, state.iteration, loop.cap, previous=state.previous, best=state.best, feedback=state.feedback
        ),
        # Until an iteration has ended, its unchecked draft is the best there is.
        shown=visit.place.shown and state.kept is None and not loop.collect,
        only_shown=loop.keep,
        judged_in=body,
    )
    place = with_loop_names(visit, place, body, state.iteration - 1, {})
    if state.reasons:
        place = replace(place, built_ins=place.built_ins | {REASONS: state.reasons})
    if loop.tells_idle:
        place = replace(place, built_ins=place.built_ins | {"idle": state.idle})
    note = IterationNote(visit.place.path, state.iteration)
    note_files_before(body, place)
    try:
        check = await visit.walker.with_retries(
            node, body, place, partial(_body, visit, body, place), iteration=True
        )
    except Failed as failed:
        if failed.stop_reason == "budget" or failed.failure.of_run:
            raise
        visit.effects.notes.iterations.append(replace(note, stop_reason="failed", failure=failed.failure))
        await visit.walker.go_on_after(node, place, failed)
        go_back_to(body.files_before, place)
        if loop.collect:
            visit.place.count(Verdict((Miss(node.index, place.path, "failed", is_in_part=True),)))
        unreached = {
            name for step in node.steps[body.index :] for name in (step.variable, *step.introduces) if name
        }
        state.previous = place.read(loop.body_names) | dict.fromkeys(sorted(unreached))
        return
    value = place.read([loop.keep]).get(loop.keep) if loop.keep else body.value
    if check.bare and value == body.value:
        # A lone "DONE" approves what came before it.
        value = place.variables.before_last or place.read(["input"]).get("input") or value
    visit.effects.notes.iterations.append(replace(note, value=value, score=check.score))
    state.previous, state.feedback = place.read(loop.body_names), check.feedback
    state.reasons = check.feedback if loop.tells_reasons and check.feedback != body.value else None
    score, best = check.score, state.best_score
    improved = score is not None and (best is None or goal_of(loop).gain(score, best) > 0)
    if loop.patience is not None or loop.tells_idle:
        _count_gain(loop, state, value, score)
    if improved:
        state.best_score, state.best = score, state.previous
    if check.passed or improved or state.best_score is None:
        state.kept, state.kept_iteration = value, state.iteration
        state.kept_score, state.kept_verdict = check.score, body.verdict
        state.kept_files = None if loop.collect else files_now(place)
    if loop.collect:
        visit.place.count(body.verdict.as_part_of_list())
        state.kept_verdict = Verdict()
    if check.passed:
        state.stop_reason = "passed"


def _count_gain(loop: LoopSkeleton, state: RepeatState, draft: Ref, score: float | None) -> None:
    """Count the iterations in a row with no gain, and stop the loop when they reach `patience`.

    Without a `score`, any new draft is a gain.
    """
    best = state.best_score
    better = not loop.scored or (score is not None and (best is None or goal_of(loop).is_enough(score, best)))
    state.idle = 0 if better and draft not in state.drafts else state.idle + 1
    state.drafts = [*state.drafts[-_DRAFTS_REMEMBERED:], draft]
    if loop.patience is not None and state.idle >= loop.patience:
        state.stop_reason = "stalled"


def _keep_unchecked(visit: Visit, state: RepeatState, body: Frame) -> None:
    """Stop the loop because the budget ran out in mid-iteration.

    If no iteration has been kept yet, keep the unchecked draft of the unfinished iteration.
    """
    keep, state.stop_reason = visit.node.loop.keep, "budget"
    if state.kept_iteration is None:
        state.kept = visit.place.read([keep]).get(keep) if keep else body.value


async def _body(visit: Visit, body: Frame, place: Place) -> CheckResult:
    inline = inline_check_for(visit.node)
    value = await visit.walker.sequence(visit.node.steps, body, place, inline)
    keep = visit.node.loop.keep or next(
        (step.variable for step in reversed(visit.node.steps) if not step.aside), None
    )
    kept = place.read([keep]).get(keep) if keep and visit.node.loop.keep else value
    check = await verdict_on(visit, inline, place, value, kept, place.variables.asked.get(keep or ""))
    # With no draft there is nothing to pass or to score, whatever a reviewer made of the blank.
    has_no_draft = visit.node.loop.keep and place.has_failed(visit.node.loop.keep)
    return replace(check, passed=False, score=None) if has_no_draft else check
