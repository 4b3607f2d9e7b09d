"""Running totals for budgets, and the recent load on each provider.

A total counts each call at its price once that is known, and at its reservation until then. So a lost
worker's calls need no correction.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from rondel_store.coordination import leases
from rondel_store.db.transaction import Transaction

DAY = 86400


@dataclass
class Amount:
    usd: int = 0
    tokens: int = 0
    calls: int = 0


def today(tx: Transaction) -> str:
    """Return the scope of this UTC day's running total, and create the total if it is missing.

    A new total starts from the day's ledger rows, so a cap that is set at noon counts the morning's calls.
    """
    start, scope = _this_day(tx)
    if not _is_kept(tx, scope):
        usd = tx.value("SELECT SUM(COALESCE(usd, reserved_usd)) FROM calls WHERE at >= ?", start)
        tx.insert("totals", scope=scope, usd=int(usd or 0), tokens=0, calls=0)
    return scope


def with_today_if_capped(tx: Transaction, scopes: list[str]) -> list[str]:
    """Add today's scope to `scopes` if a running total is kept for today.

    The total exists once any worker has had a daily cap today. Even a worker with no cap must then add its
    calls, so that the total is right when a cap is next checked.
    """
    _, scope = _this_day(tx)
    return [*scopes, scope] if scope not in scopes and _is_kept(tx, scope) else scopes


def is_a_day(scope: str) -> bool:
    return re.fullmatch(r"day \d{10,}", scope) is not None


def _this_day(tx: Transaction) -> tuple[int, str]:
    start = int(tx.now // DAY * DAY)
    return start, f"day {start}"


def _is_kept(tx: Transaction, scope: str) -> bool:
    return bool(tx.value("SELECT 1 FROM totals WHERE scope = ?", scope))


def committed(tx: Transaction, scope: str) -> Amount:
    """Return what a scope has spent and reserved, and lock its total until the transaction ends."""
    tx.insert("totals", scope=scope, usd=0, tokens=0, calls=0)
    return tx.rows(
        Amount, f"SELECT usd, tokens, calls FROM totals WHERE scope = ? {tx.driver.row_lock}", scope
    )[0]


def held(tx: Transaction) -> dict[str, Amount]:
    amounts: dict[str, Amount] = {}
    live = leases.live_workers(tx)
    sql = "SELECT worker_id, scopes, reserved_usd, reserved_tokens FROM calls WHERE state = 'in_flight' AND scopes IS NOT NULL"
    for worker_id, scopes, usd, tokens in tx.tuples(sql):
        for scope in json.loads(scopes) if worker_id in live else ():
            amount = amounts.setdefault(scope, Amount())
            amount.usd += usd or 0
            amount.tokens += tokens
    return amounts


def add(tx: Transaction, scopes: str | None, amount: Amount) -> None:
    """Add `amount` to the running total of each scope. `scopes` is a JSON list, as in a ledger row."""
    for scope in json.loads(scopes or "[]"):
        sql = "UPDATE totals SET usd = usd + ?, tokens = tokens + ?, calls = calls + ? WHERE scope = ?"
        tx.run(sql, amount.usd, amount.tokens, amount.calls, scope)


def add_batched(tx: Transaction, scopes: str | None, amount: Amount) -> None:
    """Keep a second total for each scope, of what is reserved in providers' batches. They are too many to add up."""
    keys = [f"batched {scope}" for scope in json.loads(scopes or "[]")]
    for key in keys:
        tx.insert("totals", scope=key, usd=0, tokens=0, calls=0)
    add(tx, json.dumps(keys), amount)


def batched(tx: Transaction, scope: str) -> Amount:
    return (
        tx.row(Amount, "SELECT usd, tokens, calls FROM totals WHERE scope = ?", f"batched {scope}")
        or Amount()
    )


def back_off(tx: Transaction, provider: str, seconds: float) -> None:
    tx.run(
        "INSERT INTO providers (name, quiet_until) VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET "
        "quiet_until = excluded.quiet_until WHERE providers.quiet_until < excluded.quiet_until",
        *(provider, tx.now + seconds),
    )


def seconds_until_free(
    tx: Transaction, provider: str, in_flight: int | None, per_minute: int | None
) -> float:
    """How long a call to this provider should wait, counting every worker's calls."""
    if in_flight or per_minute:
        tx.insert("providers", name=provider, quiet_until=0)
    lock = tx.driver.row_lock if in_flight or per_minute else ""
    free_at = tx.value(f"SELECT quiet_until FROM providers WHERE name = ? {lock}", provider) or 0
    if per_minute:
        sql = "SELECT at FROM calls WHERE provider = ? ORDER BY at DESC LIMIT 1 OFFSET ?"
        free_at = max(free_at, (tx.value(sql, provider, per_minute - 1) or 0) + 60)
    if in_flight:
        live = leases.live_workers(tx)
        callers = tx.column(
            "SELECT worker_id FROM calls WHERE state = 'in_flight' AND provider || '' = ?", provider
        )
        free_at = max(free_at, tx.now + 0.05 if sum(worker in live for worker in callers) >= in_flight else 0)
    return max(0.0, float(free_at - tx.now))
