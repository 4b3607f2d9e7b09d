"""Putting a run's status together from the store."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Literal

from rondel_client.models import (
    Approval,
    Items,
    LoopStatus,
    ProgramStatus,
    RunningCommand,
    RunStatus,
    RunSummary,
    SteerStatus,
    StepValue,
    moment,
)
from rondel_client.queries import provider_batches
from rondel_client.queries.billing import cost_summary
from rondel_client.queries.explanation import explain
from rondel_client.queries.item_counts import counts_of, reported_batches
from rondel_client.queries.lookup import error_of
from rondel_client.queries.repository import repository_of
from rondel_client.queries.tries import gain_in_a_word, gains_of
from rondel_core.address import Address
from rondel_core.errors import StepError
from rondel_core.functions import HIDDEN_PREFIX
from rondel_core.text import excerpt
from rondel_core.units import utc_time
from rondel_store import Transaction
from rondel_store.coordination import claims, leases
from rondel_store.runs import approvals, events, progress, runs, sleeps, steers, transcript
from rondel_store.runs.approvals import ApprovalRow
from rondel_store.runs.progress import LoopRow
from rondel_store.runs.runs import RunRow
from rondel_store.runs.values import Values

MOST_ROWS = 1000
_ROWS_IN_BRIEF = 50


def summary_of(
    tx: Transaction, run: RunRow, live_workers: set[str], most_rows: int = MOST_ROWS
) -> RunSummary:
    loops = progress.latest_loops(tx, run.id, most_rows)
    pending = pending_approvals(tx, run)
    waiting_for, waiting_reason = waiting_state(tx, run, live_workers, pending)
    items = {loop.path: counts_of(tx, loop) for loop in reported_batches(loops)}
    retry = None if run.ended else claims.next_retry(tx, run.id)
    return RunSummary.model_validate(
        {
            "id": run.id,
            "flow": run.flow,
            "status": "waiting" if waiting_for else run.status,
            "stop_reason": run.stop_reason,
            "verdict": run.verdict,
            "fell_short": run.fell_short,
            "created_at": moment(run.created_at),
            "ended_at": run.ended_at and moment(run.ended_at),
            "tags": runs.tags_of(tx, run.id),
            "flow_hash": run.flow_hash,
            "forked_from": run.forked_from,
            "parent": run.parent_run,
            "deleted": run.deleted,
            "error": error_of(None if run.deleted else Values(tx, run.id), run.failure),
            "turns": transcript.model_turns(tx, run.id),
            "items": max(reversed(items.values()), key=lambda each: each.failed > 0, default=None),
            "waiting_for": waiting_for,
            "waiting_reason": waiting_reason,
            "wakes_at": None
            if run.ended or (wakes_at := sleeps.next_end(tx, run.id)) is None
            else moment(wakes_at),
            "economy_until": moment(run.economy_until) if run.economy_until and run.economy_seconds else None,
            "batches": provider_batches.of(tx, run),
            "batches_until": provider_batches.cutoff(tx, run),
            "log": None if run.deleted else run.log,
            "retry_at": retry and retry[1] and moment(retry[1]),
            "approvals": [approval_of(Values(tx, run.id), each) for each in pending],
            "loops": [_loop(tx, run.id, loop, items.get(loop.path)) for loop in loops],
            "steps": [vars(step) for step in progress.latest_steps(tx, run.id, most_rows)],
            "cost": cost_summary(tx, run.id, live_workers),
            "warnings": events.warnings(tx, run.id),
        }
    )


def status_of(
    tx: Transaction, run: RunRow, *, restored: bool = False, hidden: bool = False, brief: bool = False
) -> RunStatus:
    """Build a run's full status: its summary, with its output, variables, input and explanation.

    `restored` turns stored values back into the Python values that they were made from. `hidden` includes the
    variables that Rondel adds for its own use. `brief` leaves out what grows with the run: its output,
    variables and input, and most loops and steps.
    """
    values, live_workers = Values(tx, run.id), leases.live_workers(tx)
    summary = summary_of(tx, run, live_workers, _ROWS_IN_BRIEF if brief else MOST_ROWS)
    read = values.restored if restored else values.resolve
    stored = {} if brief else progress.variables(tx, run.id)
    variables = read(
        {name: ref for name, ref in stored.items() if hidden or not name.startswith(HIDDEN_PREFIX)}
    )
    output = None if brief else read(run.output_ref)
    if run.ended_early and output is not None:
        output = _early_output(values, run, summary, variables, output)
    # A failed run's unsent steers still count as waiting, because resuming the run sends them.
    unsent: Literal["waiting", "not_used"] = "waiting" if run.status in ("running", "failed") else "not_used"
    asked = {} if run.deleted else values.resolve(run.submission_key)
    return RunStatus(
        **dict(summary),
        output=output,
        variables=variables,
        input=None if brief else read(asked.get("input")),
        model=asked.get("model"),
        budget=asked.get("budget"),
        explanation=explain(tx, summary),
        program=ProgramStatus(**ended) if (ended := events.last_data(tx, run.id, "program_ended")) else None,
        gains=gains_of(tx, run.id) if any(loop.kind == "optimize" for loop in summary.loops) else [],
        repository=repository_of(tx, run.id, with_items=not brief)
        if asked.get("flow", {}).get("repo")
        else None,
        commands=[
            RunningCommand(**shown, path=address.path)
            for address, shown in claims.outputs(tx, run.id, live_workers)
        ],
        forks={fork.id: fork.verdict for fork in runs.forks_of(tx, run.id)},
        last_event=events.latest(tx, run.id),
        steers=[
            SteerStatus(text=values.resolve(key), state="sent" if sent else unsent)
            for key, sent in steers.of_run(tx, run.id)
        ],
    )


def output_of(tx: Transaction, run: RunRow) -> Any:
    """A run's output, where possible without adding up its bill."""
    return status_of(tx, run).output if run.ended_early else Values(tx, run.id).resolve(run.output_ref)


