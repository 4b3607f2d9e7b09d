"""Large stores, made by copying the rows of real runs. Running them all would take hours."""

from __future__ import annotations

import sqlite3
import subprocess
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from benchmarks.rig import MODEL, Rig
from rondel import Client, Run

_NUMBER = "copies.number"


def copy_run(rig: Rig, original: str, copies: int) -> None:
    """Every row of the run, under other ids."""
    with closing(_open(rig)) as database, database:
        for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            if (key := "id" if table == "runs" else "run_id") in _columns(database, table):
                changed = {key: f"'copy-' || {_NUMBER}"} | ({"id": "NULL"} if table == "calls" else {})
                _copy(database, table, f"{key} = '{original}'", changed, 1, copies)


def finished_batch(rig: Rig, client: Client, run_id: str, count: int) -> Run:
    """Each item has a loop of two drafts. The first is really run."""
    refine = {"max_iterations": 2, "steps": [{"id": "draft", "prompt": "Item {{ item }}"}]}
    each = {"over": "input", "steps": [{"id": "refine", "repeat": refine}]}
    client.run(
        {"model": MODEL, "steps": [{"id": "rows", "for_each": each}]}, list(range(count)), id=run_id, limit=1
    )
    _copy_first_item(rig, run_id, count)
    return client.get(run_id)


def _copy_first_item(rig: Rig, run_id: str, count: int) -> None:
    def moved(column: str) -> dict[str, str]:
        return {column: f"replace({column}, 'rows[1]', 'rows[' || {_NUMBER} || ']')"}

    with closing(_open(rig)) as database, database:
        for table, column, changed in (
            ("calls", "path", {"id": "NULL"}),
            ("turns", "path", {"n": f"n + 2 * ({_NUMBER} - 1)"}),
            ("events", "path", {"seq": f"seq + 100 * {_NUMBER}"}),
            ("steps", "path", {}),
            ("loops", "path", {}),
            ("iterations", "loop", {}),
        ):
            inside = f"run_id = '{run_id}' AND {column} LIKE 'rows[1]%'"
            _copy(database, table, inside, moved(column) | changed, 2, count)
        _copy(database, "iterations", f"run_id = '{run_id}' AND loop = 'rows'", {"number": _NUMBER}, 2, count)
        sql = "UPDATE loops SET iterations = available, cap = available WHERE run_id = ? AND path = 'rows'"
        database.execute(sql, [run_id])


def finished_plan(rig: Rig, client: Client, run_id: str, count: int) -> None:
    """Each task makes a commit. The first is really run."""
    project = rig.folder / run_id
    project.mkdir()
    (project / "PLAN.md").write_text("".join(f"- [ ] Task number {number}\n" for number in range(count)))
    for words in ("init -q", "add -A", "-c user.name=A -c user.email=a@localhost commit -qm First"):
        subprocess.run(["git", *words.split()], cwd=project, check=True)
    steps = [{"prompt": "{{ item.text }}"}, {"shell": "date >> log"}, {"id": "check", "shell": "true"}]
    tasks = {"plan": "PLAN.md", "steps": [{"repeat": {"until": "check.ok", "steps": steps}}]}
    source = {"model": MODEL, "repo": str(project), "steps": [{"id": "rows", "for_each": tasks}]}
    assert client.run(source, id=run_id, limit=1).repository
    _copy_first_item(rig, run_id, count)


def finished_search(rig: Rig, client: Client, run_id: str, tries: int, cases: int) -> None:
    """An `optimize` in which every try was measured on every case, with a call for each. One case of one try is real."""
    loop = {
        "start": "'old'",
        "cases": list(range(cases)),
        "held_out": list(range(cases, cases + 30)),
        "concurrency": 20,
        "propose": [{"prompt": "Another"}],
        "measure": [
            {"when": f"draft != 'old' && case < {cases}", "prompt": "{{ case }}"},
            {"id": "right", "set": f"draft == 'old' ? case % 2 : case < {cases} ? 0.6 : 1"},
        ],
        "maximize": "right",
        "max_iterations": 1,
        "min_gain": 5,
    }
    client.run({"model": MODEL, "steps": [{"id": "search", "optimize": loop}]}, id=run_id)
    with closing(_open(rig)) as database, database:
        (real,) = database.execute(
            "SELECT path FROM calls WHERE run_id = ? ORDER BY id DESC", [run_id]
        ).fetchone()
        real = real.rpartition("/")[0]
        place = f"'search[' || ({_NUMBER} / {cases} + 2) || ']/try.1/case.' || ({_NUMBER} % {cases} + 1)"
        for table, column, changed in (
            ("calls", "path", {"id": "NULL"}),
            ("turns", "path", {"n": f"10000 + {_NUMBER}"}),
            ("events", "path", {"seq": f"seq + 100000 + 1000 * {_NUMBER}"}),
            ("steps", "path", {}),
            ("results", "address", {}),
        ):
            inside = f"run_id = '{run_id}' AND ({column} LIKE '{real}/%' OR {column} LIKE '{real}#%')"
            moved = {column: f"replace({column}, '{real}', {place})"}
            _copy(database, table, inside, moved | changed, 0, (tries - 1) * cases - 1)
        renumbered = {
            "seq": f"50000 + {_NUMBER}",
            "data": f"json_set(data, '$.iteration', {_NUMBER}, '$.cases', {cases})",
        }
        _copy(database, "events", f"run_id = '{run_id}' AND type = 'try_ended'", renumbered, 2, tries)


def _open(rig: Rig) -> sqlite3.Connection:
    return sqlite3.connect(Path(rig.env["RONDEL_HOME"], "rondel.db"))


def _columns(database: sqlite3.Connection, table: str) -> list[str]:
    return [row[1] for row in database.execute(f"PRAGMA table_info({table})")]


def _copy(
    database: sqlite3.Connection, table: str, which: str, changed: Mapping[str, str], first: int, last: int
) -> None:
    values = ", ".join(changed.get(name, f"{table}.{name}") for name in _columns(database, table))
    database.execute(
        f"WITH RECURSIVE copies(number) AS (SELECT {first} UNION ALL SELECT number + 1 FROM copies WHERE number < {last}), "
        f"originals AS MATERIALIZED (SELECT * FROM {table} WHERE {which}) "
        f"INSERT INTO {table} SELECT {values} FROM copies, originals AS {table}"
    )
