"""Whether a call may be sent now, and what it must reserve: first the budgets, then the provider's limits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_UP, Context, Decimal
from typing import Literal

from rondel_activities.execution.claiming import Wait
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault
from rondel_activities.paid_calls.budget_scopes import BudgetScope, scopes_of
from rondel_activities.paid_calls.description import PaidCall
from rondel_activities.paid_calls.request_fields import unbounded_field
from rondel_activities.protocols.fields import Body
from rondel_core.address import Address
from rondel_core.billing.budgets import (
    ASSUMED_MAX_TOKENS,
    BUDGET,
    USEFUL_TOKENS,
    Meter,
    allowance,
    fair_length,
    reservation_for,
)
from rondel_core.billing.price_list import dearest_behind, listed_context
from rondel_core.billing.pricing import Ceiling, ceiling_for, unpriced_message
from rondel_core.config.settings import Settings
from rondel_core.flow.parts import Budget
from rondel_core.optimizing.reserves import HeldBack
from rondel_core.text import counted
from rondel_core.units import dollars_to_picodollars, from_picodollars
from rondel_store import Transaction
from rondel_store.billing import ledger, spending
from rondel_store.runs import family, runs


@dataclass(frozen=True, kw_only=True)
class Reservation:
    usd: int | None
    tokens: int
    scopes: list[str]
    """The keys of the running totals that the call counts towards."""
    billed_to: str | None
    """The run whose step resumed this one, if any."""
    prompt_digest: str | None
    counted_before: int | None
    """The input tokens that the provider counted for the conversation's previous request."""
    cap: int | None = None
    """A `max_tokens` that a budget imposes."""
    owner: str = ""
    """The path of the loop that has that budget. Empty for the run's."""
    max_price: dict[str, float] | None = None
    """For OpenRouter under a dollar budget: the rates that were reserved, in dollars for a million tokens."""


@dataclass(frozen=True)
class _Limit:
    scope: BudgetScope
    unit: Literal["calls", "tokens", "usd"]
    meter: Meter
    batched: int
    """How many calls under this budget wait in providers' batches."""
    held_back: int = 0
    """The part of the meter's `spent` that is only being saved, for the last comparison of an `optimize`."""

    def leaving(self, held_back: HeldBack | None) -> _Limit:
        if held_back is None or not Address(held_back.loop).is_within(self.scope.owner):
            return self
        # The very last call reserves more than it will cost, so there must be room for that too.
        amount = getattr(held_back, self.unit) + (
            reservation_for(self.meter, USEFUL_TOKENS) if self.meter.per_token else 0
        )
        return replace(self, meter=replace(self.meter, spent=self.meter.spent + amount), held_back=amount)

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


