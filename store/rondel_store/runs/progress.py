"""Where a run is: its steps, loops, iterations and variables, as the workflow reports them.

A note can arrive twice or late, and a new epoch sends them all again. So every write here only ever
moves a row forward, and an event is added only when a row did move.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from rondel_core.address import Address
from rondel_core.messages.codec import encode
from rondel_core.messages.endings import SHORTFALLS, StopReason
from rondel_core.messages.progress import IterationNote, LoopNote, ProgressNotes
from rondel_core.messages.refs import Ref
from rondel_core.messages.verdict import Verdict, standing_of
from rondel_core.text import compact_json
from rondel_store.db.transaction import Json, Transaction, marks
from rondel_store.runs import events
from rondel_store.runs.values import Values

_NEXT_POSITION = "(SELECT COALESCE(MAX(seq), 0) + 1 FROM events WHERE run_id = ?)"
_ITERATIONS = (
    "SELECT number, value_ref, score, stop_reason, failure, checked, fell_short "
    "FROM iterations WHERE run_id = ? AND loop = ?"
)
_VERSIONS_AN_EPOCH = 2**40


@dataclass(frozen=True)
class StepRow:
    name: str
    path: Address
    status: str
    value_ref: Json


@dataclass(frozen=True)
class LoopRow:
    run_id: str
    path: Address
    position: int
    id: str
    kind: str
    cap: int
    scored: int
    """1 if a higher score is better, -1 if a lower score is, and 0 if the loop has no score."""
    iterations: int
    stop_reason: StopReason | None
    best_iteration: int | None
    items_key: str | None
    available: int
    marker_misses: int
    marker_doubt: str | None


@dataclass(frozen=True)
class IterationRow:
    number: int
    value_ref: Json
    score: float | None
    stop_reason: StopReason | None
    failure: str | None
    checked: int
    """For an item: whether it had a check."""
    fell_short: str | None
    """For an item: the first loop in it that fell short, if one did."""


@dataclass(frozen=True)
class ItemGroup:
    """Totals for the items of a `for_each` that have the same `stop_reason` and `checked`."""

    stop_reason: StopReason
    checked: int
    items: int
    scored: int
    score_sum: float | None


def apply(tx: Transaction, run_id: str, epoch: int, notes: ProgressNotes) -> bool:
    """Store the workflow's progress notes, and return whether any step, loop or iteration moved forward.

    Nothing moves while a new epoch repeats what an earlier epoch did.
    """
    moved = [_iteration(tx, run_id, ended) for ended in notes.iterations]
    moved += [_loop(tx, run_id, loop) for loop in notes.loops.values()]
    for path, (name, status, value) in notes.steps.items():
        if tx.run(
            f"INSERT INTO steps (run_id, path, position, name, status, value_ref) VALUES (?, ?, {_NEXT_POSITION}, ?, ?, ?) "
            "ON CONFLICT (run_id, path) DO UPDATE SET status = excluded.status, value_ref = excluded.value_ref "
            "WHERE steps.status IN ('running', 'failed') AND excluded.status NOT IN ('running', steps.status)",
            *(run_id, path, run_id, name, status, compact_json(value)),
        ):
            moved.append(True)
            events.add(
                tx, run_id, "step_started" if status == "running" else "step_ended", name, path, status=status
            )
    version = epoch * _VERSIONS_AN_EPOCH + notes.version
    set_variables(tx, run_id, notes.variables, version)
    if notes.output is not None:
        sql = "UPDATE runs SET output_ref = ?, output_version = ? WHERE id = ? AND output_version < ?"
        tx.run(sql, compact_json(notes.output), version, run_id, version)
    return any(moved)


def set_variables(tx: Transaction, run_id: str, variables: dict[str, Ref], version: int) -> None:
    for name, ref in variables.items():
        tx.run(
            "INSERT INTO variables (run_id, name, position, version, value_ref) "
            "VALUES (?, ?, (SELECT COUNT(*) FROM variables WHERE run_id = ?), ?, ?) "
            "ON CONFLICT (run_id, name) DO UPDATE SET version = excluded.version, value_ref = excluded.value_ref "
            "WHERE variables.version < excluded.version",
            *(run_id, name, run_id, version, compact_json(ref)),
        )


def variables(tx: Transaction, run_id: str) -> dict[str, Ref]:
    rows = tx.tuples("SELECT name, value_ref FROM variables WHERE run_id = ? ORDER BY position", run_id)
    return {name: json.loads(ref) for name, ref in rows}


def latest_steps(tx: Transaction, run_id: str, most: int) -> list[StepRow]:
    sql = "SELECT name, path, status, value_ref FROM steps WHERE run_id = ? ORDER BY position DESC LIMIT ?"
    return tx.rows(StepRow, sql, run_id, most)[::-1]


def latest_loops(tx: Transaction, run_id: str, most: int | None = None) -> list[LoopRow]:
    """At most `most` of the run's loops, in the order in which they started.

    Loops that are not inside another loop are chosen first, and then the latest inner loops.
    """
    sql = "SELECT * FROM loops WHERE run_id = ? ORDER BY path LIKE '%[%', position DESC LIMIT ?"
    return sorted(tx.rows(LoopRow, sql, run_id, most or 2**62), key=lambda row: row.position)


def loops_named(tx: Transaction, run_id: str, name: str | None) -> list[LoopRow]:
    """The inner loop whose path is exactly `name`, or else all the run's loops, for the caller to
    pick from.
    """
    exact = tx.rows(LoopRow, "SELECT * FROM loops WHERE run_id = ? AND path = ?", run_id, name)
    return exact if exact and exact[0].path.is_in_loop else latest_loops(tx, run_id)


def batches(tx: Transaction, run_id: str) -> list[LoopRow]:
    rows = tx.rows(LoopRow, "SELECT * FROM loops WHERE run_id = ? AND kind = 'for_each'", run_id)
    return sorted(rows, key=lambda row: row.position)


def loops_under(tx: Transaction, run_id: str, prefix: str) -> list[LoopRow]:
    starts, *bounds = tx.starting("path", prefix)
    rows = tx.rows(LoopRow, f"SELECT * FROM loops WHERE run_id = ? AND {starts}", run_id, *bounds)
    return sorted(rows, key=lambda row: row.position)


def fell_short(tx: Transaction, run_id: str, loop: str) -> list[int]:
    """The numbers of the items that failed or did not pass.

    The query's `NOT IN` test looks redundant, but it lets the database use the index `iterations_short`.
    """
    return tx.column(
        "SELECT number FROM iterations WHERE run_id = ? AND loop = ? "
        f"AND stop_reason NOT IN ('finished', 'passed') AND stop_reason IN ({marks(SHORTFALLS)})",
        *(run_id, loop, *SHORTFALLS),
    )


def loop(tx: Transaction, run_id: str, path: str) -> LoopRow | None:
    return tx.row(LoopRow, "SELECT * FROM loops WHERE run_id = ? AND path = ?", run_id, path)


def loop_cap(tx: Transaction, run_id: str, path: str) -> int | None:
    cap: int | None = tx.value("SELECT cap FROM loops WHERE run_id = ? AND path = ?", run_id, path)
    return cap


def scores(tx: Transaction, run_id: str, loop: str) -> list[float | None]:
    return tx.column(
        "SELECT score FROM iterations WHERE run_id = ? AND loop = ? ORDER BY number", run_id, loop
    )


def iteration(tx: Transaction, run_id: str, loop: str, number: int) -> IterationRow | None:
    return tx.row(IterationRow, f"{_ITERATIONS} AND number = ?", run_id, loop, number)


def iterations(tx: Transaction, run_id: str, loop: str) -> dict[int, IterationRow]:
    return {row.number: row for row in tx.rows(IterationRow, _ITERATIONS, run_id, loop)}


def has_minimizing_loop(tx: Transaction, run_id: str) -> bool:
    return bool(tx.value("SELECT 1 FROM loops WHERE run_id = ? AND scored < 0 LIMIT 1", run_id))


def _score_of_item(loop: LoopRow) -> str:
    return "score" if loop.scored else "inner_score"


def item_scores(tx: Transaction, loop: LoopRow) -> dict[int, float | None]:
    """The score of each item that has ended, by its number."""
    sql = f"SELECT number, {_score_of_item(loop)} FROM iterations WHERE run_id = ? AND loop = ?"
    return dict(tx.tuples(sql, loop.run_id, loop.path))


def item_groups(tx: Transaction, loop: LoopRow) -> list[ItemGroup]:
    score = _score_of_item(loop)
    sql = (
        f"SELECT stop_reason, checked, COUNT(*) AS items, COUNT({score}) AS scored, SUM({score}) AS score_sum "
        "FROM iterations WHERE run_id = ? AND loop = ? GROUP BY stop_reason, checked"
    )
    return tx.rows(ItemGroup, sql, loop.run_id, loop.path)


def _loop(tx: Transaction, run_id: str, note: LoopNote) -> bool:
    if moved := tx.run(
        "INSERT INTO loops (run_id, path, position, id, kind, cap, scored, iterations, stop_reason, best_iteration, "
        f"items_key, available, marker_misses, marker_doubt) VALUES (?, ?, {_NEXT_POSITION}, {'?, ' * 10}?) "
        "ON CONFLICT (run_id, path) DO UPDATE SET iterations = excluded.iterations, "
        "stop_reason = excluded.stop_reason, best_iteration = excluded.best_iteration, "
        "marker_misses = excluded.marker_misses, marker_doubt = excluded.marker_doubt "
        "WHERE excluded.iterations > loops.iterations OR (excluded.iterations = loops.iterations "
        "AND COALESCE(loops.stop_reason, '') IN ('', 'failed') AND excluded.stop_reason <> COALESCE(loops.stop_reason, ''))",
        *(
            run_id,
            note.path,
            run_id,
            note.id,
            note.kind,
            note.cap,
            -1 if note.minimizes else int(note.scored),
        ),
        *(note.iterations, note.stop_reason, note.best_iteration, note.items, note.available),
        *(note.marker_misses, note.marker_doubt),
    ):
        data: dict[str, Any] = {"kind": note.kind, "iteration": note.iterations, "max_iterations": note.cap}
        if note.stop_reason:
            data |= {"stop_reason": note.stop_reason, "best_iteration": note.best_iteration}
        events.add(
            tx, run_id, "loop_ended" if note.stop_reason else "iteration_started", note.id, note.path, **data
        )
    return bool(moved)


def _iteration(tx: Transaction, run_id: str, note: IterationNote) -> bool:
    verdict = note.verdict or Verdict()
    if moved := tx.run(
        "INSERT INTO iterations (run_id, loop, number, value_ref, score, stop_reason, failure, checked, fell_short, inner_score) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (run_id, loop, number) DO UPDATE SET "
        "value_ref = excluded.value_ref, score = excluded.score, stop_reason = excluded.stop_reason, failure = NULL, "
        "checked = excluded.checked, fell_short = excluded.fell_short, inner_score = excluded.inner_score "
        "WHERE iterations.failure IS NOT NULL AND excluded.failure IS NULL",
        *(run_id, note.loop, note.number, compact_json(note.value), note.score, note.stop_reason),
        encode(note.failure).decode() if note.failure else None,
        *(int(verdict.checked), verdict.fell_short, verdict.score),
    ):
        error = note.failure and Values(tx, run_id).resolve(note.failure.message)
        data = {
            "iteration": note.number,
            "score": note.score,
            "stop_reason": note.stop_reason,
            "error": error,
            **({"verdict": standing_of(note.stop_reason, verdict)} if note.stop_reason else {}),
        }
        events.add(tx, run_id, "iteration_ended", note.loop.step_id, note.loop, **data)
    return bool(moved)
