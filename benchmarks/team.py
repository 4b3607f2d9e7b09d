"""What a turn costs each part of a shared set-up, for working out its size."""

from __future__ import annotations

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.rig import Rig, chain_of, spread
from rondel import Client
from rondel_store import Store
from rondel_store.runs import events

_RUNS, _TURNS = 20, 5
_WRITERS, _SECONDS = (1, 4, 16), 2


def sizing(rig: Rig) -> None:
    """20 runs of 5 turns at once, with a chunk for each token, on PostgreSQL and two workers"""
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from servers import Postgres, Temporal

    postgres, temporal = rig.enter_context(Postgres(synced=True)), rig.enter_context(Temporal())
    rig.env |= {"RONDEL_DATABASE_URL": (url := postgres.new_database()), "TEMPORAL_ADDRESS": temporal.address}
    workers = [psutil.Process(rig.server("worker").pid) for _ in range(2)]
    client = rig.enter_context(Client(env=rig.env))
    parts = {
        "workers": workers,
        "Temporal": _listening_on(temporal.port),
        "PostgreSQL": _listening_on(postgres.port),
    }

    def used() -> dict[str, float]:
        sql = "SELECT pg_database_size(current_database()), pg_current_wal_lsn() - '0/0'"
        size, log = postgres.run(sql, url.rpartition("/")[2])[0]
        cpu = {f"ms of CPU in {name}": _cpu_seconds(processes) * 1000 for name, processes in parts.items()}
        return cpu | {
            "KB in the store": size / 1000,
            "KB of write-ahead log": float(log) / 1000,
            "ms": time.monotonic() * 1000,
        }

    client.start(chain_of(_RUNS)).result()  # To warm up.
    rig.stream_each_token()
    rounds = []
    for _ in range(rig.repeats):
        before = used()
        assert all(
            run.result().turns == _TURNS for run in [client.start(chain_of(_TURNS)) for _ in range(_RUNS)]
        )
        rounds.append({name: (amount - before[name]) / (_RUNS * _TURNS) for name, amount in used().items()})
    for name in rounds[0]:
        print(f"  {spread([each[name] for each in rounds])} {name} a turn")
    connections = postgres.run("SELECT COUNT(*) FROM pg_stat_activity WHERE application_name = 'rondel'")[0][
        0
    ]
    print(
        f"  {max(each.memory_info().rss for each in workers) / 1e6:.0f} MB a worker; {connections} connections with the client's"
    )


def commits(rig: Rig) -> None:
    """commits a second that each add an event, by writers on one PostgreSQL whose disk takes 5 ms to sync"""
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from servers import Postgres

    postgres = rig.enter_context(Postgres(synced=True))
    url = postgres.new_database()
    for setting in ("commit_delay = 5000", "commit_siblings = 0"):
        postgres.run(f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting}")
    store = rig.enter_context(closing(Store(url)))

    def write(run_id: str, *, notifies_inside: bool) -> int:
        made, end = 0, time.monotonic() + _SECONDS
        while time.monotonic() < end:
            with store.write() as tx:
                events.add(tx, run_id, "turn_ended")
                if notifies_inside:
                    tx.run("NOTIFY rondel")
            made += 1
        return made

    for writers in _WRITERS:
        with ThreadPoolExecutor(writers) as threads:
            after, inside = (
                [
                    sum(threads.map(partial(write, notifies_inside=is_inside), map(str, range(writers))))
                    / _SECONDS
                    for _ in range(rig.repeats)
                ]
                for is_inside in (False, True)
            )
        print(
            f"  {writers:>2} writers: {spread(after, 0):<22}with a NOTIFY inside the transaction: {spread(inside, 0)}"
        )


def _listening_on(port: int) -> list[psutil.Process]:
    listeners = (
        each for each in psutil.net_connections() if each.status == "LISTEN" and each.laddr.port == port
    )
    return [psutil.Process(next(listeners).pid)]


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in (each for parent in processes for each in (parent, *parent.children(recursive=True))):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total
