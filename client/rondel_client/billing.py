"""Reading the ledger."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import islice
from operator import itemgetter
from typing import Any

from rondel_client.models import Call, Cost, CostGroup, CostSummary, moment
from rondel_core.errors import InputError
from rondel_core.units import from_picodollars
from rondel_store import Transaction, leases, ledger, runs

Row = dict[str, Any]


@dataclass(frozen=True)
class Listing:
    """Which calls to list. The totals are of them all."""

    after: int = 0
    limit: int | None = None
    irregular: bool = False
    """Only retries, and calls that were refused or are unconfirmed."""


def cost_summary(tx: Transaction, run_id: str, live_workers: set[str]) -> CostSummary:
    return _add_up(ledger.totals(tx, run_id), live_workers)


def cost(tx: Transaction, rows: list[Row], by: str | None, listed: Listing | None = None) -> Cost:
    live = leases.live_workers(tx)
    grouped: dict[str | None, list[Row]] = defaultdict(list)
    key_of = _grouping(tx, by) if by else lambda row: None
    for row in rows:
        grouped[key_of(row)].append(row)
    keys = sorted(grouped, key=lambda key: (key is None, key))
    groups = [CostGroup(key=key, **dict(add_up_calls(grouped[key], live))) for key in keys] if by else None
    totals = add_up_calls(rows, live).model_dump(exclude={"calls"})
    listed = listed or Listing()
    fitting = (
        row
        for row in rows
        if row["id"] > listed.after
        and (not listed.irregular or row["attempt"] > 1 or _state(row, live) in ("refused", "unconfirmed"))
    )
    return Cost(
        **totals,
        total_calls=len(rows),
        calls=[_call(row, live) for row in islice(fitting, listed.limit)],
        groups=groups,
    )


def add_up_calls(rows: Iterable[Row], live_workers: set[str]) -> CostSummary:
    singles = (
        row | {"calls": 1, "priced": row["usd"] is not None, "bounded": row["reserved_usd"] is not None}
        for row in rows
    )
    return _add_up(singles, live_workers)


def _grouping(tx: Transaction, by: str) -> Callable[[Row], Any]:
    if by.startswith("tag:"):
        tags_of = cache(lambda run_id: runs.tags_of(tx, run_id))
        return lambda row: tags_of(row["run_id"]).get(by.removeprefix("tag:"))
    if by == "day":
        return lambda row: moment(row["at"]).date().isoformat()
    if by not in ("model", "flow", "run"):
        raise InputError(f"Costs cannot be added up by `{by}`. Use model, flow, day, run or tag:KEY.")
    return itemgetter("run_id" if by == "run" else by)


def _state(row: Row, live_workers: set[str]) -> Any:
    """With no survivor to say so in the store, a lost worker's open call still reads as unconfirmed."""
    return (
        "unconfirmed"
        if row["state"] == "in_flight" and row["worker_id"] not in live_workers
        else row["state"]
    )


def _add_up(groups: Iterable[Row], live_workers: set[str]) -> CostSummary:
    calls = usd = read = written = unpriced = unconfirmed = at_most = unbounded = 0
    for group in groups:
        calls += group["calls"]
        usd += int(group["usd"] or 0)
        read += int(group["input_tokens"] or 0)
        written += int(group["output_tokens"] or 0)
        state = _state(group, live_workers)
        if state == "answered":
            unpriced += group["calls"] - group["priced"]
        elif state == "unconfirmed":
            unconfirmed += group["calls"]
            at_most += int(group["reserved_usd"] or 0)
            unbounded += group["calls"] - group["bounded"]
    return CostSummary(
        usd=None if unpriced else from_picodollars(usd),
        priced_usd=from_picodollars(usd),
        unconfirmed_usd=None if unbounded else from_picodollars(at_most),
        calls=calls,
        input_tokens=read,
        output_tokens=written,
        unpriced_calls=unpriced,
        unconfirmed_calls=unconfirmed,
    )


def _call(row: Row, live_workers: set[str]) -> Call:
    read = {
        "run": row["run_id"],
        "at": moment(row["at"]),
        "state": _state(row, live_workers),
        "usd": None if row["usd"] is None else from_picodollars(row["usd"]),
        "rates": row["rates"] and json.loads(row["rates"]),
        "note": row["note"] and json.loads(row["note"]),
    }
    return Call.model_validate(row | read)
