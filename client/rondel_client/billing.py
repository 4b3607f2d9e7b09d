"""Reading the ledger."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from rondel_client.models import Call, Cost, CostSummary, moment
from rondel_core.units import from_picodollars
from rondel_store import Transaction, leases, ledger
from rondel_store.runs import Filter

Row = dict[str, Any]


def cost_summary(tx: Transaction, run_id: str, live_workers: set[str]) -> CostSummary:
    return _add_up(ledger.totals(tx, run_id), live_workers)


def cost(tx: Transaction, run_id: str | None, only: Filter) -> Cost:
    rows, live = ledger.calls(tx, run_id, only), leases.live_workers(tx)
    as_groups = (
        row | {"calls": 1, "priced": row["usd"] is not None, "bounded": row["reserved_usd"] is not None}
        for row in rows
    )
    totals = _add_up(as_groups, live).model_dump(exclude={"calls"})
    return Cost(**totals, calls=[_call(row, live) for row in rows])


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
