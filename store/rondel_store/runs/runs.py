"""A run's row, from its creation to its end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rondel_core.billing.economy import Asked, Economy
from rondel_core.messages.codec import encode
from rondel_core.messages.endings import Failure, StopReason
from rondel_core.messages.refs import Ref
from rondel_core.messages.submission import ReplayMode
from rondel_core.messages.verdict import Standing, Verdict, standing_of
from rondel_core.text import compact_json
from rondel_store.db.transaction import Json, Transaction, escape_for_like, marks
from rondel_store.runs import clocks, events, notices, parked, results
from rondel_store.runs.values import Values

_PAGE = 500
_OWN_QUEUES = "rondel-run."


@dataclass(frozen=True)
class RunRow:
    id: str
    stamp: str
    flow: str
    flow_hash: str
    submission_key: str
    status: str
    """The stored status. It is never `waiting`, which readers work out from leases and claims."""
    stop_reason: StopReason | None
    epoch: int
    queue: str
    own_queue: int
    created_at: float
    ended_at: float | None
    forked_from: str | None
    parent: str | None
    """The id of a user's workflow that starts the first epoch as its child."""
    output_ref: Json
    output_version: int
    ended_early: int
    failure: str | None
    notify: Json
    paused: int
    deleted: int
    followed_until: float
    max_wait: float | None
    """A `max_wait` that was given at the start or at a resume. It overrides the flow's."""
    replay: ReplayMode | None
    """A replay mode that was given at the start or at a resume. It overrides each step's."""
    parent_run: str | None
    parent_address: str | None
    """The address of the step of `parent_run` inside which this run was started."""
    stopped_by: str | None
    """The scope of the parent's budget that stopped this run, if one did."""

    compacts: int
    """1 if a resume has turned compaction on for all the run's steps."""
    verdict: Standing | None
    """None until the run has ended."""
    fell_short: str | None
    """The first loop or item that fell short, if one did."""
    resumed_in: str | None
    resumed_at_address: str | None
    resumers_budgets: str | None
    """`resumed_in`, `resumed_at_address` and `resumers_budgets` hold the run's `family.Resumer`."""
    unheard_unpauses: int
    """How often a pause or a wait for batches has ended since the workflow was last woken. Above 0, a signal is owed."""
    log: str | None
    """The file that gets the run's progress, if it was sent to the background."""
    adoptable: int
    """1 if a shared worker may take the run over once the process that submitted it is gone."""
    economy_given: str | None
    """The `economy` that was asked for. The next two are what it meant at that moment."""
    economy_until: float | None
    economy_seconds: float | None
    dismissed: int
    """1 if a person has seen how it ended, and wants it off the list of what needs one."""

    @property
    def economy(self) -> Economy | None:
        return None if self.economy_until is None else Economy(self.economy_until, self.economy_seconds or 0)

    @property
    def ended(self) -> bool:
        return self.status != "running"

    @property
    def workflow_id(self) -> str:
        return f"{self.id}.{self.stamp}.{self.epoch}"


@dataclass(frozen=True)
class Filter:
    status: str | None = None
    flow: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    since: float | None = None
    until: float | None = None
    search: str | None = None
    verdict: str | None = None
    stop_reason: str | None = None

    def where(self, time_column: str = "runs.created_at", tagged: str = "runs.id") -> tuple[str, list[Any]]:
        clauses = ["1 = 1"]
        values: list[Any] = []
        for test, moment in ((">=", self.since), ("<", self.until)):
            if moment is not None:
                clauses.append(f"{time_column} {test} ?")
                values.append(moment)
        for column in ("status", "flow", "verdict", "stop_reason"):
            if (value := getattr(self, column)) is not None:
                clauses.append(f"runs.{column} = ?")
                values.append(value)
        if self.search:
            clauses.append(
                "(LOWER(runs.flow) LIKE LOWER(?) ESCAPE '!' OR LOWER(runs.id) LIKE LOWER(?) ESCAPE '!')"
            )
            values += [f"%{escape_for_like(self.search)}%"] * 2
        for name, value in self.tags.items():
            clauses.append(f"{tagged} IN (SELECT run_id FROM tags WHERE name = ? AND value = ?)")
            values += [name, value]
        return " AND ".join(clauses), values


