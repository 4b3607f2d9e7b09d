"""A `for_each`'s results, beside the items that they came from."""

from __future__ import annotations

import hashlib
import json
import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any, Literal

from rondel_client.models import Item, ScoreRange, Spread
from rondel_client.queries.billing import price_of
from rondel_client.queries.checks import Checks
from rondel_client.queries.item_counts import reported_batches
from rondel_client.queries.lookup import error_of
from rondel_client.queries.repository import changes_of_items
from rondel_client.queries.status import marker_note
from rondel_core.address import Address
from rondel_core.errors import InputError
from rondel_core.messages import refs
from rondel_core.messages.codec import from_data
from rondel_core.messages.endings import UNMET
from rondel_core.messages.submission import Submission
from rondel_core.messages.verdict import Verdict, standing_of
from rondel_core.text import as_text, loose_name
from rondel_store import Transaction
from rondel_store.billing import ledger
from rondel_store.runs import progress
from rondel_store.runs.progress import LoopRow
from rondel_store.runs.runs import RunRow
from rondel_store.runs.values import Values

ItemOrder = Literal["index", "worst", "best"]
_MOST_LOOKED_UP_SINGLY = 500
_MOST_RANGES = 20


@dataclass(frozen=True)
class ItemPage:
    after: int = 0
    limit: int | None = None
    failed: bool = False
    order: ItemOrder = "index"
    before: int = 0
    """`after` and `before` are indexes of items, and mean their places in `order`."""


def batch_of(tx: Transaction, run_id: str, name: str | None = None) -> LoopRow:
    """Return the row of the `for_each` that `name` gives by id or by path.

    With no name, return the last `for_each` that is inside no other loop. If there is none, return the last
    of `reported_batches`.
    """
    loops = progress.batches(tx, run_id)
    outermost = [each for each in loops if not each.path.is_in_loop]
    outermost = outermost or (reported_batches(progress.latest_loops(tx, run_id)) if loops else [])
    if not (fitting := [each for each in loops if name in (each.id, each.path)] if name else outermost):
        others = f"It has: {', '.join(each.path for each in loops[:10])}." if loops else "None has started."
        wanted = f"`for_each` named `{name}`" if name else "`for_each`"
        raise InputError(f"The run `{run_id}` has no {wanted}, so no items. {others}", code="NO_ITEMS")
    return fitting[-1]


def items_so_far(tx: Transaction, run: RunRow, name: str | None, page: ItemPage) -> list[Item]:
    """Like `items_of`, but return an empty list if the run is still going and has not reached the loop."""
    try:
        return items_of(tx, run, name, page)
    except InputError:
        plan = from_data(Submission, Values(tx, run.id).resolve(run.submission_key)).plan
        if not run.ended and any(
            node.kind == "for_each" and name in (None, node.id) for node in plan.descendants()
        ):
            return []
        raise


def items_of(
    tx: Transaction, run: RunRow, name: str | None = None, page: ItemPage | None = None
) -> list[Item]:
    batch, values = batch_of(tx, run.id, name), Values(tx, run.id)
    numbers = _numbers(tx, run, batch, page or ItemPage())
    prefixes = (
        [f"{batch.path}["] if len(numbers) > _MOST_LOOKED_UP_SINGLY else map(batch.path.iteration, numbers)
    )
    calls, inner_loops = defaultdict(list), dict[int, LoopRow]()
    for prefix in prefixes:
        for call in ledger.prices_from(tx, run.id, prefix):
            calls[call.path.iteration_of(batch.path)].append(call)
        inner_loops |= _last_loop_of_each(tx, batch, prefix)
    changes = {each.path: each for each in changes_of_items(tx, run.id)}
    shortfalls, items = _Shortfalls(tx, run, values), []
    for number in numbers:
        ended, loop = progress.iteration(tx, run.id, batch.path, number), inner_loops.get(number)
        kept = progress.iteration(tx, run.id, loop.path, loop.best_iteration or 0) if loop else None
        # An item that was in progress when the run failed is "interrupted": the failure is not the item's
        # own.
        cut_short = "interrupted" if run.stop_reason == "failed" else run.stop_reason or "running"
        unended = "not_started" if number > batch.iterations else cut_short
        reason = (ended and ended.stop_reason) or unended
        error = error_of(values, ended.failure if ended else None)
        verdict = shortfall = None
        if ended and ended.stop_reason:
            verdict = standing_of(ended.stop_reason, Verdict(checked=bool(ended.checked)))
        elif ended is None and reason in UNMET:
            verdict = "not_passed"
        if verdict in ("not_passed", "failed") and not error:
            shortfall = shortfalls.in_words(reason, ended.fell_short if ended else None)
        items.append(
            Item(
                index=number,
                input=values.resolve([refs.ITEM, batch.items_key, number - 1]),
                output=values.resolve(ended.value_ref) if ended else None,
                stop_reason=reason,
                iterations=loop.iterations if loop else None,
                score=scored.score if (scored := ended if batch.scored else kept) else None,
                usd=price_of(calls[number]),
                error=error.message if error else shortfall,
                verdict=verdict,
                change=changes.get(batch.path.iteration(number)),
            )
        )
    return items


