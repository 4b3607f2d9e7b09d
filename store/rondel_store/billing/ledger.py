"""One row for each request, committed before the request is sent."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Literal

from rondel_core.address import Address
from rondel_core.billing.usage import Usage
from rondel_core.optimizing.reserves import Cost
from rondel_core.text import compact_json
from rondel_store.billing import spending
from rondel_store.db.transaction import Json, Transaction, marks

_QUIRK_SECONDS = 86400
NO_WORKER = "batch"
"""The `worker_id` of a call in a provider's batch."""
_OF_A_JUDGE = "%]/judge#until%"
"""A LIKE pattern for the addresses of a loop's judge. A step that is only named `judge` does not match."""


CallState = Literal["in_flight", "answered", "refused", "unconfirmed"]
StoredState = CallState | Literal["batched"]
"""A `batched` call is in flight in a provider's batch, so it does not depend on any worker."""


@dataclass(frozen=True)
class CallPrice:
    path: Address
    state: StoredState
    usd: int | None


@dataclass(frozen=True)
class CallRow(CallPrice):
    id: int
    run_id: str
    at: float
    step: str
    iteration: int | None
    attempt: int
    model: str
    worker_id: str
    input_tokens: int | None
    cached_tokens: int | None
    cache_write_tokens: int | None
    output_tokens: int | None
    reasoning_tokens: int | None
    saved_usd: int | None
    rates: Json
    note: Json


@dataclass(frozen=True)
class Settlement:
    state: Literal["answered", "refused", "unconfirmed"]
    note: str | None = None
    usage: Usage | None = None
    usd: int | None = None
    rates: str | None = None
    saved_usd: int | None = None


@dataclass(frozen=True, kw_only=True)
class NewCall:
    run_id: str
    address: Address
    step: str
    path: Address
    iteration: int | None
    attempt: int
    model: str
    provider: str
    server: str
    worker_id: str
    scopes: list[str]
    """The keys of the running totals that the call counts towards."""
    billed_to: str | None
    """The run whose step resumed this call's run. The call is on that run's bill too."""
    reserved_usd: int | None
    reserved_tokens: int
    prompt_digest: str | None


def open_call(tx: Transaction, call: NewCall, *, is_batched: bool = False) -> int:
    """Add the ledger row for a request that is about to be sent, and return the row's id.

    Until the row is settled, budgets count the call at its reservation.
    """
    keys = spending.with_today_if_capped(tx, call.scopes)
    scopes = json.dumps(keys) if keys else None
    reserved = spending.Amount(usd=call.reserved_usd or 0, tokens=call.reserved_tokens, calls=1)
    spending.add(tx, scopes, reserved)
    if is_batched:
        spending.add_batched(tx, scopes, reserved)
    columns = vars(call) | {"scopes": scopes, "at": tx.now, "state": "batched" if is_batched else "in_flight"}
    sql = f"INSERT INTO calls ({', '.join(columns)}) VALUES ({marks(columns)}) RETURNING id"
    return int(tx.value(sql, *columns.values()))


def settle(tx: Transaction, call_id: int, settlement: Settlement) -> None:
    """Record how a call ended, and correct the running totals from its reservation to its real usage.

    Only the first settlement of a row counts. A row that was marked unconfirmed because its worker was lost
    is not settled yet, so a late answer still settles it.
    """
    usage, is_refused = settlement.usage, settlement.state == "refused"
    sql = "SELECT state, scopes, reserved_usd, reserved_tokens FROM calls WHERE id = ? AND settled_at IS NULL"
    for state, scopes, reserved_usd, reserved_tokens in tx.tuples(sql, call_id):
        if scopes and (usage or is_refused):
            used = usage.input_tokens + usage.output_tokens if usage else 0
            usd = 0 if usage and settlement.usd is None else (settlement.usd or 0) - (reserved_usd or 0)
            spending.add(tx, scopes, spending.Amount(usd=usd, tokens=used - reserved_tokens))
        if state == "batched":
            spending.add_batched(
                tx, scopes, spending.Amount(usd=-(reserved_usd or 0), tokens=-reserved_tokens, calls=-1)
            )
    columns = {
        "state": settlement.state,
        "input_tokens": usage and usage.input_tokens,
        "cached_tokens": usage and usage.cached_tokens,
        "cache_write_tokens": usage and usage.cache_write_tokens,
        "output_tokens": usage and usage.output_tokens,
        "reasoning_tokens": usage and usage.reasoning_tokens,
        "usd": 0 if is_refused else settlement.usd,
        "rates": settlement.rates,
        "saved_usd": settlement.saved_usd,
        "note": settlement.note and compact_json(settlement.note),
        "settled_at": tx.now,
    }
    assignments = ", ".join(f"{name} = ?" for name in columns)
    tx.run(f"UPDATE calls SET {assignments} WHERE id = ? AND settled_at IS NULL", *columns.values(), call_id)