def create(tx: Transaction, tags: Mapping[str, str], **columns: Any) -> bool:
    """Create a run with its tags and its first event. Returns False if the id is taken."""
    if not tx.insert("runs", status="running", epoch=1, created_at=tx.now, **columns):
        return False
    for name, value in tags.items():
        tx.insert("tags", run_id=columns["id"], name=name, value=value)
    events.add(tx, columns["id"], "run_started", flow=columns["flow"])
    return True


def own_queue(run_id: str, stamp: str) -> str:
    """The queue of a run that one process works on alone."""
    return f"{_OWN_QUEUES}{run_id}.{stamp}"


def is_own_queue(queue: str) -> bool:
    return queue.startswith(_OWN_QUEUES)


def get(tx: Transaction, run_id: str, *, lock: bool = False) -> RunRow | None:
    """Read a run's row. Every transaction that writes to a run must first take its lock, with `lock=True`."""
    return tx.row(RunRow, f"SELECT * FROM runs WHERE id = ? {tx.driver.row_lock if lock else ''}", run_id)


def is_paused(tx: Transaction, run_id: str) -> bool:
    return bool(tx.value("SELECT paused FROM runs WHERE id = ?", run_id))


def lock_and_see_if_deleted(tx: Transaction, run_id: str) -> bool:
    return bool(tx.value(f"SELECT deleted FROM runs WHERE id = ? {tx.driver.row_lock}", run_id))


def ids_starting(tx: Transaction, prefix: str, most: int) -> list[str]:
    starts, *bounds = tx.starting("id", prefix)
    return tx.column(
        f"SELECT id FROM runs WHERE {starts} ORDER BY id {tx.driver.bytewise} LIMIT ?", *bounds, most
    )


def newest(
    tx: Transaction, only: Filter, most: int | None = None, before: RunRow | None = None
) -> list[RunRow]:
    where, values = only.where()
    if before:
        where, values = f"{where} AND (created_at, id) < (?, ?)", [*values, before.created_at, before.id]
    sql = f"SELECT * FROM runs WHERE {where} ORDER BY created_at DESC, id DESC LIMIT ?"
    return tx.rows(RunRow, sql, *values, 2**62 if most is None else most)


def running_on(tx: Transaction, queue: str) -> list[RunRow]:
    sql = "SELECT * FROM runs WHERE status = 'running' AND queue = ? ORDER BY created_at"
    return tx.rows(RunRow, sql, queue)


def forks_of(tx: Transaction, run_id: str) -> list[RunRow]:
    return tx.rows(RunRow, "SELECT * FROM runs WHERE forked_from = ? ORDER BY created_at", run_id)


def fallen_short(tx: Transaction, since: float) -> list[RunRow]:
    """The runs that failed, ran out of budget or did not pass with a repository's items. Newest first.

    Those that were forked, deleted or dismissed are left out. So is a run that another run started.
    If that one failed, its parent is listed, however the parent ended.
    """
    has_items = f"SELECT 1 FROM events WHERE run_id = runs.id AND type = 'item_settled' AND {events.IS_RARE}"
    recent = (
        "verdict IN ('not_passed', 'failed') AND ended_at >= ? "
        f"AND (verdict = 'failed' OR stop_reason = 'budget' OR EXISTS ({has_items}))"
    )
    sql = (
        f"SELECT * FROM runs WHERE id IN (SELECT COALESCE(parent_run, id) FROM runs WHERE {recent} "
        "AND (parent_run IS NULL OR verdict = 'failed')) "
        "AND verdict <> 'cancelled' AND deleted = 0 AND dismissed = 0 AND parent_run IS NULL "
        "AND NOT EXISTS (SELECT 1 FROM runs AS fork WHERE fork.forked_from = runs.id) ORDER BY ended_at DESC"
    )
    return tx.rows(RunRow, sql, since)