class _Shortfalls:
    def __init__(self, tx: Transaction, run: RunRow, values: Values) -> None:
        self._tx, self._run, self._values = tx, run, values

    def in_words(self, reason: str, fell_short: str | None) -> str:
        """Why an item did not pass, with what its checks had against the draft that it gives."""
        if fell_short is None:
            return f"It did not pass ({reason})."
        said: list[str | None] = [f"It did not pass ({reason}) at `{Address(fell_short).step_id}`."]
        if loop := progress.loop(self._tx, self._run.id, fell_short):
            kept = loop.path.iteration(loop.best_iteration or loop.iterations)
            objections = Checks(self._tx, self._run.id, self._values).objections(kept, self._judge_steps)
            said += [marker_note(loop), *dict.fromkeys(map(as_text, objections))]
        return " ".join(filter(None, said))

    @cached_property
    def _judge_steps(self) -> set[str]:
        plan = from_data(Submission, self._values.resolve(self._run.submission_key)).plan
        return {node.id for node in plan.descendants() if node.kind == "judge"}


def _numbers(tx: Transaction, run: RunRow, batch: LoopRow, page: ItemPage) -> Sequence[int]:
    numbers = _not_passed(tx, run, batch) if page.failed else range(1, batch.available + 1)
    place: Callable[[int], Any] = int
    if page.order != "index":
        scores, sign = progress.item_scores(tx, batch), -1 if lower_is_better(tx, batch) else 1
        place = partial(_place_by_score, scores, sign if page.order == "worst" else -sign)
        numbers = sorted(numbers, key=place)
    if page.before:
        end = bisect_left(numbers, place(page.before), key=place)
        return numbers[max(0, end - (page.limit or end)) : end]
    return numbers[bisect_right(numbers, place(page.after), key=place) if page.after else 0 :][: page.limit]


def _place_by_score(scores: dict[int, float | None], sign: int, number: int) -> tuple[float, int]:
    """Items with no score come last, in either order."""
    return math.inf if (score := scores.get(number)) is None else sign * score, number


def _not_passed(tx: Transaction, run: RunRow, batch: LoopRow) -> list[int]:
    numbers = progress.fell_short(tx, run.id, batch.path)
    # Also list the items that had started, but not ended, when the run stopped.
    if run.stop_reason in UNMET:
        numbers += set(range(1, batch.iterations + 1)) - progress.item_scores(tx, batch).keys()
    return sorted(numbers)


def spread_of(tx: Transaction, run_id: str, name: str | None) -> Spread:
    batch = batch_of(tx, run_id, name)
    ended = progress.item_scores(tx, batch).values()
    scores = sorted(score for score in ended if score is not None)
    if len(different := Counter(scores)) <= _MOST_RANGES:
        ranges = [ScoreRange(low=score, high=score, items=items) for score, items in different.items()]
    else:
        width = (scores[-1] - scores[0]) / _MOST_RANGES
        counts = Counter(min(int((score - scores[0]) / width), _MOST_RANGES - 1) for score in scores)
        ranges = [
            ScoreRange(low=scores[0] + n * width, high=scores[0] + (n + 1) * width, items=counts[n])
            for n in range(_MOST_RANGES)
        ]
    return Spread(
        ranges=ranges,
        mean=sum(scores) / len(scores) if scores else None,
        unscored=len(ended) - len(scores),
        lower_is_better=lower_is_better(tx, batch),
    )


def _last_loop_of_each(tx: Transaction, batch: LoopRow, prefix: str) -> dict[int, LoopRow]:
    return {
        number: row
        for row in progress.loops_under(tx, batch.run_id, prefix)
        for around, number in list(row.path.loops())[-1:]
        if around == batch.path and row.kind != "for_each"
    }


def lower_is_better(tx: Transaction, batch: LoopRow) -> bool:
    """Whether the items' scores come from a loop with `minimize`."""
    if batch.scored or not progress.has_minimizing_loop(tx, batch.run_id):
        return False
    inner = _last_loop_of_each(tx, batch, f"{batch.path}[")
    return any(loop.scored < 0 for loop in inner.values())


def attachments_of(submission: Submission, step_id: str) -> str | None:
    """Return the store's key for the list of files attached to a `for_each`'s items, or None."""
    inside = (
        step for node in submission.plan.descendants() if node.id == step_id for step in node.descendants()
    )
    return next(filter(None, (submission.attached_by_item.get(str(step.index)) for step in inside)), None)


def contents(values: Values, items_key: str, attachments_key: str | None) -> Iterator[str]:
    """Yield a digest of each item's content, which covers the item's attached file if it has one."""
    files = values.items(attachments_key) if attachments_key else ()
    for item, file in zip_longest(values.items(items_key), files):
        yield hashlib.sha256(
            json.dumps([_with_normalised_field_names(item), file], sort_keys=True).encode()
        ).hexdigest()


def _with_normalised_field_names(item: Any) -> Any:
    """Normalise an item's field names, so that the same item compares equal in two runs.

    A column's name takes the spelling that the flow uses, and two flows may spell it differently. If two
    names would become the same, the item is returned unchanged.
    """
    if not isinstance(item, dict):
        return item
    loose = {loose_name(name): part for name, part in item.items()}
    return loose if len(loose) == len(item) else item
