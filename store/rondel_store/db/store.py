"""Connections and transactions."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial

from rondel_core.errors import RondelError, StoreError, UnavailableError, WrongSettingError
from rondel_core.redaction import redact
from rondel_core.text import excerpt
from rondel_store.db import migrations
from rondel_store.db.drivers import driver_for
from rondel_store.db.transaction import Transaction


class Store:
    """Safe to share between threads. It opens, and migrates, on first use."""

    def __init__(self, url: str) -> None:
        self.driver = driver_for(url)
        self._opening = threading.Lock()
        self._migrated = False

    def read(self) -> AbstractContextManager[Transaction]:
        """A consistent view that blocks no writer."""
        self._ensure_open()
        return self._transaction(write=False, synced=False)

    def write(self, *, synced: bool = True) -> AbstractContextManager[Transaction]:
        """`synced=False` is for rows that a power cut may lose."""
        self._ensure_open()
        return self._transaction(write=True, synced=synced)

    def identity(self) -> str:
        """The same for every process that uses this store, by whatever address, and for a restored copy."""
        with self.read() as tx:
            return migrations.fingerprint(tx)

    def will_recover_from(self, error: UnavailableError) -> bool:
        """A database server comes back. A file that cannot be written needs the user."""
        return error.code == "STORE_UNAVAILABLE" and not self.driver.local

    def scrub(self) -> None:
        """Deleted text lingers in SQLite's write-ahead log until that is emptied."""
        if self.driver.local:
            with suppress(*self.driver.errors), closing(self.driver.connect()) as connection:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def shrink(self) -> None:
        """Give SQLite's free pages back to the disk. Writers wait meanwhile. PostgreSQL reuses its own."""
        if not self.driver.local:
            return
        try:
            with closing(self.driver.connect()) as connection:
                if connection.execute("PRAGMA freelist_count").fetchone()[0]:
                    connection.execute("VACUUM")
        except self.driver.errors as error:
            raise self._explained(error) from None
        self.scrub()

    def close(self) -> None:
        self.driver.close()

    def _ensure_open(self) -> None:
        if self._migrated:
            return
        with self._opening:
            with self._transaction(write=False, synced=False) as tx:
                behind = migrations.pending(tx)
            if behind:
                with self._transaction(write=True, synced=True) as tx:
                    migrations.migrate(tx)
            self._migrated = True

    @contextmanager
    def _transaction(self, *, write: bool, synced: bool) -> Iterator[Transaction]:
        tx = Transaction(self.driver, partial(self.driver.begin, write=write, synced=synced))
        try:
            if write:
                _ = tx.connection  # So that `now` is read with SQLite's lock held.
            yield tx
            if tx.begun:
                tx.begun.commit()
        except BaseException as error:
            if tx.begun:
                tx.begun.close()  # Rolls back, whatever state it is in.
            if not isinstance(error, self.driver.errors):
                raise
            raise self._explained(error) from None
        finally:
            if tx.begun:
                self.driver.release(tx.begun)

    def _explained(self, error: BaseException) -> RondelError:
        store, reason = f"The store at {self.driver.place}", excerpt(redact(str(error)), 300).rstrip(".")
        if not self.driver.is_outage(error):
            return StoreError(
                f"{store} refused a statement: {reason}. If its tables were changed or damaged, restore a backup. "
                "Otherwise please report this."
            )
        kind, fix = UnavailableError, "Check that it is reachable, writable and has room."
        if self.driver.is_wrong_setting(error):
            kind, fix = WrongSettingError, "Check RONDEL_DATABASE_URL and its password."
        elif self.driver.lacks_room():  # Even a read needs room, and SQLite then reports only an I/O error.
            fix = "The disk that holds the store is full. Make room."
        return kind(f"{store} cannot be used: {reason}. {fix}", code="STORE_UNAVAILABLE")
