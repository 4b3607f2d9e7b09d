"""`optimize`: measure the start, then propose, measure and keep what beats the best."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace

from rondel_core.messages.endings import StopReason
from rondel_core.messages.progress import IterationNote
from rondel_core.messages.refs import SEQUENCE, Ref, word
from rondel_core.optimizing.keeping import Goal, mean_of
from rondel_core.optimizing.paths import try_at
from rondel_workflows.interpreter.interruptions import Failed
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import Frame, OptimizeState, Search, TryState, Variables
from rondel_workflows.interpreter.walker import InlineCheck, Visit
from rondel_workflows.steps.branch import commit_the_rest, for_this_run, is_on_the_branch
from rondel_workflows.steps.conditions import verdict_on
from rondel_workflows.steps.fan_out import in_lanes
from rondel_workflows.steps.loop_progress import goal_of, note_loop, reporting
from rondel_workflows.steps.tries import as_best, propose, run_stage, score_of, take_sample

_TRIES_REMEMBERED = 2000


async def run_optimize(visit: Visit) -> Ref:
    state = visit.frame.optimize = visit.frame.optimize or OptimizeState()
    with reporting(visit, state):
        if state.search is None:
            note_loop(visit, state)
            state.search = await _open(visit)
        loop = _Loop(visit, state, state.search)
        try:
            while state.stop_reason is None:
                await loop.go_round()
        except Failed as failed:
            if failed.stop_reason == "budget":
                await loop.close()
            await visit.walker.ends_on_budget(visit.place, failed)
            state.stop_reason = "budget"
        else:
            await loop.close()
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
    if given and is_on_the_branch(visit.place):
        search.flows_checkout = given["checkout"]
    if search.checkout and not given:
        await run_stage(visit, for_this_run(visit.place), "open", checkout=search.checkout)
    return search


class _Loop:
    def __init__(self, visit: Visit, state: OptimizeState, search: Search) -> None:
        self._visit, self._state, self._search, self._loop = visit, state, search, visit.node.loop
        assert self._loop.optimize is not None
        self._options = self._loop.optimize
        self._goal = goal_of(self._loop)

    @property
    def _place(self) -> Place:
        return self._visit.place.in_iteration(self._visit.node, self._state.iteration, self._loop.cap)

    async def go_round(self) -> None:
        """Run one iteration, keep its best try, and decide whether to stop. Iteration 0 only measures the
        start.
        """
        state, search = self._state, self._search
        kept = await self._iterate() if state.iteration else await self._measure_start()
        await self._keep(kept)
        if search.spent and (self._loop.scored or not search.best.meets):
            raise Failed(search.spent)
        state.stop_reason = await self._reason_to_stop()
        if state.stop_reason is None:
            state.iteration += 1
            search.phase = "propose"
            search.tries = []
            note_loop(self._visit, state)

    async def close(self) -> None:
        if self._search.checkout and not self._options.on_flows_files:
            await run_stage(self._visit, for_this_run(self._visit.place), "close")

    async def _measure_start(self) -> TryState:
        start = self._search.start
        while start.samples < self._options.samples and not start.reason:
            await take_sample(self._visit, self._search, start, self._place)
        return start

    async def _iterate(self) -> TryState | None:
        search, count = self._search, self._options.candidates
        search.tries = search.tries or [TryState(self._state.iteration, n + 1) for n in range(count)]
        if search.phase == "propose":
            await self._for_each_try(count, self._propose)
            self._drop_repeats()
            search.phase = "measure"
        if search.phase == "measure":
            # Tries that may be timed are measured one at a time, so that they do not slow each other down.
            one_at_a_time = self._options.in_repository or self._options.samples > 1 or self._place.workbench
            await self._for_each_try(1 if one_at_a_time else count, self._take_first_sample)
            search.phase = "decide"
        return await self._choose()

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
            replace(self._visit, frame=lanes, place=self._place), len(self._search.tries), width, lane
        )
        self._visit.frame.child = None

    async def _within_budget(self, made: TryState, work: Awaitable[None]) -> None:
        """Await a try's work. If a budget runs out, note that and drop only this try.

        The iteration goes on to its end, so that another try which was paid for can still be kept.
        """
        try:
            await work
        except Failed as failed:
            if failed.stop_reason != "budget":
                raise
            self._search.spent, made.reason = failed.failure, [word("The budget ran out.")]

    async def _propose(self, made: TryState, body: Frame, place: Place) -> None:
        search, variables = self._search, place.variables
        if body.child is None and body.index == 0:
            variables.names |= {"best": as_best(search.best), "candidate": made.candidate}
            variables.names |= {"idle": self._state.idle, "tries": search.told}
            variables.last = search.best.value
        await propose(self._visit, search, made, body, place)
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

    async def _take_first_sample(self, made: TryState, _: Frame, place: Place) -> None:
        if made.reason:
            return
        await take_sample(self._visit, self._search, made, place)
        if not made.reason and (bar := self._search.bar) is not None:
            # If more samples will follow, the first only has to beat the bar, and not by `min_gain`.
            goal = self._goal if self._options.samples == 1 else Goal(self._loop.minimizes)
            made.reason = _in_words(goal.why_not(made.scores, [bar]))

    async def _choose(self) -> TryState | None:
        """Choose the try to keep: the one with the best first score, among those that further samples
        confirm.

        At most one is kept, since all the tries were made from the same best try.
        """
        hopeful = [made for made in self._search.tries if not made.reason]
        hopeful.sort(key=lambda made: -self._goal.gain(made.scores[0], 0) if made.scores else 0)
        for position, made in enumerate(hopeful):
            if self._options.samples > 1:
                await self._within_budget(made, self._confirm(made))
            if not made.reason:
                for other in hopeful[position + 1 :]:
                    other.reason = [word(f"Try {made.iteration}.{made.candidate} did as well or better.")]
                return made
        return None

    async def _confirm(self, made: TryState) -> None:
        """Take the try's remaining samples, and give it a `reason` if it does not beat the best try.

        Samples of the two alternate, so that a machine that slows down affects both.
        """
        search, place = self._search, replace(self._place, path=try_at(self._place.path, made.candidate))
        has_rival = search.bar is not None
        while not made.reason:
            is_bests_turn = has_rival and len(made.best_scores) < made.samples
            if made.samples == self._options.samples and not is_bests_turn:
                break
            await take_sample(self._visit, search, made, place, of_best=is_bests_turn)
        if has_rival and not made.reason:
            made.reason = _in_words(self._goal.why_not(made.scores, made.best_scores))
            search.bar = mean_of(made.best_scores)

    async def _keep(self, kept: TryState | None) -> None:
        visit, state, search = self._visit, self._state, self._search
        best, start = kept or search.best, search.start
        result = {"value": best.value, "score": score_of(best), "start_score": score_of(start)}
        result["improved"] = best.iteration > 0
        found = await run_stage(
            visit,
            for_this_run(self._place),
            "keep",
            tries=[SEQUENCE, [_for_the_record(made, made is kept) for made in search.tries]],
            told=search.told,
            best=kept and result | {"commit": best.commit, "meets_require": best.meets},
            checkout=search.checkout,
            flows_checkout=search.flows_checkout,
        )
        if kept and best.iteration and self._options.on_flows_files and (bench := visit.place.workbench):
            bench.commit, bench.files = (
                (best.commit, None) if search.flows_checkout else (bench.commit, best.commit)
            )
        search.told, search.best, state.idle = found["told"], best, 0 if kept else state.idle + 1
        if kept:
            search.branch, search.bar = found["branch"], score_of(best) if best.meets else None
        state.kept, state.kept_iteration = result | {"branch": search.branch}, best.iteration or None
        state.kept_score, state.kept_verdict = score_of(best) if best.iteration else None, best.verdict
        if state.iteration:
            note = IterationNote(visit.place.path, state.iteration, best.value, score_of(best))
            visit.effects.notes.iterations.append(note)
        visit.walker.show(visit.node, visit.place, state.kept)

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
        best, around = self._search.best, self._place
        names = best.measured | {"best": as_best(best), "idle": self._state.idle}
        place = around.in_branch(Variables(names, last=best.value, diverged=around.variables.diverged))
        inline = InlineCheck(self._visit.node) if self._loop.conditions[0].kind == "check" else None
        verdict = await verdict_on(self._visit, inline, place, best.value, best.value, None)
        around.variables.diverged = place.variables.diverged
        return verdict.passed


def _in_words(reason: str | None) -> list[Ref]:
    return [word(reason)] if reason else []


def _for_the_record(made: TryState, is_kept: bool) -> Ref:
    return {
        "candidate": made.candidate,
        "score": score_of(made),
        "samples": [SEQUENCE, made.scores],
        "kept": is_kept,
        "reason": [SEQUENCE, made.reason],
        "commit": made.commit,
        "described": made.described,
    }
