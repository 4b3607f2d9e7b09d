"""What is done with one try of an `optimize`: proposing it, and running the steps that measure it once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from rondel_core.address import Address
from rondel_core.differences import mean_of
from rondel_core.messages.endings import Failure
from rondel_core.messages.refs import JOINED, SEQUENCE, Ref, word
from rondel_core.messages.skeleton import Node, OptimizeSkeleton
from rondel_core.messages.tasks import Stage, StageTask, Workbench
from rondel_core.optimizing.keeping import FEWEST_LAST_PAIRS, Goal
from rondel_core.optimizing.paths import is_in, try_at
from rondel_core.optimizing.reserves import Cost, HeldBack, reserve_for
from rondel_workflows.interpreter.interruptions import Failed
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import Frame, OptimizeState, Reading, Search, TryState, Variables
from rondel_workflows.interpreter.walker import Visit
from rondel_workflows.steps.loop_progress import goal_of

_AN_HOUR = 3600
_TIMES_THE_BESTS_OWN = 10
_LEAST_TIMEOUT = 30
# The least timeout while the best try does not meet `require`. Failing tests may end at once, which says
# nothing of how long passing tests take.
_LEAST_TIMEOUT_UNTIL_MET = 600
_SECONDS_AROUND_A_STEP = 0.15


async def run_stage(
    visit: Visit, place: Place, stage: Stage, reads: list[str] | None = None, **given: Ref
) -> dict[str, Ref]:
    fields = visit.effects.step_fields(visit.node, place, reads or [], stage)
    task = StageTask(**fields, stage=stage, loop=visit.place.path, given=given)
    return (await visit.effects.run(task, place, f"{visit.node.label} ({stage})")).variables


def score_of(made: TryState) -> float | None:
    scores = made.by_case or made.own.scores
    return mean_of(scores) if scores else None


def as_best(made: TryState) -> Ref:
    return {**made.measured, "value": made.value, "score": score_of(made)}


def in_words(reason: str | None) -> list[Ref]:
    return [word(reason)] if reason else []


@dataclass(frozen=True)
class Trials:
    """An `optimize` that has started, and the means to run its steps on a try."""

    visit: Visit
    state: OptimizeState
    search: Search
    options: OptimizeSkeleton

    @property
    def goal(self) -> Goal:
        return goal_of(self.visit.node.loop)

    @property
    def place(self) -> Place:
        """That of the current iteration."""
        return self.visit.place.in_iteration(self.visit.node, self.state.iteration, self.visit.node.loop.cap)

    def place_of(self, made: TryState) -> Place:
        place = self.place
        return replace(place, path=try_at(place.path, made.candidate)) if made.iteration else place

    async def propose(self, made: TryState, body: Frame, place: Place) -> None:
        """Run the steps that make one try, and then commit the try.

        Each function's result holds the tree of files that it left, so the files can be restored after a crash.
        """
        visit, search, best = self.visit, self.search, self.search.best
        made.workbench = made.workbench or self._workbench(best, place.path, _AN_HOUR, made.candidate)
        inside = replace(self.holding_back(place), workbench=made.workbench, judged_in=body)
        work = partial(visit.walker.sequence, visit.node.steps[: self.options.proposing], body, inside)
        try:
            made.value = await visit.walker.with_retries(visit.node, body, place, work, iteration=True)
        except Failed as failed:
            made.reason = _failure_in_words(_of_the_try(failed))
            await visit.effects.keep_failures(place.path)
            return
        given = {
            "checkout": search.checkout,
            "parent": best.commit,
            "files": made.workbench.files,
            "before": best.value,
        }
        found = await run_stage(visit, place, "commit", value=made.value, candidate=made.candidate, **given)
        made.asked = next(reversed(place.variables.asked.values()), None)
        made.value, made.verdict = found.get("value", made.value), body.verdict
        made.identity, made.commit, made.described = found["identity"], found["commit"], found["described"]
        made.changed = [digest for _, digest in found["changed"][1]] if "changed" in found else []
        made.reason, made.workbench = [found["reason"]] if found["reason"] else [], None

    def prepare(self, frame: Frame, subject: TryState, path: Address, *, lane: int = 0, **names: Ref) -> None:
        """Give a frame that has its `variables` what it needs to run `measure` or `confirm` on the subject."""
        if frame.workbench:
            return
        search, is_start = self.search, subject.iteration == 0
        assert frame.variables is not None
        frame.variables.names |= {
            "draft": subject.value,
            "best": None if is_start else as_best(search.best),
            **names,
        }
        frame.variables.last = subject.value
        timeout = _AN_HOUR if is_start or is_in("confirm", path) else _timeout_after(search.best)
        frame.workbench = replace(
            self._workbench(subject, path, timeout, None), lane=lane, is_timing=self._may_be_timing()
        )

    async def run_steps(self, steps: list[Node], frame: Frame, place: Place) -> Ref:
        """Run a prepared frame's steps. Gives the words for a failure that ended them early, if one did."""
        inside = replace(self.holding_back(place), workbench=frame.workbench, judged_in=frame)
        try:
            await self.visit.walker.sequence(steps, frame, inside)
        except Failed as failed:
            words: Ref = [SEQUENCE, _failure_in_words(failure := _of_the_try(failed))]
            if (
                failure.code == "UNREADABLE_REPLY"
                and is_in("confirm", place.path)
                and not self.search.confirm_has_run
            ):
                why = [
                    JOINED,
                    " ",
                    [word("`confirm` cannot decide, so no try could be kept."), *_failure_in_words(failure)],
                ]
                raise Failed(
                    Failure("BAD_CONFIRM", why, self.visit.node.label, self.visit.place.path, "never")
                ) from None
            return words
        return None

    async def measure(self, frame: Frame, place: Place) -> Reading:
        """Run `measure` once in a prepared frame, whose variables are the innermost of `place`."""
        visit, options, variables, bench = self.visit, self.options, place.variables, frame.workbench
        assert bench is not None
        steps = visit.node.steps[options.proposing : len(visit.node.steps) - options.confirming]
        failure = await self.run_steps(steps, frame, place)
        measured = {name: variables.names.get(name) for name in visit.node.loop.body_names}
        found = await run_stage(
            visit,
            place,
            "score",
            options.score_reads,
            failure=failure,
            checkout=self.search.checkout,
            failed_steps=[SEQUENCE, [word(name) for name in variables.failed]],
            case=variables.names["case"] if options.has_cases else None,
            probed=measured if is_in("probe", place.path) else None,
        )
        if failure:
            await visit.effects.keep_failures(place.path)
        cost = Cost(**found.get("cost", {}))
        self.search.calls_models |= cost.calls > 0
        self.search.is_noisy |= self.search.calls_models
        return Reading(
            score=found["score"],
            reason=found["reason"],
            **{
                name: found.get(name, False) for name in ("is_boolean", "only_lacks_score", "has_failed_step")
            },
            measured=measured,
            verdict=frame.verdict,
            slowest=bench.slowest,
            cost=replace(
                cost, seconds=cost.seconds + bench.seconds + (len(steps) + 1) * _SECONDS_AROUND_A_STEP
            ),
        )

    def branch_of(self, made: TryState, frame: Frame, around: Place, path: Address) -> Place:
        """A place for work on a try, with variables of its own. Call `rejoin` when the work stops."""
        frame.variables = frame.variables or Variables(diverged=made.diverged)
        return replace(around.in_branch(frame.variables), path=path)

    @staticmethod
    def rejoin(made: TryState, branch: Place, around: Place) -> None:
        made.diverged = branch.variables.diverged
        around.variables.diverged |= made.diverged

    def holding_back(self, place: Place) -> Place:
        """A place whose steps leave enough of every budget for the last comparison."""
        search, options = self.search, self.options
        if search.last or not (measurements := self._last_measurements()):
            return place
        costs = [
            made.cost
            for made in (search.start, search.best, *search.tries)
            if not (made.iteration and made.reason)
        ]
        # Loops that run beside this one hold back as much, from the same budgets.
        kept = reserve_for(measurements * self.visit.place.width, costs)
        if (deadline := place.deadline) and deadline.is_budget:
            place = replace(
                place, deadline=deadline._replace(at=deadline.at - kept.seconds / options.cases_at_once)
            )
        held = HeldBack(self.visit.place.path, int(kept.usd), int(kept.tokens), int(kept.calls))
        return replace(place, held_back=held if held.calls else None)

    def _last_measurements(self) -> int:
        search, samples = self.search, self.options.samples
        if self.options.has_cases:
            return 2 * (search.held_out.count or search.tuning.count)
        if samples == 1:
            return 0
        return 2 * (samples or FEWEST_LAST_PAIRS) if search.is_noisy else 1

    def _may_be_timing(self) -> bool:
        search, options = self.search, self.options
        is_known_exact = options.samples is None and self.state.iteration > 0 and not search.is_noisy
        is_other = search.calls_models or search.is_boolean or options.cases_at_once > 1 or is_known_exact
        return self.visit.node.loop.scored and not is_other

    def _workbench(
        self, subject: TryState, owner: Address, timeout: float, candidate: int | None
    ) -> Workbench:
        visit, flows = self.visit, self.visit.place.workbench
        bench = Workbench(
            visit.node.index,
            visit.place.path,
            owner,
            timeout,
            candidate,
            self.search.checkout,
            subject.commit,
        )
        if flows and not self.options.in_repository:
            # The steps that improve a text see the flow's files, and what they write there is dropped.
            return replace(
                bench, loop=flows.loop, checkout=flows.checkout, commit=flows.commit, files=flows.files
            )
        return replace(bench, loop=Address()) if self.options.on_flows_files else bench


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
