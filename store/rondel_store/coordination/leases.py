"""Which workers are alive. A lease only makes recovery quick: a wrong guess costs one repeated call."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from rondel_store.coordination import claims
from rondel_store.db.transaction import Transaction
from rondel_store.runs.runs import RunRow

LEASE_SECONDS = 3.0


@dataclass(frozen=True)
class Lease:
    id: str
    host: str
    pid: int
    seen_at: float

    @property
    def process_gone(self) -> bool:
        """Whether the worker's process is known to have ended, so that its lease need not be waited out.

        This can be known only on the worker's own host.
        """
        if self.host != this_host() or os.name != "posix":
            return False
        try:
            os.kill(self.pid, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False

    @property
    def process_alive(self) -> bool:
        """Whether the worker's process is known to be running, which only its own host can tell.

        A zombie, which has ended but has not been reaped by its parent, does not count as running.
        """
        if self.host != this_host() or self.process_gone:
            return False
        with suppress(OSError):
            return Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2][:1] != "Z"
        return True

    def alive(self, now: float) -> bool:
        return now - self.seen_at < LEASE_SECONDS and not self.process_gone


@cache
def this_host() -> str:
    """A name for this host that differs wherever process ids differ.

    Containers can share a host name, so on Linux the boot id and the PID namespace are added.
    """
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        return f"{platform.node()}/{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"
    return platform.node()


def renew(tx: Transaction, worker_id: str) -> bool:
    """Renew a worker's lease.

    Returns False if it has none, because it is new or because other workers gave it up for lost.
    """
    return bool(tx.run("UPDATE workers SET seen_at = ? WHERE id = ?", tx.now, worker_id))


def register(tx: Transaction, worker_id: str, queues: Iterable[str], about: Mapping[str, Any]) -> None:
    tx.insert(
        "workers", id=worker_id, host=this_host(), pid=os.getpid(), seen_at=tx.now, about=json.dumps(about)
    )
    for queue in queues:
        tx.insert("pollers", queue=queue, worker_id=worker_id)


def leave_queue(tx: Transaction, worker_id: str, queue: str) -> None:
    tx.run("DELETE FROM pollers WHERE queue = ? AND worker_id = ?", queue, worker_id)


def remove(tx: Transaction, worker_id: str) -> None:
    tx.run("DELETE FROM pollers WHERE worker_id = ?", worker_id)
    tx.run("DELETE FROM workers WHERE id = ?", worker_id)


def every(tx: Transaction) -> list[Lease]:
    return tx.rows(Lease, "SELECT id, host, pid, seen_at FROM workers")


def live_workers(tx: Transaction) -> set[str]:
    return {lease.id for lease in every(tx) if lease.alive(tx.now)}


def pollers_of(tx: Transaction, queue: str) -> set[str]:
    return set(tx.column("SELECT worker_id FROM pollers WHERE queue = ?", queue))


def serving(tx: Transaction, queue: str) -> dict[str, dict[str, Any]]:
    """What each live worker of a queue says about itself."""
    live = pollers_of(tx, queue) & live_workers(tx)
    rows = tx.tuples("SELECT id, about FROM workers")
    return {worker_id: json.loads(about) for worker_id, about in rows if worker_id in live}


def queues_of(tx: Transaction, worker_id: str) -> list[str]:
    return tx.column("SELECT queue FROM pollers WHERE worker_id = ?", worker_id)


def is_served(tx: Transaction, queue: str) -> bool:
    return not pollers_of(tx, queue).isdisjoint(live_workers(tx))


def has_a_worker(tx: Transaction, run: RunRow) -> bool:
    """Whether a live worker serves the run's queue, and has not left the run for lack of a function."""
    return is_served(tx, run.queue) and claims.lacking(tx, run.id) is None


def claimed_runs(tx: Transaction, worker_id: str) -> set[str]:
    return set(tx.column("SELECT run_id FROM claims WHERE worker_id = ?", worker_id))


def shell_mark(queue: str) -> str:
    """The name of a queue that exists only as a marker.

    A worker registers as its poller to tell other workers that it allows shell steps on `queue`.
    """
    return f"{queue}+shell"
