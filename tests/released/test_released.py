"""What users wrote against a release, or stored with it, works with this one. `record.py` makes the files."""

import gzip
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from kinds import KINDS, WIDE, answer, run_of
from released.reading import as_far_as, everything_about
from released.surface import surface
from rondel import Client
from rondel_client.submit.validation import validate
from rondel_store import Store
from rondel_store.db import migrations
from servers import Temporal

HERE = Path(__file__).parent
every_release = pytest.mark.parametrize(
    "release", sorted(path.parent.name for path in HERE.glob("*/store.db.gz"))
)


def recorded(release, name):
    return json.loads(gzip.decompress((HERE / release / f"{name}.json.gz").read_bytes()))


def test_no_public_name_has_gone_and_none_came_unnoticed():
    known, now = set((HERE / "surface.txt").read_text().splitlines()), set(surface())
    for line in [line for line in known - now if " needs only:" in line]:
        name, _, needed = line.partition(" needs only:")
        (today,) = [each for each in now if each.startswith(f"{name} needs only:")] or [None]
        if today and set(today.partition(":")[2].split()) <= set(
            needed.split()
        ):  # Needing less breaks nobody.
            known = known - {line} | {today}
    assert sorted(known - now) == [], "Users' programs rely on these."
    assert sorted(now - known) == [], "If these are meant to be public for good, see record.py."


@every_release
def test_flows_are_still_valid(release):
    assert {
        name: validate(each).errors
        for name, each in recorded(release, "flows").items()
        if not validate(each).valid
    } == {}


@pytest.fixture
def old_store(release, rondel_env, store_kind, monkeypatch):
    Path("rondel.db").write_bytes(gzip.decompress((HERE / release / "store.db.gz").read_bytes()))
    if store_kind == "sqlite":
        return
    with closing(sqlite3.connect("rondel.db")) as source, monkeypatch.context() as patch:
        applied = [name for (name,) in source.execute("SELECT name FROM rondel_migrations")]
        patch.setattr(
            migrations,
            "MIGRATIONS",
            {name: sql for name, sql in migrations.MIGRATIONS.items() if name in applied},
        )
        with closing(Store(rondel_env["RONDEL_DATABASE_URL"])) as store, store.write() as tx:
            for table in tx.column(
                "SELECT tablename FROM pg_tables WHERE schemaname = 'public' AND tablename <> 'rondel_migrations'"
            ):
                for row in source.execute(f"SELECT * FROM {table}"):
                    tx.run(
                        f"INSERT INTO {table} OVERRIDING SYSTEM VALUE VALUES ({', '.join('?' * len(row))})",
                        *row,
                    )
            tx.run("SELECT setval(oid, 100000) FROM pg_class WHERE relkind = 'S'")


@every_release
@pytest.mark.both_stores
def test_a_store_opens_whole_and_its_runs_go_on(release, old_store, model, store_kind):
    """On a Temporal that has never heard of them."""
    model.script(answer)
    with Client() as client:
        for run, then in recorded(release, "runs").items():
            assert as_far_as(then, everything_about(client.get(run))) == then, run
    with Temporal() as temporal, Client(worker=True, env={"TEMPORAL_ADDRESS": temporal.address}) as client:
        kinds = {
            run.id: run.id[5:].rpartition("_")[0]
            for run in client.list()
            if run.id.endswith(("_cut", "_failed"))
        }
        paid_for = {run: len(client.get(run).transcript()) for run in kinds}
        client.get("case-asking").approve(comment="Late")
        for run in (*kinds, "case-asking"):
            client.get(run).resume(detach=True)
        assert client.get("case-asking").result().stop_reason == "finished"
        for run, kind in kinds.items():
            client.get(run).result()
            # The endpoint has another port now, so tool calls get new ids, and a reply's digest covers those.
            end = len("reply #1") if kind == "tools" and release != "0.1.0" else None
            now, clean = (
                [(turn.path, turn.text[:end], turn.tool_results) for turn in client.get(each).transcript()]
                for each in (run, f"case-{kind}")
            )
            assert sorted(now) == sorted(clean) if kind in WIDE else now == clean, run
            assert sum(run_of(request) == run for request in model.requests) == len(clean) - paid_for[run]
    assert len(kinds) > len(KINDS)
