"""Putting a run's status together from the store."""

from __future__ import annotations

import json
from contextlib import suppress
from math import inf
from typing import Any

from rondel_client.billing import cost_summary, price_of
from rondel_client.explanation import explain
from rondel_client.models import Items, LoopStatus, RunError, RunStatus, RunSummary, StepStatus, moment
from rondel_core.errors import StepError
from rondel_core.functions import HIDDEN_PREFIX
from rondel_core.messages import SHORTFALLS, Failure, decode
from rondel_core.text import excerpt
from rondel_core.units import from_picodollars, to_picodollars
from rondel_store import Transaction, approvals, leases, ledger, progress, runs, transcript
from rondel_store.runs import RunRow
from rondel_store.values import Values

MOST_ROWS = 1000


def summary_of(
    tx: Transaction, run: RunRow, live_workers: set[str], most_rows: int = MOST_ROWS
) -> RunSummary:
    loops = progress.latest_loops(tx, run.id, most_rows)
    pending = _pending(tx, run)
    waiting_for, waiting_reason = _waiting(tx, run, live_workers, pending)
    return RunSummary.model_validate(
        {
            "id": run.id,
            "flow": run.flow,
            "status": "waiting" if waiting_for else run.status,
            "stop_reason": run.stop_reason,
            "created_at": moment(run.created_at),
            "ended_at": run.ended_at and moment(run.ended_at),
            "tags": runs.tags_of(tx, run.id),
            "flow_hash": run.flow_hash,
            "forked_from": run.forked_from,
            "deleted": run.deleted,
            "error": error_of(None if run.deleted else Values(tx, run.id), run.failure),
            "turns": transcript.model_turns(tx, run.id),
            "items": _items(tx, run.id, loops),
            "waiting_for": waiting_for,
            "waiting_reason": waiting_reason,
            "approvals": [each | {"requested_at": moment(each["requested_at"])} for each in pending],
            "loops": [_loop(tx, run.id, loop) for loop in loops],
            "steps": [StepStatus(**step) for step in progress.latest_steps(tx, run.id, most_rows)],
            "cost": cost_summary(tx, run.id, live_workers),
        }
    )


def status_of(tx: Transaction, run: RunRow, *, restored: bool = False, hidden: bool = False) -> RunStatus:
    """`restored` gives Python values as they went in; `hidden` includes the front ends' own variables."""
    values, summary = Values(tx, run.id), summary_of(tx, run, leases.live_workers(tx))
    read, stored = values.restored if restored else values.resolve, progress.variables(tx, run.id)
    variables = read(
        {name: ref for name, ref in stored.items() if hidden or not name.startswith(HIDDEN_PREFIX)}
    )
    output = read(json.loads(run.output_ref or "null"))
    if run.ended_early and output is not None:
        output = _early_output(values, run, summary, variables, output)
    asked = {} if run.deleted else values.resolve(run.submission_key)
    return RunStatus(
        **dict(summary),
        output=output,
        variables=variables,
        input=read(asked.get("input")),
        model=asked.get("model"),
        budget=asked.get("budget"),
        explanation=explain(tx, summary),
    )


def error_of(values: Values | None, stored: str | None) -> RunError | None:
    if stored is None:
        return None
    failure = decode(Failure, stored)
    return RunError(
        code=failure.code,
        message=values.resolve(failure.message) if values else "(deleted)",
        step=failure.step,
        path=failure.path,
    )


def _early_output(
    values: Values, run: RunRow, summary: RunSummary, variables: dict[str, Any], best: Any
) -> Any:
    """The flow's `output`, with the loop that was cut short standing for its best value so far."""
    source = values.resolve(run.submission_key)["flow"].get("output")
    if source is None:
        return best
    from rondel_core.expressions import evaluate

    unfinished = {
        loop.id: best for loop in summary.loops if loop.id not in variables and "[" not in loop.path
    }
    with suppress(StepError):
        if (output := evaluate(source, variables | unfinished)) is not None:
            return output
    return best


def is_waiting(tx: Transaction, run: RunRow, live_workers: set[str]) -> bool:
    return _waiting(tx, run, live_workers, _pending(tx, run))[0] is not None


def _pending(tx: Transaction, run: RunRow) -> list[dict[str, Any]]:
    unanswered = [] if run.ended else approvals.of_run(tx, run.id, pending=True)
    return [each for each in unanswered if (each["expires_at"] or inf) > tx.now]


def _waiting(
    tx: Transaction, run: RunRow, live_workers: set[str], pending: list[dict[str, Any]]
) -> tuple[str | None, str | None]:
    if run.ended:
        return None, None
    if run.paused:
        return "unpause", f"It is paused. Go on with `rondel unpause {run.id}`."
    if pending:
        return (
            "approval",
            f"{excerpt(pending[0]['text'], 300)} Answer with `rondel approve {run.id}` or `rondel reject {run.id}`.",
        )
    if live_workers.isdisjoint(leases.pollers_of(tx, run.queue)):
        flag = " --allow-shell" * ("@" in run.queue)
        fix = "" if run.own_queue else f"Start one with `rondel worker{flag}`, or work on this run alone: "
        return "worker", f"No worker has this run. {fix or 'Go on with '}`rondel resume {run.id}`."
    reason = progress.retry_reason(tx, run.id)
    return ("retry", reason) if reason else (None, None)


def _loop(tx: Transaction, run_id: str, row: dict[str, Any]) -> LoopStatus:
    scores = progress.scores(tx, run_id, row["path"]) if row["scored"] else []
    whole = [int(score) if score is not None and score.is_integer() else score for score in scores]
    return LoopStatus.model_validate(row | {"max_iterations": row["cap"], "scores": whole})


def _items(tx: Transaction, run_id: str, loops: list[dict[str, Any]]) -> Items | None:
    """Those of the last `for_each` that is inside no other; of one with failures, if there is one."""
    latest: dict[str, dict[str, Any]] = {}
    for loop in loops:
        if loop["kind"] == "for_each" and not any(
            loop["path"].startswith(f"{each['path']}[") for each in latest.values()
        ):
            latest[loop["id"]] = loop
    counts: list[Items] = []
    for loop in latest.values():
        endings = progress.item_endings(tx, run_id, loop["path"])
        failed = sum(count for reason, count in endings.items() if reason in SHORTFALLS)
        done, projected = sum(endings.values()), None
        # An item that a budget cut short says nothing of what a whole one costs.
        if done and loop["available"] > loop["cap"] and "budget" not in endings:
            usd = price_of(ledger.prices_under(tx, run_id, f"{loop['path']}["))
            projected = usd and from_picodollars(to_picodollars(usd * loop["available"] / done))
        counts.append(
            Items(
                total=loop["cap"],
                passed=done - failed,
                failed=failed,
                available=loop["available"],
                projected_usd=projected,
            )
        )
    return max(reversed(counts), key=lambda items: items.failed > 0, default=None)
