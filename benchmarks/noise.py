"""A seeded simulation of `optimize` on a noisy timing, and on labelled cases. It calls the product's own rules.

A world is what a flow would measure. Each draw depends only on the seed, on what is measured and on how often that
has been measured, so the engine meets the same world. Tests in `tests/optimize` show that the two agree.
"""

from __future__ import annotations

import hashlib
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import NormalDist, fmean

from rondel_core.differences import mean_of
from rondel_core.optimizing import keeping
from rondel_core.optimizing.cases import next_block, split_cases
from rondel_core.optimizing.keeping import Claim, Goal
from rondel_core.optimizing.reserves import MARGIN

START = "0"
RUNS, TRIES, CASES, CALLS = 400, 20, 200, 4000
_DIFFICULTY = NormalDist(0, 3)
_ALL_DIFFICULTIES = [_DIFFICULTY.inv_cdf((place + 0.5) / 400) for place in range(400)]


@dataclass
class Outcome:
    kept: list[str] = field(default_factory=list)
    """A try is named by the iterations that made it and those before it, as in `0.3.7`."""
    claim: Claim | None = None

    @property
    def best(self) -> str:
        return self.kept[-1] if self.kept else START

    @property
    def claims(self) -> bool:
        return bool(self.claim and self.claim.is_shown)


@dataclass
class Timings:
    seed: int
    gain: float = 0
    """The share by which each try is truly faster than the best that it was made from."""
    slows_after: float = math.inf
    """After this many samples, the machine is 1.5 times slower."""
    taken: int = 0

    def sample(self, name: str) -> float:
        self.taken += 1
        true = 100 * (1 - self.gain) ** name.count(".") * (1.5 if self.taken > self.slows_after else 1)
        return true * random.Random(f"{self.seed} {self.taken}").gauss(1, 0.05)


def optimize_timings(world: Timings, tries: int = TRIES) -> Outcome:
    goal, outcome, expected = Goal(minimizes=True), Outcome(), 0.0
    bar = mean_of([world.sample(START) for _ in range(keeping.SAMPLES_TO_SEE_NOISE)])
    for iteration in range(1, tries + 1):
        name = f"{outcome.best}.{iteration}"
        ours, theirs = [world.sample(name)], []
        if keeping.rule_on_first_sample(goal, ours[0], bar, is_the_only_one=False).drop:
            theirs.append(bar := world.sample(outcome.best))
            if keeping.rule_on_first_sample(goal, ours[0], bar, is_the_only_one=False).drop:
                continue
        while (ruling := keeping.rule_on_samples(goal, ours, theirs, fixed=None, noisy=True)).is_open:
            _sample_one_of(world, (name, ours), (outcome.best, theirs))
        bar = mean_of(ours if ruling.keep else theirs)
        if ruling.keep:
            outcome.kept.append(name)
            expected += goal.gain(mean_of(ours), mean_of(theirs))
    if outcome.kept:
        ours, theirs = [], []
        while not keeping.has_enough_for_a_claim(goal, ours, theirs, expected=expected, fixed=None):
            _sample_one_of(world, (outcome.best, ours), (START, theirs))
        outcome.claim = keeping.claim_from_samples(goal, ours, theirs, fixed=None)
    return outcome


def _sample_one_of(world: Timings, ours: tuple[str, list[float]], theirs: tuple[str, list[float]]) -> None:
    name, scores = theirs if keeping.is_rivals_turn(len(ours[1]), len(theirs[1])) else ours
    scores.append(world.sample(name))


@dataclass
class Labelled:
    """A prompt has an ability and a case a difficulty, both on the logit scale. An edit adds to the ability."""

    seed: int
    edits_matter: bool = True
    asked: Counter[tuple[str, str]] = field(default_factory=Counter)
    calls: int = 0
    _known: dict[str, float] = field(default_factory=dict)

    @property
    def cases(self) -> list[str]:
        return [f"case {self.seed}-{number}" for number in range(CASES)]

    def ability(self, name: str) -> float:
        if name == START or not self.edits_matter:
            return 1
        if name not in self._known:
            before, _, iteration = name.rpartition(".")
            self._known[name] = self.ability(before) + self._drawn(f"edit {iteration}", -0.25, 0.55)
        return self._known[name]

    def is_right(self, name: str, case: str) -> bool:
        self.asked[name, case] += 1
        self.calls += 1
        luck = (
            int.from_bytes(hashlib.blake2s(f"{name} {case} {self.asked[name, case]}".encode()).digest())
            / 2**256
        )
        return luck < _chance_right(self.ability(name), self._drawn(case, 0, 3))

    def true_gain(self, name: str, over: str = START) -> float:
        """The gain over all the cases that there could be."""
        better, worse = self.ability(name), self.ability(over)
        return fmean(_chance_right(better, each) - _chance_right(worse, each) for each in _ALL_DIFFICULTIES)

    def _drawn(self, what: str, mean: float, deviation: float) -> float:
        if what not in self._known:
            self._known[what] = random.Random(f"{self.seed} {what}").gauss(mean, deviation)
        return self._known[what]


