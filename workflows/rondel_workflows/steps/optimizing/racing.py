"""Comparing tries on cases: a race against the best, block by block, and a last comparison on those held out."""

from __future__ import annotations

from dataclasses import replace
from itertools import count as counting

from rondel_core.address import Address
from rondel_core.differences import mean_of
from rondel_core.messages.endings import Failure
from rondel_core.messages.refs import ITEM, JOINED, SEQUENCE, Ref, word
from rondel_core.messages.verdict import combine
from rondel_core.optimizing import keeping
from rondel_core.optimizing.cases import next_block
from rondel_core.optimizing.doubts import ON_ITS_OWN_ITEMS
from rondel_core.optimizing.keeping import Claim, Ruling
from rondel_core.optimizing.paths import last_comparison_of, part_at
from rondel_core.optimizing.reserves import mean_cost
from rondel_core.text import counted
from rondel_workflows.interpreter.interruptions import Failed
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import CaseList, Frame, Reading, Series, TryState
from rondel_workflows.steps.lanes import in_lanes
from rondel_workflows.steps.optimizing.method import NOT_COMPARED, Method, Standing
from rondel_workflows.steps.optimizing.tries import in_words

_WORST_REMEMBERED, _FAILURES_SHOWN = 20, 5


class Racing(Method):
    async def measure_start(self) -> None:
        search, start, place = self._search, self._search.start, self._trials.place
        while start.own.taken < search.tuning.count:
            await self._measure_block(start, start, start.own, place)
            if start.own.unscored and not search.is_boolean:
                advice = word("Give every case a score, as with `on_error: continue` and `?? 0`.")
                message = [
                    JOINED,
                    " ",
                    [word("The start cannot be measured, so no try was made."), start.own.fault, advice],
                ]
                raise Failed(
                    Failure("START_NOT_MEASURED", message, self._trials.visit.node.label, place.path, "never")
                )
        if self._options.measures_with == "commands" and not (search.is_noisy or start.rival.taken):
            await self._measure_block(
                start, start, start.rival, replace(place, path=part_at(place.path, "best"))
            )
            search.is_noisy |= any(
                self._goal.gains(start.rival.scores, start.own.scores[: start.rival.taken])
            )
        start.by_case, start.meets, start.afresh.worst = (
            start.own.scores,
            not start.own.fault,
            start.own.worst,
        )

    def failures(self) -> Ref:
        """Some of the best's worst cases. Each iteration shows the next few, so a hard case cannot block the rest."""
        best, goal = self._search.best, self._goal
        top = (
            float(not goal.minimizes)
            if self._search.is_boolean
            else max(best.by_case, key=lambda score: goal.gain(score, 0))
        )
        worst = [case for score, case in best.afresh.worst if goal.gain(score, top) < 0]
        worst = worst or ([] if self._search.is_boolean else [case for _, case in best.afresh.worst])
        first = self._trials.state.idle * _FAILURES_SHOWN % (len(worst) or 1)
        return [SEQUENCE, (worst[first:] + worst[:first])[:_FAILURES_SHOWN]]

    def tries_at_once(self) -> int:
        shares_copies = self._options.in_repository or self._trials.place.workbench
        return 1 if shares_copies or self._drifts() else self._options.candidates

    async def measure(self, made: TryState, place: Place) -> None:
        search, own, rival = self._search, made.own, made.rival
        while not (made.reason or made.is_ahead):
            if own.taken == rival.taken:
                await self._measure_block(made, made, own, place)
            if own.fault:
                made.reason = [own.fault]
                return
            if self._drifts():
                await self._measure_block(
                    made, search.best, rival, replace(place, path=part_at(place.path, "best"))
                )
            else:
                rival.scores += [search.best.by_case[index] for index in self._next_block(made, rival)]
                rival.taken = own.taken
            ruling = self._rule_on(made)
            made.meets, made.is_ahead, made.reason = True, ruling.keep, in_words(ruling.drop)

    def _rule_on(self, made: TryState) -> Ruling:
        total = self._search.tuning.count
        if not self._search.best.meets:
            return Ruling(keep=made.own.taken == total)
        if made.rival.unscored and not self._search.is_boolean:
            return Ruling(drop="The best could not be measured again beside it.")
        return keeping.rule_on_cases(self._goal, made.own.scores, made.rival.scores, total)

    def lead_of(self, made: TryState) -> float:
        return mean_of(self._goal.gains(made.own.scores, made.rival.scores))

    async def settle(self, made: TryState) -> None:
        """Its race has settled it."""

    def scores_as_the_best_does(self, made: TryState) -> bool:
        if not made.meets or made.own.fault or made.own.taken != made.rival.taken:
            return False
        is_noisy = self._search.is_noisy and not self._search.noticed
        return keeping.are_within_noise(made.own.scores, made.rival.scores, noisy=is_noisy)

    async def notices(self, made: TryState, spoiled: TryState) -> bool:
        place, series = self._trials.place_of(made), made.spoiled
        await self._measure_block(made, spoiled, series, replace(place, path=part_at(place.path, "probe")))
        is_alike = keeping.are_within_noise(
            series.scores, made.own.scores[: series.taken], noisy=self._search.is_noisy
        )
        return bool(series.fault or series.has_failed_step or not is_alike)

    async def adopt(self, made: TryState) -> None:
        """Measure a new best on every case. Luck helped it to win, so the scores of its race are used only if
        luck cannot have, or if it will be measured again beside each try.
        """
        search, place, afresh = self._search, self._trials.place_of(made), made.afresh
        if not made.by_case:
            made.by_case = list(search.best.by_case)
            self._note_by_case(made, made.own)
            if not search.is_noisy or self._drifts():
                afresh.taken, afresh.scores, afresh.worst = (
                    made.own.taken,
                    list(made.own.scores),
                    made.own.worst,
                )
        while afresh.taken < search.tuning.count and not made.reason:
            await self._measure_block(made, made, afresh, replace(place, path=part_at(place.path, "afresh")))
            self._note_by_case(made, afresh)
            made.reason = [afresh.fault] if afresh.fault else []

    def _note_by_case(self, made: TryState, series: Series) -> None:
        total = self._search.tuning.count
        for index, score in enumerate(series.scores, next_block(total, 0, made.iteration)[0]):
            made.by_case[index % total] = score

    def standing_so_far(self, best: TryState) -> Standing:
        return Standing(False, [NOT_COMPARED])

    async def compare_with_start(self, last: TryState) -> None:
        search, cases = (
            self._search,
            self._search.held_out if self._search.held_out.count else self._search.tuning,
        )
        # With no try kept there is nothing to compare, but the start's own held-out score is still worth having.
        sides = [(search.best, last.own), (search.start, last.rival)][0 if search.best.iteration else 1 :]
        while (search.best.iteration or search.held_out.count) and min(
            series.taken for _, series in sides
        ) < cases.count:
            subject, series = min(sides, key=lambda side: side[1].taken)
            path = last_comparison_of(self._trials.visit.place.path, subject.iteration, subject.candidate)
            # A fork may reuse one side's scores while it measures the other, unless they can drift with time.
            made = last if self._drifts() else subject
            await self._measure_block(made, subject, series, replace(self._trials.place, path=path), cases)

    def standing_after(self, last: TryState) -> Standing | None:
        search, is_held_out = self._search, self._search.held_out.count > 0
        ours, theirs = last.own if search.best.iteration else last.rival, last.rival
        left_out = set() if search.is_boolean else {*ours.unscored, *theirs.unscored}
        pairs = [
            pair
            for place, pair in enumerate(zip(ours.scores, theirs.scores, strict=False))
            if place not in left_out
        ]
        if len(pairs) < 2:
            return (
                Standing(False, [NOT_COMPARED, ours.fault or theirs.fault]) if search.best.iteration else None
            )
        best, start = zip(*pairs, strict=True)
        if not search.best.iteration:
            return Standing(False, [], Claim(mean_of(start), mean_of(start), 0, 0), len(pairs))
        claim = keeping.claim_from_cases(self._goal, best, start)
        cases = (
            f"{len(pairs):,} held-out cases, which the proposer never saw"
            if is_held_out
            else f"a new measure of {len(pairs):,} cases"
        )
        evidence = [word(f"It rests on {cases}.")]
        if ours.unscored or theirs.unscored:
            fate = "count as wrong" if search.is_boolean else "are left out"
            counts = f"{counted(len(ours.unscored), 'case')} and the start on {len(theirs.unscored)}"
            evidence.append(word(f"The best got no score on {counts}, which {fate}."))
        if ours.fault:
            evidence += [word("No gain is claimed, since the best failed a case."), ours.fault]
        return Standing(
            claim.is_shown and not ours.fault,
            evidence,
            claim,
            len(pairs) * is_held_out,
            None if is_held_out else ON_ITS_OWN_ITEMS,
        )

    def _drifts(self) -> bool:
        """Whether the scores may be timings, which can be compared only if they were taken side by side."""
        search = self._search
        return search.is_noisy and not (search.calls_models or search.is_boolean)

    def _next_block(self, made: TryState, series: Series) -> list[int]:
        return next_block(self._search.tuning.count, series.taken, made.iteration)

    async def _measure_block(
        self, made: TryState, subject: TryState, series: Series, around: Place, cases: CaseList | None = None
    ) -> None:
        """Measure `subject` on its next block of cases, on behalf of the try `made`, and add the results to `series`."""
        trials, lanes = self._trials, series.frame or Frame()
        indexes = next_block(cases.count, series.taken) if cases else self._next_block(made, series)
        of_cases = [[ITEM, (cases or self._search.tuning).key, index] for index in indexes]
        series.frame, place = lanes, trials.branch_of(made, lanes, around, around.path)

        async def measure_case(position: int, frame: Frame, inside: Place) -> None:
            path: Address = part_at(around.path, "case", indexes[position] + 1)
            in_use = {each.workbench.lane for each in lanes.open.values() if each.workbench}
            trials.prepare(
                frame,
                subject,
                path,
                lane=next(n for n in counting() if n not in in_use),
                case=of_cases[position],
            )
            series.block[position] = await trials.measure(frame, replace(inside, path=path))

        try:
            await in_lanes(
                replace(trials.visit, frame=lanes, place=place),
                len(indexes),
                self._options.cases_at_once,
                measure_case,
                are_free=trials.visit.node.loop.has_free_items,
            )
        finally:
            trials.rejoin(made, place, around)
        readings = [series.block[position] for position in range(len(indexes))]
        series.frame, series.block = None, {}
        self._search.is_boolean |= any(reading.is_boolean for reading in readings)
        for case, reading in zip(of_cases, readings, strict=True):
            self._add(series, case, reading)
        if subject is made and not cases:
            made.cost = mean_cost([reading.cost for reading in readings])
            made.slowest = max(made.slowest, *(reading.slowest for reading in readings))
            made.verdict = combine(made.verdict, *(reading.verdict for reading in readings))

    def _add(self, series: Series, case: Ref, reading: Reading) -> None:
        """A case with no score counts as wrong if scores are true or false. Otherwise it is a fault of the try."""
        score = float(self._goal.minimizes) if reading.score is None else reading.score
        if reading.score is None:
            series.unscored.append(series.taken)
        if not (self._search.is_boolean and reading.only_lacks_score):
            series.fault = series.fault or reading.reason
        series.taken, series.has_failed_step = (
            series.taken + 1,
            series.has_failed_step or reading.has_failed_step,
        )
        series.scores.append(score)
        shown = {"case": case, "score": score, **reading.measured} | (
            {"error": reading.reason} if reading.reason else {}
        )
        series.worst = sorted([*series.worst, (score, shown)], key=lambda each: self._goal.gain(each[0], 0))[
            :_WORST_REMEMBERED
        ]
