"""One model turn: commit a ledger row, send the request, then commit answer, usage and price together."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from structlog.contextvars import bind_contextvars

from rondel_activities import claims
from rondel_activities.body import build_body, quirk_for, refused_setting
from rondel_activities.claims import Wait
from rondel_activities.completions import Completion, Completions
from rondel_activities.failures import Fault, failed, out_of_time, seconds_left
from rondel_activities.flights import Flight, Later
from rondel_activities.gate import Gate, Reservation
from rondel_activities.live_text import LiveText
from rondel_activities.observing import RequestReport
from rondel_activities.pricing import charge_for
from rondel_activities.provider_errors import ProviderError
from rondel_activities.reading import Reading, read_reply
from rondel_activities.requests import Request
from rondel_activities.services import Services, StoredRun
from rondel_core.backoff import next_wait
from rondel_core.logs import log
from rondel_core.messages import Outcome
from rondel_core.refs import NewValues
from rondel_core.text import counted
from rondel_core.units import from_picodollars
from rondel_store import Transaction, events, ledger, results, runs, spending, transcript, values
from rondel_store.ledger import Settlement
from rondel_store.results import Claim

Result = TypeVar("Result")
_DEFAULT_TIMEOUT = 30 * 60
_LONGEST_SHARED_WAIT = 60
_SECOND_CHANCES = 2


@dataclass
class _Call:
    id: int
    claim: Claim
    quirks: set[str]
    began: float
    reservation: Reservation
    live: LiveText
    body: dict[str, Any]
    error: str | None = None


class Turn:
    def __init__(
        self, services: Services, completions: Completions, flight: Flight, run: StoredRun, request: Request
    ) -> None:
        self._services = services
        self._completions = completions
        self._flight = flight
        self._task = flight.task
        self._run = run
        self._request = request
        self._step = request.asking
        self._throttle = services.throttles[request.route.provider]
        self._endpoint = NewValues().add([request.route.base_url, request.route.model])
        self._second_chances = _SECOND_CHANCES if request.asking.retries is None else request.asking.retries

    async def run(self) -> Outcome | Later:
        services, flight = self._services, self._flight
        gate = Gate(self._task, self._run, self._request, services.settings)
        self._throttle.configured = gate.in_flight_limit

        def take(tx: Transaction) -> _Call | Outcome | Later | Wait:
            return claims.try_to_take(
                tx, services, self._task, self._step.label, self._request.key, partial(self._open, tx, gate)
            )

        while flight.cut_by != "shutdown":
            try:
                async with flight.within(None):
                    await self._throttle.enter()
            except TimeoutError:
                break
            try:
                call = await services.writer.write(self._task.run, take)
                ended = await self._attempt(call) if isinstance(call, _Call) else call
            finally:
                self._throttle.leave()
            if isinstance(ended, Outcome | Later):
                return ended
            await asyncio.sleep(ended.seconds if ended else 0)
        return Later("CALL_CLOSED", claims.SOON)

    def _open(self, tx: Transaction, gate: Gate, claim: Claim) -> _Call | Wait:
        task, request, step = self._task, self._request, self._step.label
        if isinstance(reservation := gate.admit(tx), Wait):
            return reservation
        values.save(tx, task.run, request.values)
        call_id = ledger.open_call(
            tx,
            run_id=task.run,
            address=task.address,
            step=step,
            path=task.path,
            iteration=task.iteration,
            attempt=claim.attempts,
            model=request.route.name,
            provider=request.route.provider,
            scopes=reservation.scopes,
            worker_id=self._services.worker_id,
            reserved_usd=reservation.usd,
            reserved_tokens=reservation.tokens,
        )
        if claim.attempts > 1:
            events.add(tx, task.run, "text_withdrawn", step, task.path, attempt=claim.attempts - 1)
        events.add(
            tx, task.run, "turn_started", step, task.path, attempt=claim.attempts, model=request.route.name
        )
        live = LiveText(self._services, task, step, claim.attempts, bool(runs.followed_among(tx, {task.run})))
        quirks = ledger.quirks(tx, self._endpoint)
        body = build_body(request, quirks, reservation.cap)
        return _Call(call_id, claim, quirks, time.monotonic(), reservation, live, body)

    async def _send(self, call: _Call) -> None:
        keeping_up = asyncio.create_task(call.live.keep_up())
        self._throttle.sending(+1)
        try:
            await self._completions.request(self._request.route, call.body, call.live.completion)
        finally:
            self._throttle.sending(-1)
            keeping_up.cancel()
        self._throttle.answered()

    async def _attempt(self, call: _Call) -> Outcome | Later | None:
        """None means: send again at once."""
        own_timeout = self._step.timeout
        bind_contextvars(attempt=call.claim.attempts)
        log.debug("request sent", model=self._request.route.name)
        try:
            async with self._flight.within(min(own_timeout or _DEFAULT_TIMEOUT, seconds_left(self._task))):
                await self._send(call)
        except TimeoutError:
            call.error = "CALL_CLOSED" if self._flight.cut_by else "TIMEOUT"
            return await self._cut(call, own_timeout)
        except ProviderError as error:
            call.error = error.code
            if error.code == "REQUEST_REJECTED" and (setting := refused_setting(error.message, call.body)):
                return await self._adapt(call, error, setting)
            return await self._provider_failed(call, error)
        except Exception as error:
            log.error("unexpected error", exc_info=True)
            call.error = "INTERNAL_ERROR"
            return await self._provider_failed(
                call, ProviderError("INTERNAL_ERROR", f"The call raised {error!r}.", "final", True)
            )
        return await self._answered(call, call.live.completion)

    async def _answered(self, call: _Call, completion: Completion) -> Outcome | Later | None:
        request, usage = self._request, completion.usage
        charge = usage and charge_for(
            usage, request.route, self._services.settings, completion.model, completion.service_tier
        )
        settlement = Settlement(
            "answered", None, usage, *((charge.picodollars, charge.rates) if charge else ())
        )
        capped_by = call.reservation.owner if call.reservation.cap else None
        if (reading := read_reply(self._task, request, completion, capped_by)) is None:
            fault = Fault("The model's reply was empty, each time it was asked.", "EMPTY_REPLY", "outer")
            return await self._second_chance(call, replace(settlement, note="empty"), fault)
        usd = str(from_picodollars(charge.picodollars)) if charge else None
        log.info(
            "turn answered",
            model=request.route.name,
            usd=usd,
            seconds=round(time.monotonic() - call.began, 3),
        )
        settlement, rest = replace(settlement, note=reading.note), call.live.take()
        ended = await self._settle(
            call, settlement, lambda tx: self._record(tx, call, settlement, reading, rest)
        )
        if ended is reading.outcome:
            self._services.cache.remember(self._task.run, reading.values)
            for observer in self._services.observers:
                observer.turn_recorded(self._run.flow.name, request.route.name)
        return ended

    async def _settle(
        self, call: _Call, settlement: Settlement, also: Callable[[Transaction], Result]
    ) -> Result:
        """Close the call's ledger row, in one commit with whatever came of it."""

        def change(tx: Transaction) -> Result:
            ledger.settle(tx, call.id, settlement)
            return also(tx)

        for observer in self._services.observers:
            observer.request_ended(
                RequestReport(
                    self._task,
                    self._run.flow.name,
                    self._step.label,
                    call.claim.attempts,
                    self._request.route,
                    call.body,
                    call.live.completion,
                    settlement,
                    call.error,
                    time.monotonic() - call.began,
                )
            )
        return await claims.insist(self._services, self._flight, change)

    def _record(
        self, tx: Transaction, call: _Call, settlement: Settlement, reading: Reading, rest: str
    ) -> Outcome | Later:
        task, request = self._task, self._request
        outcome = claims.conclude(tx, self._services, task, reading.outcome, reading.values, request.key)
        if outcome is reading.outcome:
            if rest:
                call.live.write(tx, rest)
            transcript.add(
                tx,
                task.run,
                address=task.address,
                step=self._step.label,
                path=task.path,
                iteration=task.iteration,
                party=task.party,
                speaker=request.asking.speaker,
                model=request.route.name,
                text_key=reading.text_key,
                reasoning_key=reading.reasoning_key,
                tool_calls_key=reading.tool_calls_key,
                request_key=request.key,
                usd=settlement.usd,
                note=reading.note,
            )
        return outcome

    async def _cut(self, call: _Call, own_timeout: float | None) -> Outcome | Later | None:
        if reason := self._flight.cut_by:
            log.info("call closed", reason=reason)
            await self._let_go(call, Settlement("unconfirmed", f"Closed by {reason}."))
            return Later("CALL_CLOSED", claims.SOON) if reason == "shutdown" else None
        if seconds_left(self._task) <= 0.01:
            return await self._fail(
                call, Settlement("unconfirmed", "Closed by a timeout."), out_of_time(self._task)
            )
        message = f"The call took longer than its timeout of {own_timeout or _DEFAULT_TIMEOUT:g} s."
        if own_timeout and self._step.retries is None:
            fault = Fault(f"{message} Raise `timeout`, or set `retries`.", "TIMEOUT", "outer")
            return await self._fail(call, Settlement("unconfirmed", message), fault)
        return await self._provider_failed(
            call, ProviderError("TIMEOUT", message, "temporary", maybe_charged=True)
        )

    async def _adapt(self, call: _Call, error: ProviderError, setting: str) -> Outcome | Later | None:
        settlement = Settlement("refused", error.message)
        if (quirk := quirk_for(setting, self._request, call.quirks)) is None:
            fault = Fault(f"{error.message} Remove or change `{setting}` in the flow.", error.code, "never")
            return await self._fail(call, settlement, fault)
        log.warning("the endpoint refuses a setting, so requests to it are adapted", setting=setting)
        await self._services.writer.write(
            self._task.run, lambda tx: ledger.add_quirk(tx, self._endpoint, quirk)
        )
        await self._let_go(call, settlement)
        return None

    async def _provider_failed(self, call: _Call, error: ProviderError) -> Outcome | Later | None:
        settlement = Settlement("unconfirmed" if error.maybe_charged else "refused", error.message)
        if error.outlook == "final":
            return await self._fail(call, settlement, Fault(error.message, error.code, "never"))
        if error.outlook == "doubtful":
            return await self._second_chance(
                call, settlement, Fault(error.message, error.code, "outer"), pause=1
            )
        spent = time.monotonic() - call.began
        rounds, tried = divmod(call.claim.failures, self._request.models)
        if error.code == "RATE_LIMITED":
            self._throttle.refused()
            if error.retry_after and self._request.models == 1:
                quiet = min(error.retry_after, _LONGEST_SHARED_WAIT)
                await claims.insist(
                    self._services,
                    self._flight,
                    lambda tx: spending.back_off(tx, self._request.route.provider, quiet),
                )
        wait = next_wait(
            failures=rounds + 1,
            waited=call.claim.waited + spent,
            retries=self._step.retries,
            retry_after=error.retry_after,
            jitter=random.random(),
        )
        if tried + 1 < self._request.models:  # A fallback has yet to be tried in this round.
            wait = claims.SOON
        if wait is None:
            message = f"{error.message} Gave up after {counted(call.claim.failures + 1, 'attempt')}."
            return await self._fail(call, settlement, Fault(message, error.code, "outer"))
        wait = max(claims.SOON, min(wait, seconds_left(self._task)))
        log.info("will retry", reason=error.message, seconds=round(wait, 1))
        await self._let_go(call, settlement, retry_in=wait, spent=spent)
        return Later(error.code, wait)

    async def _second_chance(
        self, call: _Call, settlement: Settlement, fault: Fault, pause: float = 0
    ) -> Outcome | Later | None:
        if self._second_chances <= 0:
            return await self._fail(call, settlement, fault)
        self._second_chances -= 1
        await self._let_go(call, settlement)
        await asyncio.sleep(pause)
        return None

    async def _let_go(
        self, call: _Call, settlement: Settlement, retry_in: float | None = None, spent: float = 0
    ) -> None:
        task, reason = self._task, None if retry_in is None else settlement.note

        def change(tx: Transaction) -> None:
            results.release(
                tx, task.run, task.address, self._services.worker_id, reason, spent + (retry_in or 0)
            )
            events.add(
                tx,
                task.run,
                "attempt_failed",
                self._step.label,
                task.path,
                attempt=call.claim.attempts,
                reason=settlement.note,
                retry_in=retry_in,
            )

        await self._settle(call, settlement, change)

    async def _fail(self, call: _Call, settlement: Settlement, fault: Fault) -> Outcome | Later:
        new = NewValues()
        outcome = failed(self._task, self._step.label, fault, new)
        return await self._settle(
            call, settlement, lambda tx: claims.conclude(tx, self._services, self._task, outcome, new)
        )