def _chance_right(ability: float, difficulty: float) -> float:
    return 1 / (1 + math.exp(difficulty - ability))


class _OutOfCallsError(Exception):
    pass


def optimize_cases(world: Labelled, calls: int = CALLS) -> Outcome:
    goal, outcome, split = Goal(), Outcome(), split_cases(world.cases, 0.3)
    count, for_the_search = len(split.tuning), calls - math.ceil(2 * len(split.held_out) * MARGIN)

    def pay() -> None:
        if world.calls >= for_the_search:
            raise _OutOfCallsError

    def measure(name: str, indexes: list[int] | range) -> list[float]:
        return [pay() or float(world.is_right(name, split.tuning[index])) for index in indexes]

    try:
        best = measure(START, range(count))
        for iteration in range(1, calls):
            pay()
            world.calls += 1  # The proposer's own call.
            name, ours, theirs, ruling = f"{outcome.best}.{iteration}", [], [], keeping.Ruling()
            while ruling.is_open:
                block = next_block(count, len(ours), iteration)
                ours, theirs = ours + measure(name, block), theirs + [best[index] for index in block]
                ruling = keeping.rule_on_cases(goal, ours, theirs, count)
            if ruling.keep:
                outcome.kept.append(name)
                best = measure(name, range(count))
    except _OutOfCallsError:
        pass
    if outcome.kept:
        sides = (
            [float(world.is_right(name, case)) for case in split.held_out] for name in (outcome.best, START)
        )
        outcome.claim = keeping.claim_from_cases(goal, *sides)
    return outcome


def keep_if_better(world: Labelled, held_out: float = 0) -> Outcome:
    """Measure each try once on every case, and keep it if its mean is higher."""
    outcome, cases = Outcome(), split_cases(world.cases, held_out).tuning
    best = fmean(world.is_right(START, case) for case in cases)
    for iteration in range(1, (CALLS - len(cases)) // (len(cases) + 1) + 1):
        name = f"{outcome.best}.{iteration}"
        if (score := fmean(world.is_right(name, case) for case in cases)) > best:
            best = score
            outcome.kept.append(name)
    return outcome


def on_timings(runs: int, *, slows: bool) -> dict[str, float]:
    def worlds(gain: float) -> list[Timings]:
        return [
            Timings(seed, gain, random.Random(seed).randrange(3, 70) if slows else math.inf)
            for seed in range(runs)
        ]

    useless_worlds = worlds(0)
    useless, real = ([optimize_timings(world) for world in some] for some in (useless_worlds, worlds(0.1)))
    return {
        "runs that claim a gain when no try matters": fmean(each.claims for each in useless),
        "useless tries kept": fmean(len(each.kept) for each in useless) / TRIES,
        "tries with a true gain of 10% kept": fmean(len(each.kept) for each in real) / TRIES,
        "samples for each useless try": fmean(world.taken for world in useless_worlds) / TRIES,
    }


def on_cases(runs: int, rule: Callable[[Labelled], Outcome]) -> dict[str, float]:
    races = rule is optimize_cases
    real = [(world, rule(world)) for world in map(Labelled, range(runs))]
    useless = [rule(Labelled(seed, edits_matter=False)) for seed in range(runs)]
    kept = [world.true_gain(name, name.rpartition(".")[0]) for world, each in real for name in each.kept]
    figures = {
        "true gain": fmean(world.true_gain(each.best) for world, each in real),
        "kept tries that were no gain": fmean(gain <= 0 for gain in kept),
        "runs that claim a gain when no edit matters": fmean(
            each.claims if races else bool(each.kept) for each in useless
        ),
    }
    if races:
        claims = [(world.true_gain(each.best), each.claim) for world, each in real if each.claim]
        figures["intervals that cover the true gain"] = fmean(
            claim.low <= true <= claim.high for true, claim in claims
        )
        figures["runs that claim a gain when edits matter"] = fmean(each.claims for _, each in real)
    return figures


def simulate(_: object) -> None:
    """`optimize` on a timing with 5% noise, and on 200 cases with 4,000 calls; shares over 400 seeded runs"""
    for title, figures in (
        ("a steady machine", on_timings(RUNS, slows=False)),
        ("a machine that slows down", on_timings(RUNS, slows=True)),
        ("cases, raced", on_cases(RUNS, optimize_cases)),
        ("cases, keep if better", on_cases(RUNS, keep_if_better)),
        (
            "cases, keep if better, on as few as the race has",
            on_cases(RUNS, partial(keep_if_better, held_out=0.3)),
        ),
    ):
        print(f"  {title}")
        for name, figure in figures.items():
            print(f"    {name}: {figure:.1f}" if name.startswith("samples") else f"    {name}: {figure:.1%}")
