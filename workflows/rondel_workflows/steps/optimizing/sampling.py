"""Comparing tries by samples: runs of `measure` on a try and on the best, in turn."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from rondel_core.differences import mean_of
from rondel_core.messages.refs import word
from rondel_core.messages.verdict import combine
from rondel_core.optimizing import keeping
from rondel_core.optimizing.doubts import ON_ITS_OWN_ITEMS
from rondel_core.optimizing.keeping import Ruling
from rondel_core.optimizing.paths import last_comparison_of, part_at
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import Frame, Reading, Series, TryState
from rondel_workflows.steps.optimizing.method import NOT_COMPARED, Method, Standing
from rondel_workflows.steps.optimizing.tries import in_words, score_of


class Sampling(Method):
    async def measure_start(self) -> None:
        """It counts as failing `require` only if it does so twice. Otherwise any try would seem to mend a flaky test."""
        start, wanted = self._search.start, self._options.samples or keeping.SAMPLES_TO_SEE_NOISE
        while start.own.taken < (wanted if start.meets else min(wanted, 2)):
            has_met = start.meets
            await self._sample_own(start, self._trials.place)
            start.meets |= has_met
            start.reason = [] if start.meets else start.reason

    def tries_at_once(self) -> int:
        options, may_be_timed = self._options, self._options.samples != 1 and not self._search.calls_models
        return (
            1 if may_be_timed or options.in_repository or self._trials.place.workbench else options.candidates
        )

    async def measure(self, made: TryState, place: Place) -> None:
        await self._sample_own(made, place)
        if not made.reason and self._search.bar is not None:
            self._rule_on_first_sample(made)
            made.is_behind = bool(made.reason) and self._options.rechecks_best

    def lead_of(self, made: TryState) -> float:
        return self._goal.gain(made.own.scores[0], 0) if made.own.scores else 0

    async def settle(self, made: TryState) -> None:
        search, fixed, place = self._search, self._options.samples, self._trials.place_of(made)
        while not (made.reason or made.is_ahead):
            if search.bar is None:
                ruling = Ruling(keep=made.own.taken >= (fixed or 2))
            else:
                ruling = keeping.rule_on_samples(
                    self._goal, made.own.scores, made.rival.scores, fixed=fixed, noisy=search.is_noisy
                )
            made.is_ahead, made.reason = ruling.keep, in_words(ruling.drop)
            in_fixed_order = bool(fixed) or not search.is_noisy
            if not ruling.is_open:
                search.bar = mean_of(made.rival.scores) if made.rival.scores else search.bar
            elif search.bar is not None and keeping.is_rivals_turn(
                made.own.taken, made.rival.taken, in_fixed_order=in_fixed_order
            ):
                await self._sample_best(made, place)
            else:
                await self._sample_own(made, place)

    async def look_again(self) -> None:
        """The machine may have slowed down since the best was measured, so hold the losers against a new sample."""
        search = self._search
        if not (behind := [made for made in search.tries if made.is_behind]):
            return
        if not any(made.rival.taken for made in search.tries):
            leader = max(behind, key=self.lead_of)
            await self._sample_best(leader, self._trials.place_of(leader))
            search.bar = leader.rival.scores[0] if leader.rival.scores else search.bar
        for made in behind:
            made.is_behind = False
            if not made.rival.fault:
                self._rule_on_first_sample(made)

    def scores_as_the_best_does(self, made: TryState) -> bool:
        search = self._search
        if not (made.meets and made.own.scores) or search.bar is None:
            return False
        # Until `measure` has seen some file, a score within the noise is reason enough to find out if it can.
        noise = [] if search.noticed else search.start.own.scores
        return keeping.is_within_noise(mean_of(made.own.scores), search.bar, noise)

    async def notices(self, made: TryState, spoiled: TryState) -> bool:
        search, place = self._search, self._trials.place_of(made)
        if not made.spoiled.taken:
            reading = await self._sample(made, spoiled, made.spoiled, place, "probe")
            made.spoiled.has_failed_step = bool(reading.reason or reading.has_failed_step)
        noise = max(made.rival.scores, search.start.own.scores, key=len)
        if made.spoiled.has_failed_step or not all(
            keeping.is_within_noise(score, mean_of(made.own.scores), noise) for score in made.spoiled.scores
        ):
            return True
        if not made.is_ahead or (search.is_noisy and search.best.meets):
            return False
        # A spoiled file passes a check such as "no TODO is left". So see whether the best still does as it did.
        again = await self._sample(made, search.best, made.rival, place, "best")
        return again.score == score_of(search.best) if search.best.meets else bool(again.reason)

    def standing_so_far(self, best: TryState) -> Standing:
        options = self._options
        if not self._search.start.meets:
            return Standing(True, [word("`require` did not hold for the start.")])
        if options.measures_with == "expressions":
            return Standing(True, [word("An expression gives the score, so it has no noise.")])
        if options.samples == 1:
            return Standing(True, [word("It rests on one sample of each, so noise could be all of it.")])
        if self._search.is_noisy:
            return Standing(False, [NOT_COMPARED])
        return Standing(True, [word("The measure gave the same score each time that it was repeated.")])

    async def compare_with_start(self, last: TryState) -> None:
        search, best, fixed = self._search, self._search.best, self._options.samples
        if not (best.iteration and search.start.meets) or fixed == 1:
            return
        place = replace(
            self._trials.place,
            path=last_comparison_of(self._trials.visit.place.path, best.iteration, best.candidate),
        )
        ours, theirs = last.own, last.rival
        while not (ours.fault or theirs.fault):
            # A coarse clock can repeat itself by luck, so even a measure that has shown no noise is taken once more.
            if not search.is_noisy and ours.taken:
                return
            if keeping.has_enough_for_a_claim(
                self._goal, ours.scores, theirs.scores, expected=search.gained, fixed=fixed
            ):
                return
            if keeping.is_rivals_turn(ours.taken, theirs.taken):
                await self._sample(last, search.start, theirs, place, "sample")
            else:
                await self._sample(last, best, ours, place, "best")
                search.is_noisy |= keeping.is_noisy([*best.own.scores, *ours.scores])

    def standing_after(self, last: TryState) -> Standing | None:
        search, fixed = self._search, self._options.samples
        if fault := last.own.fault or last.rival.fault:
            who = "best" if last.own.fault else "start"
            return Standing(
                False, [word(f"In the last comparison, the {who} could not be measured again."), fault]
            )
        if not (search.best.iteration and search.start.meets) or fixed == 1:
            return None
        if not search.is_noisy:
            count = search.best.own.taken + last.own.taken
            return Standing(True, [word(f"No noise showed: the best got the same score in {count} samples.")])
        if (count := min(last.own.taken, last.rival.taken)) < 2:
            return Standing(False, [NOT_COMPARED])
        claim = keeping.claim_from_samples(
            self._goal, last.own.scores[:count], last.rival.scores[:count], fixed=fixed
        )
        evidence = word(f"It rests on {count} new samples each of the best and the start, taken in turn.")
        return Standing(
            claim.is_shown,
            [evidence],
            claim,
            suspect=ON_ITS_OWN_ITEMS if self._options.has_own_items else None,
        )

    def _rule_on_first_sample(self, made: TryState) -> None:
        assert self._search.bar is not None
        ruling = keeping.rule_on_first_sample(
            self._goal, made.own.scores[0], self._search.bar, is_the_only_one=self._options.samples == 1
        )
        made.is_ahead, made.reason = ruling.keep, in_words(ruling.drop)

    async def _sample_own(self, made: TryState, place: Place) -> None:
        reading = await self._sample(made, made, made.own, place, "sample")
        made.measured, made.meets, made.cost = reading.measured, not reading.reason, reading.cost
        made.reason, made.slowest = [] if made.meets else [reading.reason], max(made.slowest, reading.slowest)
        made.verdict = combine(made.verdict, reading.verdict)
        self._search.is_noisy |= keeping.is_noisy(made.own.scores)

    async def _sample_best(self, made: TryState, place: Place) -> None:
        best = self._search.best
        if (await self._sample(made, best, made.rival, place, "best")).reason:
            made.reason = [word("The best could not be measured again beside it."), made.rival.fault]
        self._search.is_noisy |= keeping.is_noisy([*best.own.scores, *made.rival.scores])

    async def _sample(
        self,
        made: TryState,
        subject: TryState,
        series: Series,
        around: Place,
        kind: Literal["sample", "best", "probe"],
    ) -> Reading:
        """Measure `subject` once, on behalf of the try `made`, and add the result to `series`."""
        trials, frame = self._trials, series.frame or Frame()
        series.frame, place = (
            frame,
            trials.branch_of(made, frame, around, part_at(around.path, kind, series.taken + 1)),
        )
        trials.prepare(frame, subject, place.path)
        try:
            reading = await trials.measure(frame, place)
        finally:
            trials.rejoin(made, place, around)
        series.frame, series.taken, series.fault = None, series.taken + 1, series.fault or reading.reason
        if reading.score is not None and (subject is made or not reading.reason):
            series.scores.append(reading.score)
        return reading
