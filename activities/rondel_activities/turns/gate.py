"""Whether a request may be sent now, and with what reservation: budgets, then the provider's limits."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import ROUND_UP, Context, Decimal
from typing import Literal

from rondel_activities.execution.claiming import Wait
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault
from rondel_activities.protocols.registry import PROTOCOLS
from rondel_activities.protocols.request import ModelRequest
from rondel_activities.turns.prompt_size import PromptSize
from rondel_core.billing.budgets import (
    ASSUMED_MAX_TOKENS,
    BUDGET,
    Meter,
    allowance,
    fair_length,
    reservation_for,
)
from rondel_core.billing.pricing import Ceiling, ceiling_for, terms_of, unpriced_message
from rondel_core.config.settings import Settings
from rondel_core.flow.parts import Budget
from rondel_core.messages.tasks import RecordedTask, TurnTask
from rondel_core.text import counted
from rondel_core.units import dollars_to_picodollars, from_picodollars
from rondel_store import Transaction
from rondel_store.billing import ledger, spending
from rondel_store.runs import family


@dataclass(frozen=True)
class Reservation:
    usd: int | None
    tokens: int
    scopes: str | None = None
    prompt_digest: str | None = None
    cap: int | None = None
    """A `max_tokens` that a budget imposes."""
    owner: str = ""
    """The path of the loop whose budget that is; empty for the run's."""
    counted_before: int | None = None
    """The provider's count of the conversation's last request."""


@dataclass(frozen=True)
class Scope:
    key: str
    """Of its running total in the store."""
    name: str
    owner: str
    budget: Budget
    is_a_parents: bool = False


def scopes_of(task: RecordedTask, run: StoredRun) -> list[Scope]:
    """Every budget that a call at this place spends from, but the daily cap."""
    own, submission = f"{task.run} {task.stamp}", run.submission
    scopes = [
        Scope(key, "A parent run's budget", "", Budget(**limits), True)
        for key, limits in submission.parents_budgets
    ]
    if submission.budget:
        scopes.append(Scope(submission.payer or own, "The run's budget", "", Budget(**submission.budget)))
    return scopes + [
        Scope(f"{own} {path}", f"The budget of `{path}`", path, run.budget(index))
        for index, path in task.budgets
    ]


@dataclass(frozen=True)
class _Limit:
    scope: Scope
    unit: Literal["calls", "tokens", "usd"]
    meter: Meter

    def amount(self, number: int) -> str:
        if self.unit != "usd":
            return counted(number, self.unit.removesuffix("s"))
        return f"${Context(3, ROUND_UP).create_decimal(from_picodollars(number)).normalize():f}"

    @property
    def name(self) -> str:
        size = (
            f"${Decimal(str(self.scope.budget.usd)).normalize():f}"
            if self.unit == "usd"
            else self.amount(self.meter.limit)
        )
        return f"{self.scope.name} of {size}"


