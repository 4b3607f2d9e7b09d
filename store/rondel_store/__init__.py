"""Runs, their text and their money, in SQLite or PostgreSQL.

`Store` hands out transactions. Each other module is one topic's SQL, as functions of a transaction.
"""

from rondel_store.db.store import Store
from rondel_store.db.transaction import Transaction

__all__ = ["Store", "Transaction"]
