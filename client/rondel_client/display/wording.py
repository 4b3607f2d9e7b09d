"""The phrases and lines that describe a run's state, loops, cost and approvals in a terminal."""

from __future__ import annotations

import json
import textwrap
from decimal import Decimal
from typing import Any

from rondel_client.display.gains import gain_lines, taking_lines
from rondel_client.display.repository import repository_lines
from rondel_client.models import Approval, Cost, CostSummary, Items, LoopStatus, RunStatus, RunSummary, Turn
from rondel_client.queries.phrases import outcome_of
from rondel_core.messages.endings import UNMET
from rondel_core.messages.skeleton import KEEP_A_BEST, LOOP_UNITS
from rondel_core.text import counted, excerpt, told_apart

_ENDINGS = {
    "passed": "passed",
    "finished": "finished",
    "max_iterations": "reached its cap without passing",
    "stalled": "stopped improving",
    "budget": "ran out of budget",
    "stopped": "was stopped by a step",
    "rejected": "was rejected",
    "cancelled": "was cancelled",
    "failed": "failed",
}


def dollars(usd: Decimal | None) -> str:
    return "unknown" if usd is None else f"${usd:f}"


def rough_dollars(usd: Decimal) -> str:
    return dollars(round(usd, 2 if usd >= 1 else 6).normalize())