class Admission:
    def __init__(self, tx: Transaction, call: PaidCall, run: StoredRun, settings: Settings) -> None:
        self._tx, self._call, self._settings = tx, call, settings
        self._resumer = family.resumer_of(tx, run.id)
        self._scopes = scopes_of(call.task, run, self._resumer)
        if (daily := settings.config.budget.daily_usd) is not None:
            cap = Budget.model_construct(usd=float(daily))
            self._scopes.append(BudgetScope(spending.today(tx), "The daily cap", "", cap, is_shared=True))

    def reserve(self, served_as: Sequence[str]) -> Reservation | Wait:
        """Work out what the call must reserve, or how long it must wait.

        Raises a `Fault` if a budget has run out, or if the call's cost has no bound that a budget can hold.

        `served_as` are the models that have answered in this one's place. The dearest of them is reserved for.
        """
        reservation = self._within_budgets(served_as)
        if self._call.way == "batch":
            return reservation
        name = self._call.route.provider
        provider = self._settings.provider(name)
        seconds = spending.seconds_until_free(
            self._tx, name, provider.max_concurrent, provider.requests_per_minute
        )
        return Wait(min(seconds, 1)) if seconds else reservation

    def _within_budgets(self, served_as: Sequence[str]) -> Reservation | Wait:
        call, scopes = self._call, self._scopes
        hidden_output = self._hidden_output() if any(_limits_spending(each) for each in scopes) else 0
        # On a server that no price list knows, the last count also shows whether it has cut the conversation.
        needs_count = scopes or call.route.price_list is None
        before, digest = call.prompt.last_count(self._tx) if needs_count else (None, None)
        most_input = call.prompt.by_last_count(before) if scopes and before else call.prompt.by_bytes()
        assumed = (
            None
            if served_as or all(each.budget.usd is None for each in scopes)
            else dearest_behind(call.route)
        )
        routes = [
            call.route,
            *(replace(call.route, model=model) for model in ([assumed] if assumed else served_as)),
        ]
        known = [each for route in routes if (each := ceiling_for(most_input, route, call.terms()))]
        rates = (
            Ceiling(max(each.fixed for each in known), max(each.per_output_token for each in known))
            if known
            else None
        )
        ceiling = rates and Ceiling(
            fixed=rates.fixed + rates.per_output_token * hidden_output,
            per_output_token=rates.per_output_token * call.copies,
        )
        limits = self._limits(most_input + hidden_output, ceiling)
        allowed: int | Meter | Literal["wait"] = (
            call.max_tokens or call.wire.default_limit or ASSUMED_MAX_TOKENS
        )
        if scopes:
            meters = [limit.meter for limit in limits]
            allowed = allowance(meters, call.max_tokens, call.width, reasons=call.reasons)
        if isinstance(allowed, Meter):
            raise self._spent(next(limit for limit in limits if limit.meter is allowed), most_input, assumed)
        if allowed == "wait" or any(map(self._is_saved_for_later_turns, limits)):
            parks = any(limit.batched for limit in limits) and runs.economy_of(self._tx, call.task.run)
            return Wait(0, is_for_budget=True, parks="no_room" if parks else None)
        reservation = Reservation(
            usd=ceiling.fixed + ceiling.per_output_token * allowed if ceiling else None,
            tokens=most_input + hidden_output + allowed * call.copies,
            scopes=[each.key for each in scopes],
            billed_to=self._resumer.run_id if self._resumer else None,
            prompt_digest=digest,
            counted_before=before,
        )
        if rates and call.route.is_openrouter and any(each.budget.usd is not None for each in scopes):
            per_million = {
                "prompt": rates.fixed / most_input / 1e6,
                "completion": rates.per_output_token / 1e6,
            }
            reservation = replace(reservation, max_price=per_million)
        by_size = [
            (limit.meter.tokens_for(limit.meter.limit - limit.meter.spent), limit.scope.owner)
            for limit in limits
            if limit.meter.per_token
        ]
        if by_size and allowed != call.max_tokens:
            return replace(reservation, cap=allowed, owner=min(by_size)[1])
        return reservation

    def _is_saved_for_later_turns(self, limit: _Limit) -> bool:
        """Whether the items that wait need the remaining calls. If all items took their first step, none might end."""
        needed = (limit.batched + 1) * self._call.later_turns + 1
        return limit.unit == "calls" and limit.batched > 0 and limit.meter.spent + needed > limit.meter.limit

    def _hidden_output(self) -> int:
        """The most reasoning tokens that the model can be billed for beyond the reply's limit.

        Raises a `Fault` if the call's cost has no bound.
        """
        call = self._call
        what = call.unbounded or unbounded_field(call.params, call.route)
        if not what and call.route.traits.reasons_past_its_limit and call.reasons:
            if context := listed_context(call.route):
                return context * call.copies
            what = f"the model `{call.route.name}`, whose reasoning no limit holds"
        if what:
            message = f"A request has {what}, whose cost no budget can bound. Remove it, or limit only calls."
            raise Fault(message, "UNBOUNDED_REQUEST", "never")
        return 0

    def _limits(self, fixed_tokens: int, ceiling: Ceiling | None) -> list[_Limit]:
        call, limits = self._call, []
        totals = [spending.committed(self._tx, scope.key) for scope in self._scopes]
        held = spending.held(self._tx) if self._scopes else {}
        for scope, total in zip(self._scopes, totals, strict=True):
            budget, others = scope.budget, held.get(scope.key, spending.Amount())
            batched = spending.batched(self._tx, scope.key)
            others = replace(others, usd=others.usd + batched.usd, tokens=others.tokens + batched.tokens)
            if budget.calls is not None:
                meter = Meter(limit=budget.calls, spent=total.calls, held=0, fixed=1, per_token=0)
                limits.append(_Limit(scope, "calls", meter, batched.calls))
            if budget.tokens is not None:
                meter = Meter(
                    limit=budget.tokens,
                    spent=total.tokens - others.tokens,
                    held=others.tokens,
                    fixed=fixed_tokens,
                    per_token=call.copies,
                )
                limits.append(_Limit(scope, "tokens", meter, batched.calls))
            if budget.usd is not None:
                if ceiling is None:
                    message = unpriced_message(call.route, self._settings)
                    raise Fault(message, "UNPRICED_MODEL", "never", of_run=not call.is_model_of_item)
                meter = Meter(
                    limit=dollars_to_picodollars(budget.usd),
                    spent=total.usd - others.usd,
                    held=others.usd,
                    fixed=ceiling.fixed,
                    per_token=ceiling.per_output_token,
                )
                limits.append(_Limit(scope, "usd", meter, batched.calls))
        return [limit.leaving(call.task.held_back) for limit in limits]

    def _spent(self, limit: _Limit, most_input: int, assumed: str | None) -> Fault:
        call, meter, message = self._call, limit.meter, f"{limit.name} cannot pay for another call."
        if limit.held_back:
            message += (
                f" It holds back {limit.amount(limit.held_back)}, to compare the best try with the start."
            )
        if limit.unit != "calls":
            reply_tokens = call.max_tokens or fair_length(reasons=call.reasons)
            reserved = reservation_for(meter, reply_tokens)
            rates = ", at the highest rates that it can be billed at" if limit.unit == "usd" else ""
            message += (
                f" {limit.amount(max(0, meter.limit - meter.spent))} is left. With up to {most_input:,} tokens in and "
                f"room for {reply_tokens:,} out, the call reserves {limit.amount(reserved)}{rates}. "
                f"A limit of {limit.amount(meter.spent + reserved)} would send it."
            )
            if call.route.traits.reasons_past_its_limit and call.reasons:
                message += " No limit holds this model's reasoning, so a whole context of it is reserved too."
            if assumed and limit.unit == "usd":
                message += (
                    f" This deployment has not yet said which model it serves, so the rates are those of {assumed}. "
                    f'To reserve less, add [prices."{call.route.name}"] to {self._settings.config_path}.'
                )
            if unknown := ledger.calls_with_no_count(self._tx, call.task.run):
                message += f" For {counted(unknown, 'earlier call')} no token count came, so the whole reservation counts."
        if limit.scope.is_shared:
            family.note_stopped_by(self._tx, call.task.run, limit.scope.key)
        return Fault(message, BUDGET, "never", limit.scope.owner)


def _limits_spending(scope: BudgetScope) -> bool:
    return scope.budget.usd is not None or scope.budget.tokens is not None


def with_price_limit(body: Body, reservation: Reservation) -> Body:
    """Add the reserved rates to an OpenRouter request as its `max_price`.

    Without that, OpenRouter may pick a host that is dearer than the listed price.
    """
    if reservation.max_price is None:
        return body
    routing = body.get("provider") or {}
    own = routing.get("max_price") or {}
    lowest = {name: min(rate, float(own.get(name, rate))) for name, rate in reservation.max_price.items()}
    return body | {"provider": routing | {"max_price": own | lowest}}