def servers_of(tx: Transaction, run_id: str) -> list[tuple[str, str]]:
    """Each model that answered the run, with the server that it was reached at."""
    sql = "SELECT DISTINCT model, server FROM calls WHERE run_id = ? AND state = 'answered' AND server IS NOT NULL"
    return [(model, server) for model, server in tx.tuples(sql, run_id)]


def orphan_calls(tx: Transaction, worker_id: str, at: tuple[str, str] | None = None) -> int:
    """Mark a worker's open calls unconfirmed: all of them, or those at one run and address."""
    sql = "UPDATE calls SET state = 'unconfirmed', note = ? WHERE worker_id = ? AND state = 'in_flight'"
    narrower = " AND run_id = ? AND address = ?" if at else ""
    return tx.run(sql + narrower, compact_json("Its worker was lost."), worker_id, *(at or ()))


def note_silence(tx: Transaction, call_id: int, seconds: float | None) -> None:
    """Record for how many seconds the provider has sent nothing. Pass None when it sends again."""
    tx.run("UPDATE calls SET silent_since = ? WHERE id = ?", seconds and tx.now - seconds, call_id)


def longest_silence(tx: Transaction, run_id: str) -> tuple[str, float] | None:
    """The model of the run's open call that has been silent longest, and the seconds of that silence."""
    rows = tx.tuples(
        "SELECT model, silent_since FROM calls WHERE run_id = ? AND state = 'in_flight' "
        "AND silent_since IS NOT NULL ORDER BY silent_since LIMIT 1",
        run_id,
    )
    return next(((model, tx.now - since) for model, since in rows), None)


def prices_under(tx: Transaction, run_id: str, loop: str | None = None) -> list[CallPrice]:
    """The calls of one loop's iterations, or of the whole run."""
    return prices_from(tx, run_id, f"{loop}[" if loop else "")


def prices_from(tx: Transaction, run_id: str, prefix: str) -> list[CallPrice]:
    """The prices of the calls whose paths start with `prefix`.

    The calls of child runs that were started under `prefix` are included, with the path of the step that
    started them.
    """
    starts, *bounds = tx.starting("path", prefix) if prefix else ("TRUE",)
    prices = tx.rows(
        CallPrice, f"SELECT path, state, usd FROM calls WHERE run_id = ? AND {starts}", run_id, *bounds
    )
    return prices + _prices_of_children(tx, run_id, prefix)


def summed_prices(tx: Transaction, run_id: str, step: Address) -> list[CallPrice]:
    """As `prices_from` for all that is inside `step`, but added up by the database, which is far quicker."""
    starts, *bounds = tx.starting("path", f"{step}/")
    sql = f"SELECT state, SUM(usd) FROM calls WHERE run_id = ? AND {starts} GROUP BY state, usd IS NULL"
    prices = [CallPrice(step, state, usd and int(usd)) for state, usd in tx.tuples(sql, run_id, *bounds)]
    return prices + _prices_of_children(tx, run_id, f"{step}/")


def _prices_of_children(tx: Transaction, run_id: str, prefix: str) -> list[CallPrice]:
    sql = "SELECT id, parent_address FROM runs WHERE parent_run = ? AND substr(parent_address, 1, ?) = ?"
    return [
        replace(each, path=Address(address).path)
        for child, address in tx.tuples(sql, run_id, len(prefix), prefix)
        for each in prices_under(tx, child)
    ]