class BudgetGate:
    def __init__(self, task: TurnTask, run: StoredRun, request: ModelRequest, settings: Settings) -> None:
        self._task, self._request, self._settings = task, request, settings
        self._provider = settings.provider(request.route.provider)
        self._size = PromptSize(request)
        self._scopes = scopes_of(task, run)

    @property
    def limits_spending(self) -> bool:
        is_capped = self._settings.config.budget.daily_usd is not None
        return is_capped or any(scope.budget.usd or scope.budget.tokens for scope in self._scopes)

    def admit(self, tx: Transaction, served_as: Iterable[str]) -> Reservation | Wait:
        """Raises the `Fault` of a budget that has run out. `served_as` are models that have answered in this one's place."""
        reservation = self._reserve(tx, served_as)
        limits = (self._provider.max_concurrent, self._provider.requests_per_minute)
        seconds = spending.seconds_until_free(tx, self._request.route.provider, *limits)
        return Wait(min(seconds, 1)) if seconds else reservation

    def _reserve(self, tx: Transaction, served_as: Iterable[str]) -> Reservation | Wait:
        request, scopes = self._request, list(self._scopes)
        if (daily := self._settings.config.budget.daily_usd) is not None:
            scopes.append(
                Scope(spending.today(tx), "The daily cap", "", Budget.model_construct(usd=float(daily)))
            )
        # On a server that no price list knows, the last count also shows whether it has cut the conversation.
        needs_count = scopes or request.route.price_list is None
        before, digest = self._size.last_count(tx) if needs_count else (None, None)
        most_input = self._size.by_last_count(before) if scopes and before else self._size.by_bytes()
        routes = [request.route, *(replace(request.route, model=model) for model in served_as)]
        ceilings = (ceiling_for(most_input, route, terms_of(request.options.params)) for route in routes)
        ceiling = max(filter(None, ceilings), key=lambda each: each.per_output_token, default=None)
        ceiling = ceiling and replace(ceiling, per_output_token=ceiling.per_output_token * request.copies)

        def reserving(most_output: int) -> Reservation:
            usd = ceiling.fixed + ceiling.per_output_token * most_output if ceiling else None
            tokens = most_input + most_output * request.copies
            return Reservation(usd, tokens, prompt_digest=digest, counted_before=before)

        if not scopes:
            return reserving(
                request.max_tokens or PROTOCOLS[request.route.protocol].default_limit or ASSUMED_MAX_TOKENS
            )
        limits = self._limits(tx, scopes, most_input, ceiling)
        allowed = allowance(
            [limit.meter for limit in limits],
            request.max_tokens,
            self._task.width,
            reasons=self._reasons,
        )
        if isinstance(allowed, Meter):
            raise self._spent(tx, next(limit for limit in limits if limit.meter is allowed), most_input)
        if allowed == "wait":
            return Wait(0, is_for_budget=True)
        reservation = replace(reserving(allowed), scopes=json.dumps([each.key for each in scopes]))
        by_size = [
            (limit.meter.tokens_for(limit.meter.limit - limit.meter.spent), limit.scope.owner)
            for limit in limits
            if limit.meter.per_token
        ]
        if by_size and allowed != request.max_tokens:
            return replace(reservation, cap=allowed, owner=min(by_size)[1])
        return reservation

    def _limits(
        self, tx: Transaction, scopes: list[Scope], most_input: int, ceiling: Ceiling | None
    ) -> list[_Limit]:
        totals = [spending.committed(tx, scope.key) for scope in scopes]
        held, limits = spending.held(tx), []
        for scope, total in zip(scopes, totals, strict=True):
            budget, others = scope.budget, held.get(scope.key, spending.Amount())
            if budget.calls is not None:
                limits.append(_Limit(scope, "calls", Meter(budget.calls, total.calls, 0, 1, 0)))
            if budget.tokens is not None:
                meter = Meter(
                    budget.tokens,
                    total.tokens - others.tokens,
                    others.tokens,
                    most_input,
                    self._request.copies,
                )
                limits.append(_Limit(scope, "tokens", meter))
            if budget.usd is not None:
                if ceiling is None:
                    message = unpriced_message(self._request.route, self._settings)
                    raise self._request.blaming(Fault(message, "UNPRICED_MODEL", "never"))
                most, spent = dollars_to_picodollars(budget.usd), total.usd - others.usd
                meter = Meter(most, spent, others.usd, ceiling.fixed, ceiling.per_output_token)
                limits.append(_Limit(scope, "usd", meter))
        return limits

    @property
    def _reasons(self) -> bool:
        return self._request.effort not in (None, "none")

    def _spent(self, tx: Transaction, limit: _Limit, most_input: int) -> Fault:
        meter, message = limit.meter, f"{limit.name} cannot pay for another call."
        if limit.unit != "calls":
            reply_tokens = self._request.max_tokens or fair_length(reasons=self._reasons)
            reserved = reservation_for(meter, reply_tokens)
            rates = ", at the highest rates that it can be billed at" if limit.unit == "usd" else ""
            message += (
                f" {limit.amount(max(0, meter.limit - meter.spent))} is left. With up to {most_input:,} tokens in and "
                f"room for {reply_tokens:,} out, the call reserves {limit.amount(reserved)}{rates}. "
                f"A limit of {limit.amount(meter.spent + reserved)} would send it."
            )
            if unknown := ledger.calls_with_no_count(tx, self._task.run):
                message += f" For {counted(unknown, 'earlier call')} no token count came, so the whole reservation counts."
        if limit.scope.is_a_parents:
            family.note_stopped_by(tx, self._task.run, limit.scope.key)
        return Fault(message, BUDGET, "never", limit.scope.owner)
