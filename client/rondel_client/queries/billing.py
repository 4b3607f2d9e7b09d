"""Reading the ledger."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Generator, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from rondel_client.models import Call, Cost, CostGroup, CostSummary, Reported, moment
from rondel_core.errors import InputError
from rondel_core.text import excerpt
from rondel_core.units import from_picodollars
from rondel_store import Transaction
from rondel_store.billing import bills, ledger
from rondel_store.billing.bills import Notes, Selection, Totals
from rondel_store.billing.ledger import CallPrice, CallRow, CallState
from rondel_store.billing.spending import DAY
from rondel_store.coordination import leases


@dataclass(frozen=True)
class Listing:
    """Which of the selected calls a cost report lists. The report's totals still cover all selected calls."""

    after: int = 0
    limit: int | None = None
    sort: bills.Sort = "all"


def cost_summary(tx: Transaction, run_id: str, live_workers: set[str]) -> CostSummary:
    return _add_up(bills.totals(tx, Selection(run_id)), bills.notes(tx, Selection(run_id)), live_workers)


def cost(
    tx: Transaction, selection: Selection, by: str | None, listed: Listing
) -> tuple[Cost, Generator[Call]]:
    """The bill without its `calls`, and those calls, which are read as they are asked for."""
    if by and not (by in bills.GROUPINGS or (re.fullmatch("tag:.+", by) and by.isprintable())):
        raise InputError(
            f"Costs cannot be added up by `{excerpt(by)}`. Use model, flow, day, run or tag:KEY."
        )
    live, sums = leases.live_workers(tx), bills.totals(tx, selection, by)
    whole = _add_up(sums, notes := bills.notes(tx, selection, by), live)
    rows = bills.calls(tx, selection, listed.sort, live, listed.after, listed.limit)
    bill = Cost(
        **whole.model_dump(exclude={"calls"}),
        total_calls=whole.calls,
        total_runs=bills.runs_billed(tx, selection),
        calls=[],
        groups=_groups(sums, notes, by, live) if by else None,
    )
    return bill, (_call(row, live) for row in rows)


def price_of(calls: Collection[CallPrice]) -> Decimal | None:
    """Return the total price of the calls in dollars, or None if any answered call has no price."""
    if any(call.state == "answered" and call.usd is None for call in calls):
        return None
    return from_picodollars(sum(call.usd or 0 for call in calls))


def calls_by_iteration(tx: Transaction, run_id: str, loop: str) -> dict[int | None, list[CallPrice]]:
    calls = defaultdict(list)
    for call in ledger.prices_under(tx, run_id, loop):
        calls[call.path.iteration_of(loop)].append(call)
    return calls


def _groups(sums: list[Totals], notes: list[Notes], by: str, live_workers: set[str]) -> list[CostGroup]:
    grouped: dict[Any, list[Totals]] = defaultdict(list)
    noted = {row.key: [row] for row in notes}
    for row in sums:
        grouped[row.key].append(row)
    return [
        CostGroup(
            key=moment(key * DAY).date().isoformat() if by == "day" else key,
            **dict(_add_up(grouped[key], noted.get(key, []), live_workers)),
        )
        for key in sorted(grouped.keys() | noted.keys(), key=lambda key: (key is None, key))
    ]


def _state(row: CallRow | Totals, live_workers: set[str]) -> CallState:
    """Return a call's state, counting a call in flight as unconfirmed if its worker is no longer alive.

    A surviving worker would record that in the store, but there may be no survivor.
    """
    if row.state == "batched":
        return "in_flight"
    return "unconfirmed" if row.state == "in_flight" and row.worker_id not in live_workers else row.state


def _add_up(groups: Iterable[Totals], notes: list[Notes], live_workers: set[str]) -> CostSummary:
    calls = usd = saved = read = written = unpriced = unconfirmed = at_most = unbounded = 0
    for group in groups:
        calls += group.calls
        usd += int(group.usd or 0)
        saved += int(group.saved_usd or 0)
        read += int(group.input_tokens or 0)
        written += int(group.output_tokens or 0)
        state = _state(group, live_workers)
        if state == "answered":
            unpriced += group.calls - group.priced
        elif state == "unconfirmed":
            unconfirmed += group.calls
            at_most += int(group.reserved_usd or 0)
            unbounded += group.calls - group.bounded
    return CostSummary(
        usd=None if unpriced else from_picodollars(usd),
        priced_usd=from_picodollars(usd),
        unconfirmed_usd=None if unbounded else from_picodollars(at_most),
        calls=calls,
        input_tokens=read,
        output_tokens=written,
        unpriced_calls=unpriced,
        unconfirmed_calls=unconfirmed,
        saved_usd=from_picodollars(saved),
        reused_usd=from_picodollars(sum(int(each.reused_usd) for each in notes)),
        may_be_incomplete=any(each.unmetered for each in notes),
        reported=_reported([each for each in notes if each.reported_input is not None]),
    )


def _reported(notes: list[Notes]) -> Reported | None:
    if not notes:
        return None
    priced = [int(each.reported_usd) for each in notes if each.reported_usd is not None]
    return Reported(
        usd=from_picodollars(sum(priced)) if priced else None,
        input_tokens=sum(int(each.reported_input or 0) for each in notes),
        output_tokens=sum(int(each.reported_output or 0) for each in notes),
    )


def _call(row: CallRow, live_workers: set[str]) -> Call:
    read = {
        "run": row.run_id,
        "at": moment(row.at),
        "state": _state(row, live_workers),
        "usd": None if row.usd is None else from_picodollars(row.usd),
        "saved_usd": None if row.saved_usd is None else from_picodollars(row.saved_usd),
    }
    return Call.model_validate(vars(row) | read)