def cost_under(tx: Transaction, run_id: str, path: str) -> Cost:
    """What the answered calls of the steps inside `path` took. Calls that overlapped count their time once."""
    starts, *bounds = tx.starting("path", f"{path}/")
    sums = "SUM(usd), SUM(input_tokens + output_tokens), COUNT(*), SUM(settled_at - at), MAX(settled_at) - MIN(at)"
    (found,) = tx.tuples(
        f"SELECT {sums} FROM calls WHERE run_id = ? AND {starts} AND state = 'answered'", run_id, *bounds
    )
    usd, tokens, calls, *seconds = (float(each or 0) for each in found)
    return Cost(usd, tokens, calls, min(seconds))


def first_calls_seconds(tx: Transaction, run_id: str) -> float | None:
    """How long the slowest of the run's first few calls took, leaving out any that went in a batch."""
    first = (
        "SELECT settled_at - at AS seconds, state, worker_id FROM calls WHERE run_id = ? ORDER BY id LIMIT 20"
    )
    sql = f"SELECT MAX(seconds) FROM ({first}) AS first WHERE state = 'answered' AND worker_id <> ?"
    seconds: float | None = tx.value(sql, run_id, NO_WORKER)
    return seconds


def has_made_few_calls(tx: Transaction, run_id: str) -> bool:
    return not tx.value("SELECT 1 FROM calls WHERE run_id = ? LIMIT 1 OFFSET 20", run_id)


def workers_calling(tx: Transaction, run_id: str, model: str) -> set[str]:
    sql = "SELECT worker_id FROM calls WHERE state = 'in_flight' AND run_id || '' = ? AND model = ?"
    return set(tx.column(sql, run_id, model))


def attempts_at(tx: Transaction, run_id: str, address: str) -> int:
    """Count the requests that were made at an address.

    Only the run's latest 500 calls are searched, since a retry's earlier attempts are recent.
    """
    latest = "SELECT address FROM calls WHERE run_id = ? ORDER BY id DESC LIMIT 500"
    return int(tx.value(f"SELECT COUNT(*) FROM ({latest}) AS latest WHERE address = ?", run_id, address))


def calls_with_no_count(tx: Transaction, run_id: str) -> int:
    sql = "SELECT COUNT(*) FROM calls WHERE run_id = ? AND state IN ('answered', 'unconfirmed') AND input_tokens IS NULL"
    return int(tx.value(sql, run_id))


def tokens_of_prompt(tx: Transaction, digest: str) -> int | None:
    """The input tokens that a provider counted for the latest call with this prompt digest, if any."""
    sql = (
        "SELECT input_tokens FROM calls WHERE prompt_digest = ? AND input_tokens > 0 ORDER BY id DESC LIMIT 1"
    )
    tokens: int | None = tx.value(sql, digest)
    return tokens


def quirks(tx: Transaction, endpoint: str) -> set[str]:
    """What the endpoint has refused in the last day. Older refusals are ignored, as servers get upgraded."""
    return set(
        tx.column("SELECT quirk FROM quirks WHERE endpoint = ? AND at > ?", endpoint, tx.now - _QUIRK_SECONDS)
    )


def add_quirk(tx: Transaction, endpoint: str, quirk: str) -> None:
    tx.run(
        "INSERT INTO quirks (endpoint, quirk, at) VALUES (?, ?, ?) "
        "ON CONFLICT (endpoint, quirk) DO UPDATE SET at = excluded.at",
        *(endpoint, quirk, tx.now),
    )


def tokens_of_steps(tx: Transaction, run_id: str, iteration: int | None, after_turn: int) -> tuple[int, int]:
    """The input and output tokens of the calls made since the turn `after_turn`, from `iteration` on.

    The calls of loops' judges are left out.
    """
    sql = (
        "SELECT COALESCE(SUM(input_tokens), 0), COALESCE(SUM(output_tokens), 0) FROM calls "
        "WHERE run_id = ? AND address NOT LIKE ? "
        "AND at >= COALESCE((SELECT at FROM turns WHERE run_id = ? AND n = ?), 0) "
        "AND COALESCE(iteration, 0) >= ?"
    )
    ((read, written),) = tx.tuples(sql, run_id, _OF_A_JUDGE, run_id, after_turn, iteration or 0)
    return int(read), int(written)
