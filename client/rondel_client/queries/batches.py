"""A `for_each`'s results, beside the items that they came from."""

from __future__ import annotations

from rondel_client.models import Item
from rondel_client.queries.billing import calls_by_iteration, price_of
from rondel_client.queries.status import error_of, marker_note
from rondel_core.errors import InputError
from rondel_core.messages import refs
from rondel_core.messages.codec import from_data
from rondel_core.messages.endings import UNMET
from rondel_core.messages.submission import Submission
from rondel_store import Transaction
from rondel_store.runs import progress
from rondel_store.runs.progress import LoopRow
from rondel_store.runs.runs import RunRow
from rondel_store.runs.values import Values


def batch_of(tx: Transaction, run_id: str, name: str | None = None) -> LoopRow:
    """The loop's row: the one named, or else the last that is inside no other."""
    loops = [each for each in progress.latest_loops(tx, run_id) if each.kind == "for_each"]
    outermost = [each for each in loops if not each.path.is_in_loop] or loops[:1]
    if not (fitting := [each for each in loops if name in (each.id, each.path)] if name else outermost):
        others = f"It has: {', '.join(each.path for each in loops[:10])}." if loops else "None has started."
        wanted = f"`for_each` named `{name}`" if name else "`for_each`"
        raise InputError(f"The run `{run_id}` has no {wanted}, so no items. {others}", code="NO_ITEMS")
    return fitting[-1]


def items_so_far(tx: Transaction, run: RunRow, name: str | None = None) -> list[Item]:
    """As `items_of`, but none for a live run that has yet to reach its loop."""
    try:
        return items_of(tx, run, name)
    except InputError:
        plan = from_data(Submission, Values(tx, run.id).resolve(run.submission_key)).plan
        if not run.ended and any(
            node.kind == "for_each" and name in (None, node.id) for node in plan.descendants()
        ):
            return []
        raise


def items_of(tx: Transaction, run: RunRow, name: str | None = None) -> list[Item]:
    batch, values = batch_of(tx, run.id, name), Values(tx, run.id)
    calls, inner_loops = calls_by_iteration(tx, run.id, batch.path), {}
    for row in progress.latest_loops(tx, run.id):
        for around, number in list(row.path.loops())[-1:]:
            if around == batch.path and row.kind != "for_each":
                inner_loops[number] = row
    items = []
    for number, item in enumerate(values.resolve([refs.ITEMS, batch.items_key]), 1):
        ended, loop = progress.iteration(tx, run.id, batch.path, number), inner_loops.get(number)
        kept = progress.iteration(tx, run.id, loop.path, loop.best_iteration or 0) if loop else None
        # A failure of the run's own cuts an item short, but is not that item's.
        cut_short = "interrupted" if run.stop_reason == "failed" else run.stop_reason or "running"
        unended = "not_started" if number > batch.iterations else cut_short
        reason, error = (
            (ended and ended.stop_reason) or unended,
            error_of(values, ended.failure if ended else None),
        )
        note = marker_note(loop) if loop else None
        shortfall = (
            " ".join(filter(None, (f"It did not pass ({reason}).", note))) if reason in UNMET else None
        )
        items.append(
            Item(
                index=number,
                input=item,
                output=values.resolve(ended.value_ref) if ended else None,
                stop_reason=reason,
                iterations=loop.iterations if loop else None,
                score=kept.score if kept else None,
                usd=price_of(calls[number]),
                error=error.message if error else shortfall,
            )
        )
    return items
