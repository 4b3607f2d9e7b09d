"""The checks that a try's score cannot replace: whether `measure` sees its files at all, and `confirm`."""

from __future__ import annotations

from dataclasses import replace

from rondel_core.messages.endings import Failure
from rondel_core.messages.refs import word
from rondel_core.optimizing.paths import part_at
from rondel_workflows.interpreter.interruptions import Failed
from rondel_workflows.interpreter.state import Frame, TryState
from rondel_workflows.steps.optimizing.method import Method
from rondel_workflows.steps.optimizing.tries import Trials, run_stage

_UNNOTICED_TO_FAIL = 3
_NOTICED_REMEMBERED = 100


def needs_a_probe(trials: Trials, made: TryState) -> bool:
    is_known = any(set(files) <= set(made.changed) for files in trials.search.noticed)
    return trials.options.probes and bool(made.changed) and not (made.is_probed or is_known)


async def probe(trials: Trials, method: Method, made: TryState) -> None:
    """Spoil the files that a try changed, and give it a `reason` if `measure` does not notice."""
    if not needs_a_probe(trials, made):
        return
    search = trials.search
    # If a measure with no noise gives the try and the best different scores side by side, it has seen the files.
    is_plain = made.is_ahead and made.own.taken > 1 and made.rival.taken > 0 and not search.is_noisy
    if is_plain or await method.notices(made, await _spoiled(trials, made)):
        search.noticed = [*search.noticed[-_NOTICED_REMEMBERED:], made.changed]
    else:
        search.unnoticed += 1
        made.reason = [
            word("`measure` does not see the files that it changed: spoiling them made no difference.")
        ]
    made.is_probed = True


async def _spoiled(trials: Trials, made: TryState) -> TryState:
    around = trials.place_of(made)
    place = trials.branch_of(made, Frame(), around, around.path)
    found = await run_stage(
        trials.visit, place, "spoil", commit=made.commit, parent=trials.search.best.commit
    )
    trials.rejoin(made, place, around)
    return replace(made, commit=found["commit"])


def require_that_measure_sees_files(trials: Trials) -> None:
    if trials.search.unnoticed >= _UNNOTICED_TO_FAIL and not trials.search.noticed:
        message = (
            f"`measure` did not notice when the files of {trials.search.unnoticed} tries were spoiled, so it does not "
            "measure the tries. It may use an installed copy of the project, a path outside the copy, or an old "
            "build. Make it use the files in its working folder, or set `probe: false`."
        )
        visit = trials.visit
        raise Failed(
            Failure("MEASURE_IGNORES_FILES", word(message), visit.node.label, visit.place.path, "never")
        )


async def confirm(trials: Trials, made: TryState) -> None:
    """Run `confirm` on a try, in a clean copy, and give it a `reason` if it does not pass."""
    if made.is_confirmed or not (count := trials.options.confirming):
        return
    visit, around, frame = trials.visit, trials.place_of(made), made.confirming or Frame()
    made.confirming, place = frame, trials.branch_of(made, frame, around, part_at(around.path, "confirm"))
    trials.prepare(frame, made, place.path, **made.measured)
    place.variables.asked.setdefault("draft", made.asked)
    try:
        failure = await trials.run_steps(visit.node.steps[-count:], frame, place)
        found = await run_stage(
            visit, place, "confirm", value=frame.value, failure=failure, has_run=trials.search.confirm_has_run
        )
    finally:
        trials.rejoin(made, place, around)
    if failure:
        await visit.effects.keep_failures(place.path)
    made.confirming, made.withheld, made.is_confirmed = None, found["reason"], not found["reason"]
    trials.search.confirm_has_run = True
    made.reason = [] if made.is_confirmed else [word("It did not pass `confirm`.")]
