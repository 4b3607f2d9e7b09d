"""Each run's turns, in the order that they were recorded."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rondel_core.address import Address
from rondel_store.db.transaction import Transaction, marks
from rondel_store.runs import events

NO_ANSWER = ("summary", "bad_summary", "overflow")
"""The values of `note` that mark a turn as part of a compaction, and so not a step's answer."""


@dataclass(frozen=True)
class TurnRow:
    """A row of the transcript: a model's reply, or a steer if `model` is None."""

    address: Address
    step: str | None
    path: str
    iteration: int | None
    text_key: str
    party: int | None = None
    speaker: str | None = None
    model: str | None = None
    reasoning_key: str | None = None
    request_key: str | None = None
    tool_calls_key: str | None = None
    usd: int | None = None
    note: str | None = None
    reused: int = 0
    run_id: str = ""
    n: int = 0
    at: float = 0
    """`run_id`, `n` and `at` are set by `add`."""


def count(tx: Transaction, run_id: str) -> int:
    return int(tx.value("SELECT COALESCE(MAX(n), 0) FROM turns WHERE run_id = ?", run_id))


def model_turns(tx: Transaction, run_id: str) -> int:
    return int(tx.value("SELECT COUNT(model) FROM turns WHERE run_id = ?", run_id))


def first_answer(tx: Transaction, run_id: str) -> int | None:
    sql = f"SELECT n FROM turns WHERE run_id = ? AND model IS NOT NULL AND COALESCE(note, '') NOT IN ({marks(NO_ANSWER)})"
    number: int | None = tx.value(f"{sql} ORDER BY n LIMIT 1", run_id, *NO_ANSWER)
    return number


def add(tx: Transaction, run_id: str, turn: TurnRow) -> None:
    turn = replace(turn, run_id=run_id, n=count(tx, run_id) + 1, at=tx.now)
    tx.insert("turns", **vars(turn))
    events.add(tx, run_id, "turn_ended", turn.step, turn.path, n=turn.n, **events.of_call(turn.address))


def amend_last(tx: Transaction, run_id: str, turn: TurnRow) -> None:
    """Replace the content of the latest turn at `turn.address`.

    That turn holds a reply that was stored raw because it could not be read, and `turn` holds it parsed.
    """
    tx.run(
        "UPDATE turns SET text_key = ?, reasoning_key = ?, tool_calls_key = ?, note = ? "
        "WHERE run_id = ? AND n = (SELECT MAX(n) FROM turns WHERE run_id = ? AND address = ?)",
        *(turn.text_key, turn.reasoning_key, turn.tool_calls_key, turn.note, run_id, run_id, turn.address),
    )


def after(tx: Transaction, run_id: str, number: int, most: int | None = None) -> list[TurnRow]:
    sql = "SELECT * FROM turns WHERE run_id = ? AND n > ? ORDER BY n LIMIT ?"
    return tx.rows(TurnRow, sql, run_id, number, 2**62 if most is None else most)


def later_requests(tx: Transaction, turn: TurnRow, most: int) -> list[str]:
    """The keys of the requests of the next turns of the same step."""
    sql = "SELECT request_key FROM turns WHERE run_id = ? AND n > ? AND path = ? AND model IS NOT NULL ORDER BY n LIMIT ?"
    return tx.column(sql, turn.run_id, turn.n, turn.path, most)
