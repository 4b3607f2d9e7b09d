"""Choosing the batches that a run's summary reports, and counting how their items ended."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal

from rondel_client.models import Items
from rondel_client.queries.billing import price_of
from rondel_core.billing.projection import projected_range
from rondel_core.messages.endings import SHORTFALLS
from rondel_core.messages.skeleton import KEEP_A_BEST
from rondel_core.optimizing.paths import is_in
from rondel_core.units import from_picodollars, to_picodollars
from rondel_store.billing import ledger
from rondel_store.billing.ledger import CallPrice
from rondel_store.db.transaction import Transaction
from rondel_store.runs import offers, progress
from rondel_store.runs.progress import LoopRow

_Projection = tuple[Decimal | None, Decimal | None, Decimal | None]
_NO_PROJECTION: _Projection = None, None, None


def reported_batches(loops: Sequence[LoopRow]) -> list[LoopRow]:
    """Return the loop row to report for each `for_each` that is not inside another `for_each`.

    A `for_each` inside a `repeat` or an `optimize` runs many times. Its row is taken from the iteration that
    the outer loop kept, or from the latest iteration while the outer loop is still going.
    """
    by_path = {loop.path: loop for loop in loops}
    chosen: dict[str, tuple[bool, LoopRow]] = {}
    for loop in (each for each in loops if each.kind == "for_each" and not is_in("probe", each.path)):
        around = [(by_path[path], number) for path, number in loop.path.loops() if path in by_path]
        if all(outer.kind in KEEP_A_BEST for outer, _ in around):
            is_kept = all(not outer.stop_reason or (outer.best_iteration or 0) == n for outer, n in around)
            if is_kept or not chosen.get(loop.id, (False,))[0]:
                chosen[loop.id] = is_kept, loop
    return [loop for _, loop in chosen.values()]


def counts_of(tx: Transaction, loop: LoopRow) -> Items:
    groups = progress.item_groups(tx, loop)
    good = [group for group in groups if group.stop_reason not in SHORTFALLS]
    done, passed = (sum(group.items for group in some) for some in (groups, good))
    scored, projected = sum(group.scored for group in groups), _NO_PROJECTION
    # If only the first items were run, project the cost of all items. There is no projection if a budget cut
    # an item short, because that item's cost is too low.
    if done and loop.available > loop.cap and all(group.stop_reason != "budget" for group in groups):
        projected = _projection(tx, loop, done)
    return Items(
        total=loop.cap,
        passed=passed,
        failed=done - passed,
        available=loop.available,
        projected_usd=projected[0],
        projected_low_usd=projected[1],
        projected_high_usd=projected[2],
        checked=sum(group.items for group in groups if group.checked),
        unchecked=sum(group.items for group in good if not group.checked),
        scored=scored,
        mean_score=sum(group.score_sum or 0 for group in groups) / scored if scored else None,
    )


def _projection(tx: Transaction, loop: LoopRow, done: int) -> _Projection:
    """What all the items would cost, with the low and the high end of an interval around that."""
    reused = [
        CallPrice(path, "answered", usd)
        for path, usd in offers.first_prices_under(tx, loop.run_id, loop.path)
    ]
    ended = progress.iterations(tx, loop.run_id, loop.path)
    calls = [
        call
        for call in (*ledger.prices_under(tx, loop.run_id, loop.path), *reused)
        if call.path.iteration_of(loop.path) in ended
    ]
    if (usd := price_of(calls)) is None:
        return _NO_PROJECTION
    by_item = dict.fromkeys(ended, 0)
    for call in calls:
        by_item[call.path.iteration_of(loop.path) or 0] += call.usd or 0
    whole = from_picodollars(to_picodollars(usd * loop.available / done))
    ends = projected_range(list(by_item.values()), loop.available)
    return (whole, from_picodollars(ends[0]), from_picodollars(ends[1])) if ends else (whole, None, None)
