"""What each further iteration of a loop gained and cost, across a flow's runs."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from rondel_client.models import IterationStats, LoopStats
from rondel_core.units import from_picodollars
from rondel_store import Transaction
from rondel_store.billing import ledger
from rondel_store.runs import progress, runs
from rondel_store.runs.runs import Filter

_TOLERATED_LOSS = 0.05


@dataclass
class _Tally:
    reached: int = 0
    passed: int = 0
    gain: float = 0
    scored: int = 0
    """How many loops reached this iteration with an earlier score, against which a gain can be measured."""
    usd: int = 0
    unpriced: bool = False


def stats_of(tx: Transaction, only: Filter) -> list[LoopStats]:
    """Return statistics by iteration for each loop of the runs that fit the filter.

    Forks are left out, because their early iterations repeat those of the original run. Loops that were cut
    short, and `for_each` loops, are left out too.
    """
    tallies: dict[tuple[str, str], dict[int, _Tally]] = defaultdict(lambda: defaultdict(_Tally))
    for run in (run for run in runs.every(tx, only) if run.forked_from is None):
        counted_loops = {}
        cut_short = (None, "failed", "cancelled", "budget" if run.stop_reason == "budget" else None)
        for loop in progress.latest_loops(tx, run.id):
            if loop.kind != "for_each" and loop.iterations and loop.stop_reason not in cut_short:
                counted_loops[loop.path] = by_number = tallies[run.flow, loop.id]
                scores = [score and score * loop.scored for score in progress.scores(tx, run.id, loop.path)]
                _count(by_number, loop.iterations, loop.stop_reason == "passed", scores)
        for call in ledger.prices_under(tx, run.id):
            for around, number in call.path.loops():
                if number and (owner := counted_loops.get(around)) is not None:
                    owner[number].usd += call.usd or 0
                    owner[number].unpriced |= call.state == "answered" and call.usd is None
    return [
        _summed(flow, loop, [by_number[n] for n in sorted(by_number)])
        for (flow, loop), by_number in sorted(tallies.items())
    ]


def _count(by_number: dict[int, _Tally], iterations: int, passed: bool, scores: list[float | None]) -> None:
    best = None
    for number, score in zip(range(1, iterations + 1), [*scores, *[None] * iterations], strict=False):
        by_number[number].reached += 1
        if best is not None:
            by_number[number].gain += 0 if score is None else max(0, score - best)
            by_number[number].scored += 1
        best = score if best is None else max(best, best if score is None else score)
    by_number[iterations].passed += passed


def _summed(flow: str, loop: str, tallies: list[_Tally]) -> LoopStats:
    rows = [
        IterationStats(
            iteration=number,
            reached=tally.reached,
            passed=tally.passed,
            pass_rate=tally.passed / tally.reached,
            mean_gain=tally.gain / tally.scored if tally.scored else None,
            usd=None if tally.unpriced else from_picodollars(tally.usd),
        )
        for number, tally in enumerate(tallies, 1)
        if tally.reached
    ]
    return LoopStats(
        flow=flow,
        loop=loop,
        loops=rows[0].reached if rows else 0,
        iterations=rows,
        summary=_sentence(tallies),
    )


def _sentence(tallies: list[_Tally]) -> str:
    """Return a sentence on what a lower cap on iterations would have saved and lost.

    The cap is the lowest that keeps 95% of the passes. If no lower cap does, or no loop passed, the cap is
    one less than the length of the longest loop.
    """
    if len(tallies) < 2:
        return "No loop went past its first iteration, so a lower cap would have changed nothing."
    passes, usd = sum(each.passed for each in tallies), sum(each.usd for each in tallies)
    harmless = (
        cap
        for cap in range(1, len(tallies))
        if sum(each.passed for each in tallies[cap:]) <= passes * _TOLERATED_LOSS
    )
    cap = next(harmless, len(tallies) - 1) if passes else len(tallies) - 1
    cut = tallies[cap:]
    saved = sum(each.usd for each in cut)
    money = (
        "an unknown amount"
        if any(each.unpriced for each in tallies)
        else f"${from_picodollars(saved):f} ({saved / (usd or 1):.0%})"
    )
    gain = sum(each.gain for each in cut) / tallies[0].reached
    score = f" and {gain:.2f} of the mean best score" if any(each.scored for each in tallies) else ""
    return f"A cap of {cap} would have saved {money}, and lost {sum(each.passed for each in cut):,} of {passes:,} passes{score}."
