"""The two halves of an attempt in an `optimize` loop: proposing a change, and running the steps that measure it once."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from rondel_core.address import Address
from rondel_core.messages.endings import Failure
from rondel_core.messages.refs import SEQUENCE, Ref, word
from rondel_core.messages.tasks import Stage, StageTask, Workbench
from rondel_core.messages.verdict import combine
from rondel_core.optimizing.keeping import mean_of
from rondel_core.optimizing.paths import sample_at
from rondel_workflows.interpreter.interruptions import Failed
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import Frame, Search, TryState, Variables
from rondel_workflows.interpreter.walker import Visit

_AN_HOUR = 3600
_TIMES_THE_BESTS_OWN = 10
_LEAST_TIMEOUT = 30
# The least timeout while the best try does not meet `require`. Failing tests may end at once, which says
# nothing of how long passing tests take.
_LEAST_TIMEOUT_UNTIL_MET = 600


async def run_stage(
    visit: Visit, place: Place, stage: Stage, reads: list[str] | None = None, **given: Ref
) -> dict[str, Ref]:
    fields = visit.effects.step_fields(visit.node, place, reads or [], stage)
    task = StageTask(**fields, stage=stage, loop=visit.place.path, given=given)
    return (await visit.effects.run(task, place, f"{visit.node.label} ({stage})")).variables


def score_of(made: TryState) -> float | None:
    return mean_of(made.scores) if made.scores else None


def as_best(made: TryState) -> Ref:
    return {**made.measured, "value": made.value, "score": score_of(made)}


async def propose(visit: Visit, search: Search, made: TryState, body: Frame, place: Place) -> None:
    """Run the steps that make one try, and then commit the try.

    Each function's result holds the tree of files that it left, so the files can be restored after a crash.
    """
    node, best = visit.node, search.best
    assert node.loop.optimize is not None
    made.workbench = made.workbench or _workbench(visit, search, best, place.path, _AN_HOUR, made.candidate)
    steps = node.steps[: node.loop.optimize.proposing]
    work = partial(
        visit.walker.sequence, steps, body, replace(place, workbench=made.workbench, judged_in=body)
    )
    try:
        made.value = await visit.walker.with_retries(node, body, place, work, iteration=True)
    except Failed as failed:
        made.reason = _failure_in_words(_of_the_try(failed))
        await visit.effects.keep_failures(place.path)
        return
    given = {"checkout": search.checkout, "parent": best.commit, "files": made.workbench.files}
    found = await run_stage(visit, place, "commit", value=made.value, candidate=made.candidate, **given)
    made.value, made.verdict = found.get("value", made.value), body.verdict
    made.identity, made.commit, made.described = found["identity"], found["commit"], found["described"]
    made.reason, made.workbench = [found["reason"]] if found["reason"] else [], None


async def take_sample(
    visit: Visit, search: Search, made: TryState, around: Place, *, of_best: bool = False
) -> None:
    """Measure a try once more, or the best for comparison with it."""
    node, subject, is_start = visit.node, search.best if of_best else made, made.iteration == 0
    assert node.loop.optimize is not None
    path = sample_at(around.path, 1 + (len(made.best_scores) if of_best else made.samples), of_best=of_best)
    if made.sampling is None:
        names = {"draft": subject.value, "best": None if is_start else as_best(search.best)}
        made.sampling = Frame(variables=Variables(names, last=subject.value, diverged=made.diverged))
        timeout = _AN_HOUR if is_start else _timeout_after(search.best)
        made.workbench = _workbench(visit, search, subject, path, timeout, None)
    frame, bench, failure = made.sampling, made.workbench, None
    assert frame.variables is not None and bench is not None
    place = replace(around.in_branch(frame.variables), path=path, workbench=bench, judged_in=frame)
    try:
        try:
            await visit.walker.sequence(node.steps[node.loop.optimize.proposing :], frame, place)
        except Failed as failed:
            failure = _of_the_try(failed)
        measured = {name: frame.variables.names.get(name) for name in node.loop.body_names}
        why = failure and [SEQUENCE, _failure_in_words(failure)]
        reads = node.loop.optimize.score_reads
        failed_steps = [SEQUENCE, [word(name) for name in frame.variables.failed]]
        found = await run_stage(
            visit, place, "score", reads, failure=why, checkout=search.checkout, failed_steps=failed_steps
        )
    finally:
        made.diverged = frame.variables.diverged
        around.variables.diverged |= made.diverged
    if failure:
        await visit.effects.keep_failures(path)
    made.sampling = made.workbench = None
    if of_best and found["reason"]:
        made.reason = [word("The best could not be measured again beside it."), found["reason"]]
    elif of_best:
        made.best_scores.append(found["score"])
    else:
        made.samples, made.measured, made.meets = made.samples + 1, measured, not found["reason"]
        made.reason, made.slowest = [] if made.meets else [found["reason"]], max(made.slowest, bench.slowest)
        made.verdict = combine(made.verdict, frame.verdict)
        made.scores += [] if found["score"] is None else [found["score"]]


def _workbench(
    visit: Visit, search: Search, subject: TryState, owner: Address, timeout: float, candidate: int | None
) -> Workbench:
    options, flows = visit.node.loop.optimize, visit.place.workbench
    assert options is not None
    bench = Workbench(
        visit.node.index, visit.place.path, owner, timeout, candidate, search.checkout, subject.commit
    )
    if flows and not options.in_repository:
        # The steps that improve a text see the flow's files, and what they write there is dropped.
        return replace(
            bench, loop=flows.loop, checkout=flows.checkout, commit=flows.commit, files=flows.files
        )
    return replace(bench, loop=Address()) if options.on_flows_files else bench


def _timeout_after(best: TryState) -> float:
    return max(
        _TIMES_THE_BESTS_OWN * best.slowest, _LEAST_TIMEOUT if best.meets else _LEAST_TIMEOUT_UNTIL_MET
    )


def _of_the_try(failed: Failed) -> Failure:
    """Give a failure that belongs to the try alone. Raise it again if it is the run's, a budget's or an outer
    step's.
    """
    if failed.failure.owner is not None:
        raise failed
    return failed.failure


def _failure_in_words(failure: Failure) -> list[Ref]:
    return [word(f"The step `{failure.step}` failed:"), failure.message]
