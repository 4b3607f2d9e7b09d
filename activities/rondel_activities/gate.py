"""Whether a request may be sent now, and with what reservation: budgets, then the provider's limits."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace

from rondel_activities.claims import Wait
from rondel_activities.failures import Fault
from rondel_activities.pricing import ceiling_for, unpriced_message
from rondel_activities.requests import Request
from rondel_activities.services import StoredRun
from rondel_core.budgets import ASSUMED_MAX_TOKENS, BUDGET, Meter, allowance
from rondel_core.flow import Budget
from rondel_core.flow_queries import budget_of
from rondel_core.messages import Task
from rondel_core.settings import Provider, Settings
from rondel_core.text import counted
from rondel_core.units import dollars_to_picodollars
from rondel_store import Transaction, spending
from rondel_store.ledger import Usage

_TOKENS_AROUND_A_MESSAGE = 16


@dataclass(frozen=True)
class Reservation:
    usd: int | None
    tokens: int
    scopes: str | None = None
    cap: int | None = None
    """A `max_tokens` that a budget imposes."""
    owner: str = ""
    """The path of the loop whose budget that is; empty for the run's."""


class Gate:
    def __init__(self, task: Task, run: StoredRun, request: Request, settings: Settings) -> None:
        self._task, self._request, self._settings = task, request, settings
        self._limits = settings.config.providers.get(request.route.provider) or Provider.model_construct()
        self.in_flight_limit = self._limits.max_concurrent
        # No tokenizer makes more than one token of a byte.
        sizes = (
            len(f"{each['content'] or ''}{each.get('tool_calls') or ''}".encode())
            for each in request.messages
        )
        extras = len(f"{request.asking.schema or ''}{request.tools or ''}".encode())
        self._most_input = sum(size + _TOKENS_AROUND_A_MESSAGE for size in sizes) + extras
        own = f"{task.run} {task.stamp}"
        budgets = [
            (run.submission.payer or own, "", run.submission.budget and Budget(**run.submission.budget))
        ]
        budgets += [(f"{own} {path}", path, budget_of(run.step(index))) for index, path in task.budgets]
        self._budgets = [
            (scope, owner, budget) for scope, owner, budget in budgets if isinstance(budget, Budget)
        ]

    def admit(self, tx: Transaction) -> Reservation | Wait:
        """Raises the `Fault` of a budget that has run out."""
        reservation = self._reserve(tx)
        limits = (self._limits.max_concurrent, self._limits.requests_per_minute)
        seconds = spending.seconds_until_free(tx, self._request.route.provider, *limits)
        return Wait(min(seconds, 1)) if seconds else reservation

    def _price(self, output_tokens: int) -> int | None:
        return ceiling_for(Usage(self._most_input, 0, output_tokens, 0), self._request.route, self._settings)

    def _reserve(self, tx: Transaction) -> Reservation | Wait:
        own_limit, budgets = self._request.max_tokens, list(self._budgets)
        most = own_limit or ASSUMED_MAX_TOKENS
        if (daily := self._settings.config.budget.daily_usd) is not None:
            budgets.append((spending.today(tx), "", Budget.model_construct(usd=float(daily))))
        if not budgets:
            return Reservation(self._price(most), self._most_input + most)
        fixed, full = self._price(0), self._price(most)
        per_token = 0 if fixed is None or full is None else -(-(full - fixed) // most)
        totals = {scope: spending.committed(tx, scope) for scope, _, _ in budgets}
        held = spending.held(tx)
        meters: list[tuple[Meter, str, str]] = []
        for scope, owner, budget in budgets:
            total, others = totals[scope], held.get(scope, spending.Amount())
            name = (
                "The daily cap"
                if scope.startswith("day ")
                else f"The budget of `{owner}`"
                if owner
                else "The run's budget"
            )
            if budget.calls is not None:
                meters.append(
                    (
                        Meter(budget.calls, total.calls, 0, 1, 0),
                        owner,
                        f"{name} of {counted(budget.calls, 'call')}",
                    )
                )
            if budget.tokens is not None:
                meter = Meter(budget.tokens, total.tokens - others.tokens, others.tokens, self._most_input, 1)
                meters.append((meter, owner, f"{name} of {budget.tokens:,} tokens"))
            if budget.usd is not None:
                if fixed is None:
                    raise Fault(
                        unpriced_message(self._request.route, self._settings), "UNPRICED_MODEL", "never"
                    )
                meter = Meter(
                    dollars_to_picodollars(budget.usd), total.usd - others.usd, others.usd, fixed, per_token
                )
                meters.append((meter, owner, f"{name} of ${budget.usd:g}"))
        allowed = allowance([meter for meter, _, _ in meters], own_limit, self._task.width)
        if isinstance(allowed, Meter):
            owner, what = next((owner, what) for meter, owner, what in meters if meter is allowed)
            raise Fault(f"{what} cannot pay for another call.", BUDGET, "never", owner)
        if allowed == "wait":
            return Wait(0.05)
        usd = None if fixed is None else fixed + per_token * allowed
        reservation = Reservation(usd, self._most_input + allowed, json.dumps(list(totals)))
        by_size = [
            (meter.tokens_for(meter.limit - meter.spent), owner)
            for meter, owner, _ in meters
            if meter.per_token
        ]
        return (
            replace(reservation, cap=allowed, owner=min(by_size)[1])
            if by_size and allowed != own_limit
            else reservation
        )
