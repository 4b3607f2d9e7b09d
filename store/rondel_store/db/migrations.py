"""The steps that bring a store up to date: SQL, or a function that converts old data. Add new ones to the end."""

from __future__ import annotations

from collections.abc import Callable

from rondel_core.errors import InputError
from rondel_store.db import conversions, schema
from rondel_store.db.transaction import Transaction

MIGRATIONS: dict[str, str | Callable[[Transaction], None]] = {
    "runs_and_ledger": schema.RUNS_AND_LEDGER,
    "waits_and_deaths": schema.WAITS_AND_DEATHS,
    "savings_and_silence": schema.SAVINGS_AND_SILENCE,
    "own_code": schema.OWN_CODE,
    "compaction": schema.COMPACTION,
    "batches": schema.BATCHES,
    "lookups": schema.LOOKUPS,
    "verdicts": schema.VERDICTS,
    "offers": schema.OFFERS,
    "answers_into_offers": conversions.move_answers_into_offers,
    "tools_in_request_keys": conversions.put_whole_tools_in_request_keys,
    "owners_of_session_items": conversions.find_owners_of_session_items,
    "errors_in_events": conversions.copy_errors_into_events,
    "payers_as_parents": conversions.turn_payers_into_parents_budgets,
    "replay_and_waits": schema.REPLAY_AND_WAITS,
    "reported_usage": schema.REPORTED_USAGE,
    "providers_batches": schema.PROVIDERS_BATCHES,
    "steers_sent_again": schema.STEERS_SENT_AGAIN,
    "for_the_morning": schema.FOR_THE_MORNING,
}


def pending(tx: Transaction) -> list[str]:
    exists = tx.driver.has_table(tx.connection, "rondel_migrations")
    applied = tx.column("SELECT name FROM rondel_migrations") if exists else []
    if unknown := set(applied) - MIGRATIONS.keys():
        raise InputError(
            f"The store at {tx.driver.place} was written by a newer Rondel (it has `{min(unknown)}`). "
            "It was left untouched. Upgrade Rondel to open it.",
            code="STORE_TOO_NEW",
        )
    return [name for name in MIGRATIONS if name not in applied]


def migrate(tx: Transaction) -> None:
    """Apply the pending migrations.

    They share one transaction and a lock, so processes that start together apply each migration once.
    """
    tx.driver.lock_schema(tx.connection)
    try:
        tx.run(
            "CREATE TABLE IF NOT EXISTS rondel_migrations (name TEXT PRIMARY KEY, at DOUBLE PRECISION NOT NULL)"
        )
        for name in pending(tx):
            _apply(tx, MIGRATIONS[name])
            tx.insert("rondel_migrations", name=name, at=tx.now)
    except tx.driver.refusals as error:
        raise InputError(
            f"Rondel cannot create its tables in {tx.driver.place}: {str(error).splitlines()[0]}. Nothing was changed. "
            "Give it an empty database, or schema, that its user owns.",
            code="BAD_SETTING",
        ) from None


def _apply(tx: Transaction, migration: str | Callable[[Transaction], None]) -> None:
    if callable(migration):
        migration(tx)
        return
    driver = tx.driver
    script = migration.format(
        serial_key=driver.serial_key, clustered=driver.clustered, bytewise=driver.bytewise
    )
    for statement in script.split(";"):
        tx.run(statement)


def fingerprint(tx: Transaction) -> str:
    """A short id that tells this store from others. It is made from the microsecond in which the store was created."""
    return f"{round(tx.value('SELECT MIN(at) FROM rondel_migrations') * 1e6) % 16**8:08x}"
