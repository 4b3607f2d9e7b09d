"""The cases of an `optimize`: which are held out, and in what order and blocks the others are measured."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from rondel_core.errors import InputError
from rondel_core.text import counted

MOST_CASES = 10_000
FEWEST_CASES = 6
"""With fewer, even a gain on every one of them could be chance."""
_ENOUGH_HELD_OUT = 30
_BLOCK, _SMALLEST_BLOCK, _MOST_BLOCKS = 20, 5, 20
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Split:
    tuning: list[Any]
    """The cases that tries are raced on, and that the proposer may see."""
    held_out: list[Any]
    notes: list[str]


def split_cases(cases: Iterable[Any], held_out: float | Iterable[Any], fields: Collection[str] = ()) -> Split:
    """Hold out a share of the cases, or those that are given. Raises an `InputError` if that leaves too few.

    A case's side and its place in the order follow from its content alone, so they survive added rows. If
    `measure` reads only some `fields`, those are the content. A row number then cannot put a case on both sides.
    """
    given, repeats = _by_digest(cases, fields)
    if isinstance(held_out, int | float):
        aside = {digest: case for digest, case in given.items() if int(digest[:8], 16) < held_out * 16**8}
    else:
        aside, more = _by_digest(held_out, fields)
        repeats += more + len(aside.keys() & given.keys())
    tuning = {digest: case for digest, case in given.items() if digest not in aside}
    notes = _judge_sizes(len(tuning), None if held_out == 0 else len(aside))
    if repeats:
        notes.append(
            f"{counted(repeats, 'case')} appeared again in all that is measured. Each counts once: a copy is no new evidence."
        )
    # The order uses the end of the digest, and the split its start, so neither says anything of the other.
    ordered = ([some[key] for key in sorted(some, key=lambda digest: digest[8:])] for some in (tuning, aside))
    return Split(next(ordered), next(ordered), notes)


def _by_digest(cases: Iterable[Any], fields: Collection[str]) -> tuple[dict[str, Any], int]:
    found, count = {}, 0
    for count, case in enumerate(cases, 1):
        if count > MOST_CASES:
            raise InputError(
                f"There are more cases than the limit of {MOST_CASES:,}. Use a sample of them.",
                code="LIMIT_EXCEEDED",
            )
        has_fields = fields and isinstance(case, dict) and all(name in case for name in fields)
        content = {name: case[name] for name in fields} if has_fields else case
        found[hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()] = case
    return found, count - len(found)


def _judge_sizes(tuning: int, held_out: int | None) -> list[str]:
    deciding = tuning if held_out is None else held_out
    sizes = counted(tuning, "different case") + (
        "" if held_out is None else f" to tune on and {held_out:,} held out"
    )
    if min(tuning, deciding) < FEWEST_CASES:
        raise InputError(
            f"With {sizes}, no gain could be told from chance. Each side needs at least {FEWEST_CASES}, and "
            f"{_ENOUGH_HELD_OUT} or more are better. Add cases, or change `held_out`.",
            code="TOO_FEW_CASES",
        )
    if deciding >= _ENOUGH_HELD_OUT:
        return []
    return [
        f"With {sizes}, only a large gain can be shown: about {FEWEST_CASES} more of those {deciding} must get "
        "better, and none worse. Add cases to show a smaller one."
    ]


def block_size(count: int) -> int:
    return max(min(_BLOCK, max(_SMALLEST_BLOCK, count // 4)), count // _MOST_BLOCKS)


def next_block(count: int, done: int, iteration: int = 0) -> list[int]:
    """The indexes of the cases that follow the first `done`.

    Each iteration begins at another case, so that no few cases decide which tries are dropped early.
    """
    first = int(iteration * _GOLDEN % 1 * count)
    return [(first + place) % count for place in range(done, min(count, done + block_size(count)))]