def readable(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def spend(cost: CostSummary | Cost) -> str:
    calls = cost.calls if isinstance(cost.calls, int) else cost.total_calls
    total = dollars(cost.usd)
    if cost.usd is None:
        total = f"at least {dollars(cost.priced_usd)}" if cost.priced_usd else "cost unknown"
    parts = [
        f"{total} for {counted(calls, 'call')}",
        f"{cost.input_tokens:,} tokens in, {cost.output_tokens:,} out",
    ]
    if saved := cost.saved_usd:
        parts.append(f"discounts saved {dollars(saved)}" if saved > 0 else f"caching added {dollars(-saved)}")
    if cost.reused_usd:
        parts.append(f"{dollars(cost.reused_usd)} not paid again")
    if said := cost.reported:
        worth = "" if said.usd is None else f", worth {dollars(said.usd)}"
        parts.append(
            f"apart from that, the agent reports {said.input_tokens:,} tokens in and {said.output_tokens:,} out{worth}"
        )
    if cost.may_be_incomplete:
        parts.append("may not be whole, as your own code may have made calls that were not metered")
    if cost.unpriced_calls:
        parts.append(f"{cost.unpriced_calls:,} with no price or no token count")
    if cost.unconfirmed_calls:
        bound = f", up to {dollars(cost.unconfirmed_usd)} more" if cost.unconfirmed_usd else ""
        parts.append(f"{cost.unconfirmed_calls:,} unconfirmed{bound}")
    return " · ".join(parts)


def program_lines(run: RunStatus) -> list[str]:
    if (program := run.program) is None:
        return []
    lines = []
    if program.replayed_calls:
        saved = f", which saved {dollars(program.reused_usd)}" if program.reused_usd else ""
        lines.append(f"Replayed {counted(program.replayed_calls, 'call')}{saved}.")
    if program.difference and not (run.error and run.error.code == "REPLAY_DIFFERS"):
        lines.append(program.difference)
    return lines


def loop_ending(kind: str, reason: str, iterations: int, best: int | None) -> str:
    kept = f", keeping iteration {best}" if kind in KEEP_A_BEST and best else ""
    if reason in ("budget", "failed", "cancelled") and kind != "for_each":
        return f"{_ENDINGS[reason]} in {LOOP_UNITS[kind]} {iterations:,}{kept}"
    return f"{_ENDINGS[reason]} after {counted(iterations, LOOP_UNITS[kind])}{kept}"


def loop_line(loop: LoopStatus) -> str:
    if loop.stop_reason:
        state = loop_ending(loop.kind, loop.stop_reason, loop.iterations, loop.best_iteration)
    else:
        state = f"{LOOP_UNITS[loop.kind]} {loop.iterations:,} of {loop.max_iterations:,}"
    numbers = iter(told_apart(*(score for score in loop.scores[-20:] if score is not None)))
    scores = ", ".join("none" if score is None else next(numbers) for score in loop.scores[-20:])
    return f"{loop.path}: {state}" + (
        f" · scores {'…, ' if len(loop.scores) > 20 else ''}{scores}" if scores else ""
    )


def state(run: RunSummary) -> str:
    if run.waiting_for == "sleep":
        return "sleeping"
    if run.waiting_for:
        return f"waiting for {'an' if run.waiting_for in ('approval', 'unpause') else 'a'} {run.waiting_for}"
    hides_a_miss = run.verdict == "not_passed" and run.stop_reason not in UNMET
    reason = "not all passed" if hides_a_miss else run.stop_reason
    said = f"completed ({reason})" if run.status == "completed" else run.status
    return f"{said}, text deleted" if run.deleted else said


def items_line(run: RunSummary) -> str | None:
    batches = {loop.id: loop.items for loop in run.loops if loop.items}
    lines = (
        f"{name}: {_counts(items)}" if len(batches) > 1 else _counts(items) for name, items in batches.items()
    )
    return "; ".join(lines) or None


def _counts(items: Items) -> str:
    left = items.total - items.passed - items.failed
    whole = counted(items.total, "item")
    if items.available > items.total:
        whole = f"the first {items.total:,} of {counted(items.available, 'item')}"
    return f"{whole}: {outcome_of(items)}" + (f", {left:,} left" if left > 0 else "")


def approval_lines(approval: Approval) -> list[str]:
    """Return the lines that show an approval: its question, its draft and the values it is about, uncut."""
    draft = [] if approval.draft is None else [("The draft, which --edit corrects", approval.draft)]
    shown = [*draft, *((each.step, readable(each.value)) for each in approval.about)]
    return [
        approval.text,
        *(f"{name}:\n{textwrap.indent(text, '  | ', lambda _: True)}" for name, text in shown),
    ]


def unsent_steers(run: RunStatus) -> list[str]:
    states = {"waiting": "waiting for the next turn", "not_used": "not used, as no turn came after it"}
    return [
        f'"{excerpt(each.text, 60)}" is {states[each.state]}.' for each in run.steers if each.state != "sent"
    ]


def error_line(run: RunSummary) -> str | None:
    if run.error is None:
        return None
    return f"{run.error.path + ': ' if run.error.path else ''}{run.error.message} [{run.error.code}]"


def summary_line(run: RunSummary) -> str:
    failed = sum(step.status == "failed" for step in run.steps) if run.status == "completed" else 0
    passed_over = (
        f"{counted(failed, 'step')} failed" if failed and not (run.items and run.items.failed) else None
    )
    miss = f"`{run.fell_short}` fell short" if run.fell_short else None
    return " · ".join(
        filter(None, (f"Run {run.id} {state(run)}", miss, passed_over, items_line(run), spend(run.cost)))
    )


def open_batch_lines(run: RunSummary) -> list[str]:
    if not (run.ended_at and (count := sum(batch.requests for batch in run.batches if batch.is_open))):
        return []
    return [
        f"The bill is not final: a batch still holds {counted(count, 'request')}. `rondel cancel {run.id}` collects it."
    ]


def closing_lines(run: RunStatus) -> list[str]:
    gains = (line for gain in run.gains for line in (*gain_lines(gain), *taking_lines(gain)))
    warnings = (f"warning: {message}" for message in run.warnings)
    return [
        *warnings,
        *program_lines(run),
        summary_line(run),
        *open_batch_lines(run),
        *gains,
        *repository_lines(run),
    ]


def turn_text(turn: Turn) -> str:
    return "\n".join(
        filter(None, (turn.text, *(f"→ {call['name']}({call['arguments']})" for call in turn.tool_calls)))
    )
