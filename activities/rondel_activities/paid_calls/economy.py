"""Whether an attempt at a turn goes in a batch, on the flex tier, or as usual."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rondel_activities.execution.claiming import Wait
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.paid_calls.description import PaidCall
from rondel_activities.paid_calls.quirks import Quirks
from rondel_core.billing.economy import Economy
from rondel_core.billing.pricing import TERMS_OF, cheaper_way
from rondel_core.config.settings import Settings
from rondel_core.flow.model import ForEachStep, Step
from rondel_core.planning.waiting import Outlook, Pace
from rondel_store import Transaction
from rondel_store.billing import batches, ledger
from rondel_store.coordination import leases
from rondel_store.runs import events, progress

_MOST_ATTEMPTS = {"batch": 2, "flex": 3}
_GUESSED_SECONDS_A_TURN, _LEAST_SECONDS_A_TURN, _MARGIN = 20, 0.1, 1.5
_NO_TIME = "Some turns go at the usual price, since `economy`, a `timeout` or a time budget leaves them too little time to wait."
_SECONDS_FOR_THE_FIRST = 0.1


@dataclass(frozen=True)
class Choice:
    call: PaidCall
    """The call, changed for the way that it takes."""
    tried_shape: str | None = None
    """Set if it goes as usual only to show that the endpoint takes such requests: the quirk to note if it does."""
    seconds_needed: float = 0
    latest_at: float | None = None


def choose_way(
    tx: Transaction,
    run: StoredRun,
    settings: Settings,
    economy: Economy,
    call: PaidCall,
    attempt: int,
    quirks: Quirks,
) -> Choice | Wait:
    way = cheaper_way(call.route, call.params, settings) if economy.until > tx.now else None
    if way is None or attempt > _MOST_ATTEMPTS[way] or (way == "flex" and call.has_own_timeout):
        return Choice(call)
    outlook = _outlook(tx, run, economy, call)
    cutoff = economy.cutoff(outlook.seconds, deadline := call.task.deadline and call.task.deadline.at)
    if not economy.is_worth_waiting(cutoff - tx.now):
        if ledger.has_made_few_calls(tx, run.id) and not batches.of_run(tx, run.id):
            events.warn(tx, run.id, call.step, call.task.path, _NO_TIME)
        return Choice(call)
    if way == "flex":
        return Choice(
            replace(
                call,
                way=way,
                params={**call.params, **TERMS_OF[way]},
                timeout=min(call.timeout, cutoff - tx.now),
            )
        )
    if batches.was_refused(tx, run.id, call.route.name):
        return Choice(call)
    # A batch would report a refused setting only after hours, and for every request.
    if (
        shape := "takes:" + " ".join(sorted(call.wire.build_body(frozenset(), call.wire.default_limit)))
    ) not in quirks.known:
        is_being_tried = not ledger.workers_calling(tx, run.id, call.route.name).isdisjoint(
            leases.live_workers(tx)
        )
        return Wait(_SECONDS_FOR_THE_FIRST) if is_being_tried else Choice(call, shape)
    # A second attempt may follow a reply that was cut at its small share of a budget, so it gets the usual share.
    width = max(call.width, outlook.crowd) if attempt == 1 else call.width
    waiting = replace(call, way=way, width=width, later_turns=outlook.later_turns)
    return Choice(waiting, None, outlook.seconds, deadline and cutoff)


def _outlook(tx: Transaction, run: StoredRun, economy: Economy, call: PaidCall) -> Outlook:
    line, loops = run.nesting[call.task.node], list(call.task.path.loops())

    def items_of(step: Step) -> int | None:
        if isinstance(step, ForEachStep) and (
            around := [path for path, _ in loops if path.step_id == step.id]
        ):
            return progress.loop_cap(tx, run.id, around[-1])
        read = run.submission.files.get(str(run.index_of(step)))
        return read and min(read[1], run.submission.limit or read[1])

    seconds = ledger.first_calls_seconds(tx, run.id) or economy.allowing(_GUESSED_SECONDS_A_TURN, 1000)
    pace = Pace(max(_LEAST_SECONDS_A_TURN, seconds) * _MARGIN, items_of)
    return pace.outlook(run.flow, line, [number for _, number in loops])
