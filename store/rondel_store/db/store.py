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
    """The database, as a source of transactions.

    It is safe to share between threads. It connects, and applies migrations, on first use.
    """

    def __init__(self, url: str) -> None:
        self.driver = driver_for(url)
        self._opening = threading.Lock()
        self._migrated = False

    def read(self) -> AbstractContextManager[Transaction]:
        """A consistent view that blocks no writer."""
        self._ensure_open()
        return self._transaction(write=False, synced=False)

    def write(self, *, synced: bool = True) -> AbstractContextManager[Transaction]:
        """A write transaction. With `synced=False` the commit is quicker, but a power cut may lose it."""
        self._ensure_open()
        return self._transaction(write=True, synced=synced)

    def identity(self) -> str:
        """The store's id. It does not depend on the URL used, and a restored copy has the same id."""
        with self.read() as tx:
            return migrations.fingerprint(tx)

    def will_recover_from(self, error: UnavailableError) -> bool:
        """Whether the error is an outage of the store that is worth waiting out.

        A database server usually comes back, but a SQLite file that cannot be written needs the user's help.
        """
        return error.code == "STORE_UNAVAILABLE" and not self.driver.local

    def scrub(self) -> None:
        """Empty SQLite's write-ahead log, which may still hold text that was deleted."""
        if self.driver.local:
            with suppress(*self.driver.errors), closing(self.driver.connect()) as connection:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def shrink(self) -> None:
        """Return SQLite's free pages to the disk, which blocks writers meanwhile.

        This does nothing on PostgreSQL, which reuses its free space.
        """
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
                _ = tx.connection  # Begin at once, so that `tx.now` is read with SQLite's write lock held.
            yield tx
            if tx.begun:
                self.driver.commit(tx.begun, tx.announcements)
        except BaseException as error:
            if tx.begun:
                tx.begun.close()  # Closing rolls back, whatever state the connection is in.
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