def failed_child(tx: Transaction, run_id: str) -> RunRow | None:
    return tx.row(RunRow, "SELECT * FROM runs WHERE parent_run = ? AND verdict = 'failed' LIMIT 1", run_id)


def dismiss(tx: Transaction, run_id: str) -> None:
    tx.run("UPDATE runs SET dismissed = 1 WHERE id = ? AND status <> 'running'", run_id)


def adoptable(tx: Transaction, created_before: float) -> list[RunRow]:
    """The live runs that a process submitted to work on by itself, whether or not that process is alive."""
    sql = "SELECT * FROM runs WHERE adoptable = 1 AND own_queue = 1 AND status = 'running' AND created_at < ?"
    return tx.rows(RunRow, sql, created_before)


def ended_among(tx: Transaction, run_ids: set[str]) -> set[str]:
    sql = f"SELECT id FROM runs WHERE status = 'running' AND id IN ({marks(run_ids)})"
    return run_ids - set(tx.column(sql, *run_ids)) if run_ids else set()


def followed_among(tx: Transaction, run_ids: set[str]) -> set[str]:
    sql = f"SELECT id FROM runs WHERE followed_until > ? AND id IN ({marks(run_ids)})"
    return set(tx.column(sql, tx.now, *run_ids)) if run_ids else set()


def follow(tx: Transaction, run_id: str, seconds: float) -> None:
    tx.run("UPDATE runs SET followed_until = ? WHERE id = ?", tx.now + seconds, run_id)


def set_paused(tx: Transaction, run_id: str, paused: bool) -> None:
    if tx.run("UPDATE runs SET paused = ? WHERE id = ? AND paused <> ?", int(paused), run_id, int(paused)):
        events.add(tx, run_id, "run_paused" if paused else "run_unpaused")
        if not paused:
            owe_a_wake(tx, run_id)


def owe_a_wake(tx: Transaction, run_id: str) -> None:
    tx.run("UPDATE runs SET unheard_unpauses = unheard_unpauses + 1 WHERE id = ?", run_id)


def note_woken(tx: Transaction, seen: RunRow) -> None:
    """Record that the run's workflow has been signalled that its pause is over.

    If another pause has ended since `seen` was read, nothing changes, because another signal is needed.
    """
    sql = "UPDATE runs SET unheard_unpauses = 0 WHERE id = ? AND unheard_unpauses = ?"
    tx.run(sql, seen.id, seen.unheard_unpauses)


def set_max_wait(tx: Transaction, run_id: str, seconds: float) -> None:
    tx.run("UPDATE runs SET max_wait = ? WHERE id = ?", seconds, run_id)


def set_economy(tx: Transaction, run_id: str, asked: Asked) -> None:
    sql = "UPDATE runs SET economy_given = ?, economy_until = ?, economy_seconds = ? WHERE id = ?"
    tx.run(sql, asked.given, tx.now + asked.seconds_left, asked.seconds, run_id)


def economy_of(tx: Transaction, run_id: str) -> Economy | None:
    sql = "SELECT economy_until, economy_seconds FROM runs WHERE id = ? AND economy_until IS NOT NULL"
    return next((Economy(*found) for found in tx.tuples(sql, run_id)), None)


def hurry(tx: Transaction, run_id: str) -> None:
    if tx.run("UPDATE runs SET economy_until = ? WHERE id = ? AND economy_until > ?", tx.now, run_id, tx.now):
        events.add(tx, run_id, "run_hurried")


def set_log(tx: Transaction, run_id: str, log: str) -> None:
    tx.run("UPDATE runs SET log = ? WHERE id = ?", log, run_id)


def set_compacts(tx: Transaction, run_id: str) -> None:
    tx.run("UPDATE runs SET compacts = 1 WHERE id = ?", run_id)


def compacts(tx: Transaction, run_id: str) -> bool:
    return bool(tx.value("SELECT compacts FROM runs WHERE id = ?", run_id))


