"""Renewing this worker's lease. Each renewal also looks for ended runs and for lost workers.

The renewals run on their own thread, so that a busy event loop does not make the worker look dead.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from rondel_core.errors import UnavailableError
from rondel_store import Store, Transaction
from rondel_store.billing import ledger
from rondel_store.coordination import leases
from rondel_store.coordination.leases import LEASE_SECONDS
from rondel_store.runs import runs
from rondel_worker.duties import Duties

_TICK_SECONDS = 0.25


class LeaseKeeper:
    def __init__(
        self,
        store: Store,
        duties: Duties,
        worker_id: str,
        about: Mapping[str, Any],
        busy_runs: Callable[[], set[str]],
        on_ended: Callable[[set[str]], object],
        on_followed: Callable[[set[str]], object],
    ) -> None:
        self._store = store
        self._duties = duties
        self._worker_id = worker_id
        self._about = about
        self._busy_runs = busy_runs
        self._on_ended = on_ended
        self._on_followed = on_followed
        self._queues: set[str] = set()
        self._joined: set[str] = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="rondel-lease", daemon=True)
        self._renewed_at = self._steady_since = time.time()
        self.lost_workers: list[str] = []

    def start(self) -> None:
        self._thread.start()

    def is_current(self) -> bool:
        return time.time() - self._renewed_at < LEASE_SECONDS

    def has_joined(self, queue: str) -> bool:
        return queue in self._joined

    def join_queues(self, queues: Collection[str]) -> None:
        self._queues.update(queues)
        with self._store.write(synced=False) as tx:
            leases.register(tx, self._worker_id, queues, self._about)
        self._joined.update(queues)

    def leave_queue(self, queue: str) -> None:
        self._queues.discard(queue)
        self._joined.discard(queue)
        with suppress(UnavailableError), self._store.write(synced=False) as tx:
            leases.leave_queue(tx, self._worker_id, queue)

    def stop(self, *, clean: bool) -> None:
        """Stop renewing the lease and, if the stop is `clean`, remove the lease from the store.

        After an unclean stop the lease is left to expire, so that other workers take over the unfinished
        work.
        """
        self._stopping.set()
        self._thread.join(timeout=5)
        if clean:
            with suppress(UnavailableError), self._store.write(synced=False) as tx:
                ledger.orphan_calls(tx, self._worker_id)
                leases.remove(tx, self._worker_id)

    def _keep(self) -> None:
        while not self._stopping.is_set():
            with self._duties.guarding("lease"):
                self._tick()
            self._stopping.wait(_TICK_SECONDS)

    def _renew(self, tx: Transaction) -> None:
        """Renew the lease, and correct the store's list of the queues that this worker serves.

        That list can be out of date if a change to it failed during an outage of the store.
        """
        registered = leases.renew(tx, self._worker_id)
        # Read the store's list before `_queues`. `join_queues` writes them in the opposite order, so a queue
        # that another thread is joining is never removed from the list here.
        listed = set(leases.queues_of(tx, self._worker_id))
        wanted = set(self._queues)
        if not registered or wanted - listed:
            leases.register(tx, self._worker_id, wanted - listed, self._about)
        for queue in listed - wanted:
            leases.leave_queue(tx, self._worker_id, queue)

    def _tick(self) -> None:
        with self._store.write(synced=False) as tx:
            self._renew(tx)
            busy = self._busy_runs()
            ended = runs.ended_among(tx, busy)
            self._on_followed(runs.followed_among(tx, busy))
            others, store_time = [lease for lease in leases.every(tx) if lease.id != self._worker_id], tx.now
        if ended:
            self._on_ended(ended)
        # If this worker's own renewals were interrupted (a store outage, a laptop's sleep), the other
        # workers' probably were too. So give them one full lease period to renew before an expired lease
        # counts as lost.
        now = time.time()
        if now - self._renewed_at > LEASE_SECONDS / 2:
            self._steady_since = now
        self._renewed_at = now
        steady = now - self._steady_since > LEASE_SECONDS
        self.lost_workers = [
            lease.id for lease in others if lease.process_gone or (steady and not lease.alive(store_time))
        ]
