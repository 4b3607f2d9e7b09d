"""Whether everyday work slows down as the store grows."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil

from benchmarks.rig import RONDEL, Rig, chain_of, spread
from rondel import Client
from rondel_store.db.store import Store

_SIZES = (10_000, 1_000_000)
_CALLS_A_RUN, _TURNS = 20, 20
_DAY = 86400


def ledger(rig: Rig) -> None:
    """at 10,000 and 1,000,000 ledger rows, in ms"""
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from servers import Postgres

    postgres = rig.enter_context(Postgres(synced=True))
    (home := Path(rig.env["RONDEL_HOME"])).mkdir()
    (home / "config.toml").write_text("[budget]\ndaily_usd = 100000\n")
    for kind in ("SQLite", "PostgreSQL"):
        clients = []
        for size in _SIZES:
            url = f"sqlite:///{rig.folder}/{size}.db" if kind == "SQLite" else postgres.new_database()
            clients.append(rig.enter_context(Client(env=rig.env | {"RONDEL_DATABASE_URL": url})))
            clients[-1].run(chain_of(_CALLS_A_RUN), id="first")
            _fill(url, size)
        for name, measure in (
            ("a turn under a daily cap", _turn),
            ("status, by an id's start", partial(_timed, _status)),
            ("list", partial(_timed, lambda client: client.list(limit=20))),
            ("resume", _resume),
        ):
            rounds = [[measure(client) * 1000 for client in clients] for _ in range(rig.repeats)]
            small, large = zip(*rounds, strict=True)
            ratio = statistics.median(large) / statistics.median(small)
            print(f"  {kind:<12}{name:<26}{spread(small):<26}{spread(large):<26}{ratio:.2f}", flush=True)


def export(rig: Rig) -> None:
    """`rondel cost --csv` at 100,000 and 1,000,000 calls; one run of each"""
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from servers import Postgres

    postgres = rig.enter_context(Postgres())
    for kind in ("SQLite", "PostgreSQL"):
        most = []
        for size in (100_000, 1_000_000):
            url = f"sqlite:///{rig.folder}/{size}.db" if kind == "SQLite" else postgres.new_database()
            env = rig.env | {"RONDEL_DATABASE_URL": url}
            with Client(env=env) as client:
                client.run(chain_of(_CALLS_A_RUN), id="first")
            _fill(url, size)
            began, lines, megabytes = time.monotonic(), 0, 0.0
            with psutil.Popen(
                [*RONDEL, "cost", "--csv"], env=os.environ | env, stdout=subprocess.PIPE
            ) as process:
                for lines, _ in enumerate(process.stdout):
                    if lines % 5000 == 1:
                        megabytes = max(megabytes, process.memory_info().rss / 1e6)
            assert lines == size
            most.append(megabytes)
            print(
                f"  {kind:<12}{size:>9,} calls: {megabytes:.0f} MB, {time.monotonic() - began:.0f} s",
                flush=True,
            )
        print(f"  {kind:<12}memory {most[1] / most[0]:.2f} of the smaller")


def _timed(work: Callable[[Client], object], client: Client) -> float:
    """In this process, since a command's start-up would hide any growth."""
    began = time.perf_counter()
    work(client)
    return time.perf_counter() - began


def _turn(client: Client) -> float:
    return _timed(lambda client: client.run(chain_of(_TURNS)), client) / _TURNS


def _status(client: Client) -> None:
    queries = client._client._runner.service.queries
    queries.status(queries.id_from_prefix("firs"))


def _resume(client: Client) -> float:
    """Of a run that no worker has begun."""
    run = client.start(chain_of(1))
    return _timed(lambda client: client.resume(run.id), client)


def _fill(url: str, rows: int) -> None:
    """Copies of the first run and its calls, spread over the last hundred days."""
    copies = rows // _CALLS_A_RUN - 1
    numbers = f"WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {copies})"
    earlier = f"- (({copies} - n + 1) * {100 * _DAY / copies})"
    with closing(Store(url)) as store, store.write() as tx:
        for table, key, times in (("runs", "id", ("created_at", "ended_at")), ("calls", "run_id", ("at",))):
            described = tx.connection.cursor().execute(f"SELECT * FROM {table} LIMIT 0").description
            columns = [column[0] for column in described if (table, column[0]) != ("calls", "id")]
            changed = {key: "'copy-' || n"} | {name: f"{name} {earlier}" for name in times}
            tx.run(
                f"{numbers} INSERT INTO {table} ({', '.join(columns)}) "
                f"SELECT {', '.join(changed.get(name, name) for name in columns)} "
                f"FROM copies, (SELECT * FROM {table} WHERE {key} = 'first' LIMIT {_CALLS_A_RUN}) AS first"
            )
        tx.run("DELETE FROM totals")  # So that the day's total is worked out again.
        if not store.driver.local:
            tx.run("ANALYZE")
