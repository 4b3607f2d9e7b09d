"""Which cases of an `optimize` got better, and which got worse."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from rondel_client.models import CaseChange, CaseChanges
from rondel_client.queries.tries import optimize_meant, path_of_try, records, scores_at, try_named
from rondel_core.address import Address
from rondel_core.errors import InputError
from rondel_core.messages import refs
from rondel_core.messages.results import FunctionResult
from rondel_core.optimizing.paths import last_comparison_of, part_at
from rondel_store import Transaction
from rondel_store.runs import results
from rondel_store.runs.values import Values

_START = {"iteration": 0, "candidate": 0}


@dataclass(frozen=True)
class _Reading:
    path: Address
    score: float | None


def case_changes(tx: Transaction, run_id: str, loop_name: str | None, try_name: str | None) -> CaseChanges:
    """A try against the best that it was made from. With no `try_name`: the last comparison, of the best and the start."""
    loop, values = optimize_meant(tx, run_id, loop_name), Values(tx, run_id)
    opened = results.get(tx, run_id, loop.path.with_part("start"), FunctionResult)
    if not isinstance(opened, FunctionResult) or "tuning" not in opened.variables:
        raise InputError(f"`{loop.path}` has no `cases`, or has not read them yet.", code="NO_ITEMS")
    sides: dict[str, Any] = opened.variables
    tries = records(tx, run_id, "try_ended", loop.path)
    kept = [_START, *(made for made in tries if made["kept"])]
    is_held_out = try_name is None and sides["held_out"]["count"] > 0
    cases = sides["held_out" if is_held_out else "tuning"]
    if try_name is None:
        old, new = _START, kept[-1]
        places = [
            [last_comparison_of(loop.path, each["iteration"], each["candidate"])] for each in (old, new)
        ]
    else:
        new = try_named(try_name, tries)
        old = next(each for each in reversed(kept) if each["iteration"] < new["iteration"])
        its, bests = path_of_try(loop.path, new), path_of_try(loop.path, old)
        places = [[bests, part_at(bests, "afresh"), part_at(its, "best")], [part_at(its, "afresh"), its]]
    before, after = (_readings(tx, run_id, each, cases["count"]) for each in places)
    sign = -1 if loop.scored < 0 else 1
    gains = {
        index: _gain(before[index].score, after[index].score, sign) for index in after if index in before
    }

    def changes(direction: int) -> list[CaseChange]:
        indexes = sorted((n for n in gains if gains[n] * direction > 0), key=lambda n: -abs(gains[n]))
        return [
            CaseChange(
                case=values.resolve([refs.ITEM, cases["key"], n]),
                before=before[n].score,
                after=after[n].score,
                paths=(before[n].path, after[n].path),
            )
            for n in indexes
        ]

    return CaseChanges(
        tries=(_name_of(old), _name_of(new)),
        held_out=is_held_out,
        better=changes(1),
        worse=changes(-1),
        same=sum(gain == 0 for gain in gains.values()),
    )


def _readings(tx: Transaction, run_id: str, places: list[Address], count: int) -> dict[int, _Reading]:
    """Each case's score by its index, from the last of the places that has one."""
    indexes = {part_at(place, "case", index + 1): index for place in places for index in range(count)}
    return {
        indexes[path]: _Reading(path, score) for path, score in scores_at(tx, run_id, list(indexes)).items()
    }


def _gain(before: float | None, after: float | None, sign: int) -> float:
    """Any score is better than none."""
    if before is None or after is None:
        return 0 if before == after else math.inf if before is None else -math.inf
    return (after - before) * sign


def _name_of(made: dict[str, Any]) -> str:
    return f"{made['iteration']}.{made['candidate']}" if made["iteration"] else "0"