def approval_of(values: Values, row: ApprovalRow) -> Approval:
    expires_at = row.question["expires_at"]
    times = {"requested_at": moment(row.requested_at), "expires_at": expires_at and moment(expires_at)}
    shown = values.resolve(row.question.get("about", {}))
    about = [StepValue(step=name, value=value) for name, value in shown.items()]
    return Approval.model_validate(vars(row) | row.question | times | {"about": about})


def loops_inside(tx: Transaction, run_id: str, path: str) -> list[LoopStatus]:
    rows = progress.loops_under(tx, run_id, f"{path}/")
    nearest = sorted(rows, key=lambda row: row.path.count("["))[:MOST_ROWS]
    return [_loop(tx, run_id, row, None) for row in nearest]


def _early_output(
    values: Values, run: RunRow, summary: RunSummary, variables: dict[str, Any], best: Any
) -> Any:
    """Evaluate the flow's `output` expression for a run that ended early.

    The loop that was cut short has no value yet, so `best`, its best value so far, is used in its place. If
    there is no expression, or it fails or gives null, `best` itself is returned.
    """
    source = values.resolve(run.submission_key)["flow"].get("output")
    if source in (None, "null"):
        return None if source else best
    from rondel_core.languages.expressions import evaluate

    unfinished = {
        loop.id: best
        for loop in summary.loops
        if loop.id not in variables and not Address(loop.path).is_in_loop
    }
    with suppress(StepError):
        if (output := evaluate(source, variables | unfinished)) is not None:
            return output
    return best


def is_waiting(tx: Transaction, run: RunRow, live_workers: set[str]) -> bool:
    return waiting_state(tx, run, live_workers, pending_approvals(tx, run))[0] is not None


def pending_approvals(tx: Transaction, run: RunRow) -> list[ApprovalRow]:
    return [] if run.ended else approvals.pending(tx, run.id)


def waiting_state(
    tx: Transaction, run: RunRow, live_workers: set[str], pending: list[ApprovalRow]
) -> tuple[str | None, str | None]:
    if run.ended:
        return None, None
    if run.paused:
        return "unpause", f"It is paused. Go on with `rondel unpause {run.id}`."
    if pending:
        which = f"{run.id} --request {pending[0].id}"
        question = excerpt(pending[0].question["text"], 300)
        return "approval", f"{question} Answer with `rondel approve {which}` or `rondel reject {which}`."
    if live_workers.isdisjoint(leases.pollers_of(tx, run.queue)):
        return "worker", f"{_why_no_worker(tx, run)} {provider_batches.while_no_worker(tx, run)}".strip()
    if lacking := claims.lacking(tx, run.id):
        return (
            "worker",
            f"No worker can go on with it. {lacking} Start such a worker, or run `rondel resume {run.id}`.",
        )
    if reason := provider_batches.waiting_reason(tx, run):
        return "batch", reason
    if (retry := claims.next_retry(tx, run.id)) is None:
        wakes_at = sleeps.next_end(tx, run.id)
        return ("sleep", f"It sleeps until {utc_time(wakes_at)}.") if wakes_at else (None, None)
    reason, due = retry
    return "retry", f"{reason} Trying again {f'at {utc_time(due)}' if due else 'now'}."


def _why_no_worker(tx: Transaction, run: RunRow) -> str:
    """Explain why no live worker serves the run, and what the user can do about it.

    A worker that cannot write to the store cannot report that there, and its lease lapses as if it had died.
    So this also looks for a full disk, and for a worker whose process is still alive.
    """
    pollers = leases.pollers_of(tx, run.queue)
    silent = next((lease for lease in leases.every(tx) if lease.id in pollers and lease.process_alive), None)
    if tx.driver.lacks_room():
        then = "the run goes on by itself" if silent else f"go on with `rondel resume {run.id}`"
        return f"The disk that holds the store is full. Make room, and {then}."
    if silent:
        return (
            f"Its worker, process {silent.pid}, is alive but has not written to the store for "
            f"{tx.now - silent.seen_at:.0f} s. It is frozen, or the store refuses its writes: see its log."
        )
    flag = " --allow-shell" if "@" in run.queue and not run.own_queue else ""
    fix = (
        "Go on with" if run.own_queue else f"Start one with `rondel worker{flag}`, or work on this run alone:"
    )
    return f"No worker has this run. {fix} `rondel resume {run.id}`."


def _loop(tx: Transaction, run_id: str, row: LoopRow, items: Items | None) -> LoopStatus:
    scores = progress.scores(tx, run_id, row.path) if row.scored and row.kind != "for_each" else []
    whole = [int(score) if score is not None and score.is_integer() else score for score in scores]
    kept = (
        progress.iteration(tx, run_id, row.path, row.best_iteration)
        if scores and row.best_iteration
        else None
    )
    return LoopStatus.model_validate(
        vars(row)
        | {"max_iterations": row.cap, "scores": whole, "items": items, "note": marker_note(row)}
        | {"score": items.mean_score if items else kept and kept.score, "lower_is_better": row.scored < 0}
        | {"gain": gain_in_a_word(tx, row)}
    )


def marker_note(loop: LoopRow) -> str | None:
    if not loop.marker_misses or loop.stop_reason == "passed":
        return None
    from rondel_core.replies.markers import DOUBTS

    replies = "One reply" if loop.marker_misses == 1 else f"{loop.marker_misses:,} replies"
    last = "there" if loop.marker_misses == 1 else "in the last,"
    return f"{replies} held the marker without passing: {last} {DOUBTS[loop.marker_doubt or '']}."
