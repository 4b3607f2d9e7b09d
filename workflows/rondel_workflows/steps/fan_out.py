"""`for_each` and `parallel`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from rondel_core.messages import refs
from rondel_core.messages.endings import StopReason
from rondel_core.messages.progress import IterationNote
from rondel_core.messages.refs import Ref
from rondel_core.messages.skeleton import Node
from rondel_core.messages.verdict import Miss, Verdict
from rondel_workflows.interpreter.files import go_back_to, note_files_before
from rondel_workflows.interpreter.interruptions import Failed
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import BatchState, Frame
from rondel_workflows.interpreter.walker import Visit, awaits_required_approval, verdict_of_failure
from rondel_workflows.steps.branch import commit_the_rest
from rondel_workflows.steps.item_commits import check_before_task, commit_item, makes_commits, notes_of
from rondel_workflows.steps.lanes import in_lanes
from rondel_workflows.steps.loop_progress import note_loop, reporting, with_loop_names


async def run_for_each(visit: Visit) -> Ref:
    node, frame, place = visit.node, visit.frame, visit.place
    if frame.batch is None:
        if makes_commits(visit):
            await commit_the_rest(visit.effects, node, place)
        opened = await visit.effects.evaluate(node, place, "over", node.loop.opening_reads)
        frame.batch = BatchState(
            items=opened.value, count=opened.items, shape=opened.shape, available=opened.available
        )
        visit.walker.show(node, place, [refs.SO_FAR, place.path, opened.items])
    state = frame.batch
    note_loop(visit, state)
    with reporting(visit, state):
        await in_lanes(
            visit,
            state.count,
            node.loop.concurrency,
            partial(_run_item, visit, state),
            are_free=node.loop.has_free_items,
        )
        state.stop_reason = "finished"
    for name, (_, value) in sorted(state.merged.items(), key=lambda merged: merged[0]):
        visit.walker.set(place, name, value)
    return await visit.effects.collect(place.path, state.count)


async def run_parallel(visit: Visit) -> Ref:
    node, frame, place = visit.node, visit.frame, visit.place

    async def run_branch(index: int, branch: Frame, inside: Place) -> None:
        branch.child = branch.child or Frame()
        try:
            if not await visit.walker.step(node.steps[index], branch.child, inside):
                inside.variables.last = None
        except Failed as failed:
            is_gated = awaits_required_approval(node.steps[index], branch.child)
            if not node.loop.partial or failed.failure.owner is not None or is_gated:
                raise
            inside.variables.last, inside.variables.fatal = None, failed.failure
        frame.done[index] = inside.variables

    await in_lanes(visit, len(node.steps), node.loop.branches_at_once or len(node.steps), run_branch)
    await _pass_over_failed_branches(visit)
    # Merged in file order, so the result does not depend on which branch was quicker.
    ended = [frame.done[index] for index in sorted(frame.done)]
    for variables in ended:
        for name, value in variables.names.items():
            visit.walker.set(place, name, value)
        for name in variables.failed:
            place.variables.note_failed(name, True)
        place.variables.loops |= variables.loops
        place.variables.last_indexes = sorted({*place.variables.last_indexes, *variables.last_indexes})
    values = {step.id: variables.last for step, variables in zip(node.steps, ended, strict=True)}
    return [refs.SEQUENCE, list(values.values())] if node.loop.collect else values


async def _pass_over_failed_branches(visit: Visit) -> None:
    """Go on past the failed branches of a `partial` parallel step, leaving their variables null.

    If every branch failed, the step fails instead. No failure is then kept, so that a retry or a resume runs
    each branch again.
    """
    frame, steps = visit.frame, visit.node.steps
    failures = {index: ended.fatal for index, ended in sorted(frame.done.items()) if ended.fatal}
    if len(failures) == len(steps):
        frame.done, frame.index = {}, 0
        raise Failed(failures[0])
    for index in failures:
        path = visit.place.of(steps[index]).path
        await visit.effects.keep_failures(path)
        visit.place.count(verdict_of_failure(steps[index], path))
        if variable := steps[index].variable:
            frame.done[index].names[variable] = None
            frame.done[index].note_failed(variable, True)


async def _run_item(visit: Visit, state: BatchState, index: int, body: Frame, inside: Place) -> None:
    node = visit.node
    if index >= state.iteration:
        state.iteration = index + 1
        note_loop(visit, state)
    item: Ref = [refs.ITEM, state.items, index]
    item = [refs.TYPED, item, state.shape, index] if state.shape else item
    if node.loop.share_variables:
        inside = replace(visit.place, shown=False)
        inside.variables.passed_over = None
    inside = inside.judged_apart(body)
    named = dict.fromkeys(filter(None, [node.loop.item_as, None if node.loop.leaves_item else "item"]), item)
    named |= notes_of(state) if node.loop.plan else {}
    place = with_loop_names(
        visit, inside.in_iteration(node, index + 1, state.count, item=item), body, index, named
    )
    note = IterationNote(visit.place.path, index + 1)
    note_files_before(body, place)
    try:
        await check_before_task(visit, state, body, place)
        work = partial(visit.walker.sequence, node.steps, body, place)
        note.value = await visit.walker.with_retries(node, body, place, work, iteration=True)
        if node.loop.scored and not (note.value is None and place.variables.passed_over):
            note.score = (await visit.effects.evaluate(node, place, "score", node.loop.check_reads)).value
    except Failed as failed:
        if failed.failure.of_run:
            raise
        note.failure = failed.failure
        note.verdict = _verdict_of_failed_item(node, place, failed.stop_reason)
        note.value = _best_so_far(body) if failed.stop_reason == "budget" else None
        visit.effects.notes.iterations.append(replace(note, stop_reason=failed.stop_reason))
        if makes_commits(visit):
            await commit_item(visit, state, note, place)
        await visit.walker.go_on_after(node, place, failed)
    else:
        note.verdict = body.verdict
        if note.value is None and place.variables.passed_over:
            note.failure = place.variables.passed_over
            note.verdict = _verdict_of_failed_item(node, place, "failed")
        if makes_commits(visit):
            await commit_item(visit, state, note, place)
        visit.effects.notes.iterations.append(replace(note, stop_reason=note.verdict.stop_reason_of_item))
    if note.verdict.misses or makes_commits(visit):
        go_back_to(body.files_before, place)
    visit.place.count(note.verdict.as_part_of_list())
    if node.loop.merge_variables:
        for name, value in place.variables.names.items():
            is_latest = index >= state.merged.get(name, (0, None))[0]
            if is_latest and name not in place.variables.last_indexes:
                state.merged[name] = index, value


def _verdict_of_failed_item(node: Node, place: Place, reason: StopReason) -> Verdict:
    return Verdict((Miss(node.index, place.path, reason),))


def _best_so_far(frame: Frame | None) -> Ref:
    """What the outermost loop that is still open has kept."""
    while frame and (frame.loop is None or frame.loop.kept is None):
        frame = frame.child
    return frame.loop.kept if frame and frame.loop else None