def set_replay(tx: Transaction, run_id: str, mode: ReplayMode) -> None:
    tx.run("UPDATE runs SET replay = ? WHERE id = ?", mode, run_id)


def tags_of(tx: Transaction, run_id: str) -> dict[str, str]:
    return dict(tx.tuples("SELECT name, value FROM tags WHERE run_id = ? ORDER BY name", run_id))


def set_output(tx: Transaction, run_id: str, output: Ref) -> None:
    tx.run("UPDATE runs SET output_ref = ? WHERE id = ?", compact_json(output), run_id)


def end(
    tx: Transaction,
    run_id: str,
    reason: StopReason,
    *,
    early: bool,
    failure: Failure | None = None,
    verdict: Verdict | None = None,
) -> bool:
    """End a run. Returns False if it had already ended.

    With `early`, its steps and loops that were still open are ended too.
    """
    status = reason if reason in ("failed", "cancelled") else "completed"
    verdict = verdict or Verdict()
    # If a loop fell short before a step stopped the run, the run's stop reason still says so.
    of_run = verdict.stop_reason_of_run(was_stopped=True) if reason == "stopped" else reason
    standing = standing_of(of_run, verdict)
    if not tx.run(
        "UPDATE runs SET status = ?, stop_reason = ?, ended_at = ?, ended_early = ?, failure = ?, "
        "verdict = ?, fell_short = ? WHERE id = ? AND status = 'running'",
        *(status, of_run, tx.now, int(early), encode(failure).decode() if failure else None),
        *(standing, verdict.fell_short, run_id),
    ):
        return False
    if early:
        cut = {"failed": "failed", "stopped": "completed", "rejected": "completed"}.get(reason, "cancelled")
        tx.run("UPDATE steps SET status = ? WHERE run_id = ? AND status = 'running'", cut, run_id)
        tx.run("UPDATE loops SET stop_reason = ? WHERE run_id = ? AND stop_reason IS NULL", reason, run_id)
    tx.run("DELETE FROM claims WHERE run_id = ?", run_id)
    clocks.remove(tx, run_id)
    parked.remove(tx, run_id)
    notices.add(tx, run_id, "ended", status=status, stop_reason=of_run, verdict=standing)
    # A resume clears the run's failure, so the event keeps it.
    why = {"error": Values(tx, run_id).resolve(failure.message), "code": failure.code} if failure else {}
    events.add(tx, run_id, "run_ended", status=status, stop_reason=of_run, verdict=standing, **why)
    return True


def begin_epoch(
    tx: Transaction, run: RunRow, queue: str, *, own: bool, request_id: str | None = None
) -> None:
    """Start the run's next epoch on `queue`. The workflow of the old epoch can send no more requests.

    A failed run forgets the failures that it had not gone past, so that their steps are tried again.
    """
    if run.status == "failed":
        results.forget_failures(tx, run.id, "")
        tx.run("DELETE FROM steps WHERE run_id = ? AND status = 'failed'", run.id)
        tx.run("DELETE FROM iterations WHERE run_id = ? AND stop_reason = 'failed'", run.id)
        tx.run("UPDATE loops SET stop_reason = NULL WHERE run_id = ? AND stop_reason = 'failed'", run.id)
    tx.run(
        "UPDATE runs SET status = 'running', stop_reason = NULL, ended_at = NULL, ended_early = 0, "
        "verdict = NULL, fell_short = NULL, failure = NULL, dismissed = 0, "
        "epoch = epoch + 1, queue = ?, own_queue = ?, parent = NULL WHERE id = ?",
        *(queue, int(own), run.id),
    )
    tx.run("UPDATE claims SET lacking = NULL WHERE run_id = ?", run.id)
    events.add(
        tx, run.id, "run_resumed", epoch=run.epoch + 1, **({"request": request_id} if request_id else {})
    )


def every(tx: Transaction, only: Filter) -> Iterator[RunRow]:
    """Yield every run that matches, newest first, reading a page at a time."""
    page = newest(tx, only, _PAGE)
    while page:
        yield from page
        page = newest(tx, only, _PAGE, page[-1])
