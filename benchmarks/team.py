"""What a turn costs each part of a shared set-up, for working out its size."""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.rig import Rig, chain_of, spread
from rondel import Client

_RUNS, _TURNS = 60, 20


def sizing(rig: Rig) -> None:
    """60 runs of 20 turns at once, on PostgreSQL and two workers"""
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
