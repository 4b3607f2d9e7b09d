"""Where a run is, or why it stopped, in plain words."""

from __future__ import annotations

from rondel_client.models import Items, LoopStatus, RunSummary
from rondel_client.queries.phrases import outcome_of
from rondel_core.address import Address
from rondel_core.messages.skeleton import KEEP_A_BEST, LOOP_UNITS
from rondel_core.text import counted, told_apart
from rondel_store import Transaction
from rondel_store.billing import ledger
from rondel_store.runs import events


def explain(tx: Transaction, run: RunSummary) -> str:
    loop = next((each for each in reversed(run.loops) if not Address(each.path).is_in_loop), None)
    match run.stop_reason:
        case None:
            return run.waiting_reason or f"{_position(run, loop)}{_silence(tx, run)}"
        case "failed" if run.error:
            headline = run.error.message.partition("\n")[0]
            return f"It failed{f' at `{run.error.path}`' if run.error.path else ''}: {headline}"
        case "budget":
            reason = events.last_data(tx, run.id, "budget_spent").get("reason", "Its budget ran out.")
            spent = next((each for each in run.loops if each.path == run.fell_short), loop)
            return f"{reason}{_kept(spent if spent and spent.stop_reason == 'budget' else loop)}"
        case "cancelled":
            return f"It was cancelled.{_kept(loop)}"
        case "rejected":
            return "An approval that it required was not given."
    sentences: list[str | None]
    if run.stop_reason == "stopped":
        sentences = ["A step asked for the run to stop."]
    else:
        sentences = [_batch(each, each.items) for each in run.loops if each.items]
    if run.fell_short:
        sentences.insert(0, _shortfall(run, run.fell_short))
    elif loop and not loop.items and run.stop_reason != "stopped":
        sentences.append(_ending(loop))
    return " ".join(filter(None, sentences)) or "Every step has run."


def _shortfall(run: RunSummary, path: str) -> str | None:
    """Return a sentence about the step or loop at `path`, which fell short.

    Return None if `path` is inside a batch with failed items, since the batch's counts already report it.
    """
    if any(each.items and each.items.failed and Address(path).iteration_of(each.path) for each in run.loops):
        return None
    loop = next((each for each in run.loops if each.path == path), None)
    if loop and loop.stop_reason in ("max_iterations", "stalled"):
        return _ending(loop)
    if loop and loop.stop_reason == "finished":
        return f"Every iteration of `{path}` failed."
    return f"`{path}` did not come to a good end, and the flow went on without it."


def _batch(loop: LoopStatus, items: Items) -> str:
    return f"`{loop.id}` went through {counted(loop.iterations, 'item')}: {outcome_of(items)}."


def _position(run: RunSummary, loop: LoopStatus | None) -> str:
    if loop and not loop.stop_reason:
        return f"`{loop.id}` is at {LOOP_UNITS[loop.kind]} {loop.iterations:,} of {loop.max_iterations:,}."
    running = [step.name for step in run.steps if step.status == "running"]
    return f"It is at the step `{running[-1]}`." if running else "It is starting."


def _silence(tx: Transaction, run: RunSummary) -> str:
    if (silence := ledger.longest_silence(tx, run.id)) is None:
        return ""
    return f" The provider of `{silence[0]}` has sent nothing for {silence[1]:.0f} s."


def _ending(loop: LoopStatus) -> str:
    unit = LOOP_UNITS[loop.kind]
    done = counted(loop.iterations, unit)
    note = f" {loop.note}" if loop.note else ""
    match loop.stop_reason:
        case "passed" if not loop.iterations:
            return f"The start already passed the check of `{loop.id}`, so no try was made."
        case "passed":
            score = _score(loop, loop.iterations)
            return f"`{loop.id}` passed its check at {unit} {loop.iterations:,} of {loop.max_iterations:,}{score}."
        case "max_iterations":
            return f"`{loop.id}` reached its cap of {done} without passing its check.{note}{_kept(loop)}"
        case "stalled":
            return f"`{loop.id}` stopped improving after {done}.{note}{_kept(loop)}"
    return f"`{loop.id}` ran its {done}.{_kept(loop)}"


def _kept(loop: LoopStatus | None) -> str:
    if not loop or loop.kind not in KEEP_A_BEST or not loop.best_iteration:
        return ""
    score = _score(loop, loop.best_iteration)
    return f" Iteration {loop.best_iteration:,} is kept{f' as the best{score}' if score else ''}."


def _score(loop: LoopStatus, iteration: int) -> str:
    score = loop.scores[iteration - 1] if 0 < iteration <= len(loop.scores) else None
    return "" if score is None else f", with a score of {told_apart(score)[0]}"
