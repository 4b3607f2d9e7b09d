"""`optimize`: measure the start, then propose, measure and keep what beats the best, and at last check the gain."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace

from rondel_core.differences import mean_of
from rondel_core.messages.endings import StopReason
from rondel_core.messages.progress import IterationNote
from rondel_core.messages.refs import JOINED, SEQUENCE, Ref, word
from rondel_core.optimizing.paths import try_at
from rondel_workflows.interpreter.interruptions import Failed
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import CaseList, Frame, OptimizeState, Search, TryState, Variables
from rondel_workflows.interpreter.walker import InlineCheck, Visit
from rondel_workflows.steps.branch import commit_the_rest, for_this_run, is_on_the_branch
from rondel_workflows.steps.conditions import verdict_on
from rondel_workflows.steps.lanes import in_lanes
from rondel_workflows.steps.loop_progress import note_loop, reporting
from rondel_workflows.steps.optimizing import vetting
from rondel_workflows.steps.optimizing.method import Method, Standing
from rondel_workflows.steps.optimizing.racing import Racing
from rondel_workflows.steps.optimizing.sampling import Sampling
from rondel_workflows.steps.optimizing.tries import Trials, as_best, run_stage, score_of

_TRIES_REMEMBERED = 2000


async def run_optimize(visit: Visit) -> Ref:
    state = visit.frame.optimize = visit.frame.optimize or OptimizeState()
    assert visit.node.loop.optimize is not None
    with reporting(visit, state):
        if state.search is None:
            note_loop(visit, state)
            state.search = await _open(visit)
        search = state.search
        loop = _Loop(Trials(visit, state, search, visit.node.loop.optimize))
        while state.stop_reason is None and search.ended_by is None:
            await loop.until_the_budget_ends(loop.go_round())
        await loop.conclude()
        if search.ended_by:
            await visit.walker.ends_on_budget(visit.place, Failed(search.ended_by))
            state.stop_reason = "budget"
    return state.kept


async def _open(visit: Visit) -> Search:
    options, flows, given = visit.node.loop.optimize, visit.place.workbench, {}
    assert options is not None
    if flows and options.on_flows_files:
        given = {
            "checkout": flows.checkout,
            "parent": await commit_the_rest(visit.effects, visit.node, visit.place),
        }
    found = await run_stage(visit, visit.place, "start", visit.node.loop.opening_reads, **given)
    start = TryState(value=found["value"], identity=found["identity"], commit=found["commit"])
    start.diverged = visit.place.variables.diverged
    search = Search(start, start, found["checkout"], told=[SEQUENCE, []], seen={start.identity: "the start"})
    search.calls_models = search.is_noisy = options.measures_with == "models"
    if options.has_cases:
        search.tuning, search.held_out = CaseList(**found["tuning"]), CaseList(**found["held_out"])
    if given and is_on_the_branch(visit.place):
        search.flows_checkout = given["checkout"]
    if search.checkout and not given:
        await run_stage(visit, for_this_run(visit.place), "open", checkout=search.checkout)
    return search


class _Loop:
    def __init__(self, trials: Trials) -> None:
        self._trials, self._visit, self._state, self._search = (
            trials,
            trials.visit,
            trials.state,
            trials.search,
        )
        self._loop, self._options = trials.visit.node.loop, trials.options
        self._method: Method = (Racing if self._options.has_cases else Sampling)(trials)

    async def until_the_budget_ends(self, work: Awaitable[None]) -> None:
        try:
            await work
        except Failed as failed:
            if failed.stop_reason != "budget":
                raise
            self._search.ended_by = self._search.ended_by or failed.failure
            await self._visit.effects.keep_failures(self._visit.place.path)

    async def go_round(self) -> None:
        """Run one iteration, keep its best try, and decide whether to stop. Iteration 0 only measures the start."""
        state, search = self._state, self._search
        if search.phase != "check":
            if not state.iteration:
                await self._method.measure_start()
            await self._keep(await self._iterate() if state.iteration else search.start)
            search.phase = "check"
        vetting.require_that_measure_sees_files(self._trials)
        if search.spent and (self._loop.scored or not search.best.meets):
            raise Failed(search.spent)
        state.stop_reason = await self._reason_to_stop()
        if state.stop_reason is None:
            state.iteration += 1
            search.phase = "propose"
            search.tries = []
            note_loop(self._visit, state)

    async def conclude(self) -> None:
        """Compare the best with the start on new measurements, and say what that shows."""
        visit, state, search = self._visit, self._state, self._search
        if state.kept is not None:
            search.last = search.last or TryState(diverged=visit.place.variables.diverged)
            await self.until_the_budget_ends(self._method.compare_with_start(search.last))
            if standing := self._method.standing_after(search.last):
                gain = self._gain(search.best, standing)
                search.suspect = (
                    await run_stage(visit, for_this_run(self._trials.place), "claim", gain=gain)
                )["suspect"]
                self._show(gain)
        if search.checkout and not self._options.on_flows_files:
            await run_stage(visit, for_this_run(visit.place), "close")

    async def _iterate(self) -> TryState | None:
        search, count = self._search, self._options.candidates
        search.tries = search.tries or [TryState(self._state.iteration, n + 1) for n in range(count)]
        if search.phase == "propose":
            await self._for_each_try(count, self._propose)
            self._drop_repeats()
            search.phase = "measure"
        if search.phase == "measure":
            await self._for_each_try(self._method.tries_at_once(), self._measure)
            search.phase = "decide"
        if kept := await self._choose():
            return kept
        await self._within_budget(None, self._method.look_again())
        if (kept := await self._choose()) is None and not any(made.is_probed for made in search.tries):
            # One try that made no difference is probed, to find out whether any could.
            ties = (made for made in search.tries if vetting.needs_a_probe(self._trials, made))
            if tie := next(filter(self._method.scores_as_the_best_does, ties), None):
                await self._within_budget(None, vetting.probe(self._trials, self._method, tie))
        return kept

    async def _for_each_try(
        self, width: int, work: Callable[[TryState, Frame, Place], Awaitable[None]]
    ) -> None:
        async def lane(index: int, body: Frame, place: Place) -> None:
            made = self._search.tries[index]
            await self._within_budget(
                made, work(made, body, replace(place, path=try_at(place.path, index + 1)))
            )

        lanes = self._visit.frame.child = self._visit.frame.child or Frame()
        await in_lanes(
            replace(self._visit, frame=lanes, place=self._trials.place), len(self._search.tries), width, lane
        )
        self._visit.frame.child = None

    async def _within_budget(self, made: TryState | None, work: Awaitable[None]) -> None:
        """Await some work. If a budget runs out, note that, and drop only the try `made` that needed the work.

        The iteration goes on to its end, so that another try which was paid for can still be kept.
        """
        try:
            await work
        except Failed as failed:
            if failed.stop_reason != "budget":
                raise
            self._search.spent = failed.failure
            if made:
                made.reason = [word("The budget ran out.")]

    async def _propose(self, made: TryState, body: Frame, place: Place) -> None:
        search, variables = self._search, place.variables
        if body.child is None and body.index == 0:
            variables.names |= {"best": as_best(search.best), "candidate": made.candidate}
            variables.names |= {"idle": self._state.idle, "tries": search.told}
            variables.names |= (
                {"failures": self._method.failures()} if isinstance(self._method, Racing) else {}
            )
            variables.last = search.best.value
        await self._trials.propose(made, body, place)
        made.diverged = variables.diverged

    def _drop_repeats(self) -> None:
        search = self._search
        for made in (each for each in search.tries if not each.reason):
            if made.identity == search.best.identity:
                made.reason = [word("It changed nothing.")]
            elif made.identity in search.seen:
                made.reason = [
                    word(f"It repeats {search.seen[made.identity]}, so it was not measured again.")
                ]
            else:
                search.seen[made.identity] = f"try {made.iteration}.{made.candidate}"
        search.seen = dict(list(search.seen.items())[-_TRIES_REMEMBERED:])

    async def _measure(self, made: TryState, _: Frame, place: Place) -> None:
        if not made.reason:
            await self._method.measure(made, place)

    async def _choose(self) -> TryState | None:
        """Choose the try to keep: the one with the largest lead, among those that pass every further check.

        At most one is kept, since all the tries were made from the same best try.
        """
        hopeful = sorted(
            (made for made in self._search.tries if not made.reason),
            key=lambda made: -self._method.lead_of(made),
        )
        for position, made in enumerate(hopeful):
            await self._within_budget(made, self._vet(made))
            if not made.reason:
                await self._within_budget(None, self._method.adopt(made))
            if not made.reason:
                for other in hopeful[position + 1 :]:
                    other.reason = [word(f"Try {made.iteration}.{made.candidate} did as well or better.")]
                return made
        return None

    async def _vet(self, made: TryState) -> None:
        await self._method.settle(made)
        if not made.reason:
            await vetting.probe(self._trials, self._method, made)
        if not made.reason:
            await vetting.confirm(self._trials, made)

    async def _keep(self, kept: TryState | None) -> None:
        visit, state, search = self._visit, self._state, self._search
        best = kept or search.best
        gain = self._gain(best, self._method.standing_so_far(best) if best.iteration else Standing(False))
        found = await run_stage(
            visit,
            for_this_run(self._trials.place),
            "keep",
            tries=[SEQUENCE, [self._for_the_record(made, made is kept) for made in search.tries]],
            told=search.told,
            best=kept and gain | {"value": best.value, "commit": best.commit, "meets_require": best.meets},
            checkout=search.checkout,
            flows_checkout=search.flows_checkout,
        )
        if kept and best.iteration and self._options.on_flows_files and (bench := visit.place.workbench):
            bench.commit, bench.files = (
                (best.commit, None) if search.flows_checkout else (bench.commit, best.commit)
            )
        search.told, search.best, state.idle = found["told"], best, 0 if kept else state.idle + 1
        if kept:
            search.branch, search.bar, search.suspect = (
                found["branch"],
                score_of(best) if best.meets else None,
                found.get("suspect"),
            )
            search.gained += (
                self._trials.goal.gain(mean_of(best.own.scores), mean_of(best.rival.scores))
                if best.rival.scores
                else 0
            )
            self._show(gain)
        if state.iteration:
            visit.effects.notes.iterations.append(
                IterationNote(visit.place.path, state.iteration, best.value, score_of(best))
            )

    def _gain(self, best: TryState, standing: Standing) -> dict[str, Ref]:
        """What is recorded of the best, under the names of `Gain`."""
        start, claim = self._search.start, standing.claim
        gain: dict[str, Ref] = {
            "score": score_of(best),
            "start_score": score_of(start),
            "improved": standing.improved,
        }
        if claim and standing.held_out:
            gain["held_out"] = {"cases": standing.held_out, **vars(claim)}
        elif claim:
            gain |= vars(claim)
        return gain | {
            "iteration": best.iteration,
            "start_met_require": start.meets,
            "evidence": [JOINED, " ", standing.evidence],
            "suspect": self._search.suspect or (standing.suspect and word(standing.suspect)),
        }

    def _show(self, gain: dict[str, Ref]) -> None:
        state, search, best = self._state, self._search, self._search.best
        state.kept = {
            "value": best.value,
            **{name: gain[name] for name in ("score", "start_score", "improved")},
            "branch": search.branch,
        }
        state.kept |= {"held_out": gain.get("held_out")} if self._options.has_cases else {}
        state.kept |= {"suspect": search.suspect} if search.suspect else {}
        state.kept_iteration, state.kept_verdict = best.iteration or None, best.verdict
        state.kept_score = gain["score"] if best.iteration else None
        self._visit.walker.show(self._visit.node, self._visit.place, state.kept)

    def _for_the_record(self, made: TryState, is_kept: bool) -> Ref:
        has_cases = self._options.has_cases
        return {
            "candidate": made.candidate,
            "score": score_of(made),
            "samples": [SEQUENCE, [] if has_cases else made.own.scores],
            "cases": max(made.own.taken, made.afresh.taken) if has_cases else None,
            "kept": is_kept,
            "reason": [SEQUENCE, made.reason],
            "withheld": made.withheld,
            "commit": made.commit,
            "described": made.described,
        }

    async def _reason_to_stop(self) -> StopReason | None:
        state, loop, best = self._state, self._loop, self._search.best
        if best.meets and (not loop.scored or (loop.conditions and await self._has_reached_its_goal())):
            return "passed"
        if loop.patience is not None and state.idle >= loop.patience:
            return "stalled"
        if state.iteration >= loop.cap and len(self._search.seen) == 1 and best.meets:
            return "stalled"  # No try even came to be measured.
        if state.iteration >= loop.cap:
            return "finished" if best.meets and not loop.conditions else "max_iterations"
        return None

    async def _has_reached_its_goal(self) -> bool:
        best, around = self._search.best, self._trials.holding_back(self._trials.place)
        names = best.measured | {"best": as_best(best), "idle": self._state.idle}
        place = around.in_branch(Variables(names, last=best.value, diverged=around.variables.diverged))
        inline = InlineCheck(self._visit.node) if self._loop.conditions[0].kind == "check" else None
        verdict = await verdict_on(self._visit, inline, place, best.value, best.value, None)
        around.variables.diverged = place.variables.diverged
        return verdict.passed
