"""One request of a turn, from the commit that opens its ledger row to the commit that settles it."""

from __future__ import annotations

import asyncio
import time
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from rondel_activities.execution import claiming
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.in_flight import RetryAfter, Work
from rondel_activities.observing import RequestReport
from rondel_activities.protocols.adapting import own_limit
from rondel_activities.protocols.completion import UNSTATED, Completion
from rondel_activities.protocols.fields import Body
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_activities.protocols.registry import Protocol
from rondel_activities.protocols.request import ModelRequest
from rondel_activities.turns.gate import Reservation
from rondel_activities.turns.live_text import LiveText
from rondel_activities.turns.quirks import Quirks
from rondel_activities.turns.replies import ParsedReply
from rondel_core.billing.pricing import charge_for, terms_of
from rondel_core.errors import UnavailableError
from rondel_core.logs import log
from rondel_core.messages.results import NoResult, TurnResult
from rondel_core.messages.tasks import TurnTask
from rondel_core.retries.backoff import Pause
from rondel_core.units import dollars_to_picodollars
from rondel_store import Transaction
from rondel_store.billing import ledger
from rondel_store.billing.ledger import Settlement
from rondel_store.coordination import claims
from rondel_store.coordination.claims import Claim
from rondel_store.runs import events, runs, transcript, values

Result = TypeVar("Result")

_MAX_SILENCE, _NOTED_SILENCE = 600, 15
_UNWATCHED_SECONDS = 0.02


class Sender(typing.Protocol):
    async def request(
        self, body: Body, completion: Completion, max_silence: float | None, on_data: Callable[[], None]
    ) -> None: ...


class Attempt:
    def __init__(
        self,
        tx: Transaction,
        context: WorkerContext,
        task: TurnTask,
        work: Work,
        flow_name: str,
        request: ModelRequest,
        claim: Claim,
        reservation: Reservation,
        quirks: Quirks,
        protocol: Protocol,
    ) -> None:
        """Opens the ledger row in `tx`."""
        self._context, self._work, self._flow_name, self._request = context, work, flow_name, request
        self._task, self._step = task, request.question.label
        step = self._step
        self.claim = claim
        self.quirks = quirks
        self.own_limit = own_limit(request, quirks.known, reservation.cap, protocol.default_limit)
        self.capped_by = reservation.owner if reservation.cap and reservation.cap == self.own_limit else None
        values.save(tx, task.run, request.values)
        self._call_id = ledger.open_call(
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
            worker_id=context.worker_id,
            reserved_usd=reservation.usd,
            reserved_tokens=reservation.tokens,
            prompt_digest=reservation.prompt_digest,
        )
        if claim.attempts > 1:
            events.add(tx, task.run, "text_withdrawn", step, task.path, attempt=claim.attempts - 1)
        events.add(
            tx, task.run, "turn_started", step, task.path, attempt=claim.attempts, model=request.route.name
        )
        followed = bool(runs.followed_among(tx, {task.run}))
        self.completion = protocol.completion()
        self.completion.limit = self.own_limit or request.max_tokens
        self.completion.counted_before = reservation.counted_before
        self.live = LiveText(context, task, step, claim.attempts, followed, self.completion)
        self.body = protocol.build_body(request, quirks.known, self.own_limit)
        self.began = self._heard_at = time.monotonic()
        self.error_code: str | None = None
        self.is_settled = False
        self._provider_error: ProviderError | None = None
        self._was_refused = False

    async def send(self, endpoint: Sender) -> None:
        request, completion = self._request, self.completion
        throttle = self._context.throttles[request.route.provider]
        # On the flex tier, a reply that has begun may still wait long for its turn.
        max_silence = self._context.settings.provider(request.route.provider).max_silence
        max_silence = max_silence or (None if request.is_flex else _MAX_SILENCE)
        watchers: list[asyncio.Task[None]] = []

        def watch() -> None:
            watchers.extend(map(asyncio.create_task, (self.live.keep_up(), self._note_silence(max_silence))))

        watching = asyncio.get_running_loop().call_later(_UNWATCHED_SECONDS, watch)
        try:
            with throttle.sending():
                await endpoint.request(self.body, completion, max_silence, self._heard)
        except ProviderError as error:
            self._provider_error = error
            raise
        except Exception as error:
            # An error that is raised while the SDK's error for a status is read does not make that request billed.
            self._was_refused = hasattr(error.__context__, "status_code")
            raise
        finally:
            watching.cancel()
            for watcher in watchers:
                watcher.cancel()
        throttle.answered()
        limit, usage = completion.limit, completion.usage
        if completion.finish_reason == UNSTATED and limit and usage and usage.output_tokens >= limit:
            completion.finish_reason = "length"

    def _heard(self) -> None:
        self._heard_at = time.monotonic()
        if self.completion.began:
            self._context.warming.reply_began(self._request.shared_start)

    async def _note_silence(self, max_silence: float | None) -> None:
        """So that `status` can tell a long reply from a stalled one."""
        period, was_silent = min(_NOTED_SILENCE, (max_silence or _MAX_SILENCE) / 4), False
        while True:
            await asyncio.sleep(period)
            seconds = time.monotonic() - self._heard_at
            if (is_silent := seconds >= period) or was_silent:
                note = partial(
                    ledger.note_silence, call_id=self._call_id, seconds=seconds if is_silent else None
                )
                with suppress(UnavailableError):
                    await self._context.writer.write(self._task.run, note)
            was_silent = is_silent

    def as_failed(self, error: ProviderError) -> Settlement:
        """A reply that is of no use is still billed, if the provider gave its count."""
        if self.completion.has_final_count:
            return self.as_answered(error.message)
        return Settlement("unconfirmed" if error.maybe_charged else "refused", error.message)

    def as_unanswered(self, note: str) -> Settlement:
        """Free only if it is known that the request was not sent, or that the provider refused it."""
        error = self._provider_error
        may_be_billed = error.maybe_charged if error else self.completion.sent and not self._was_refused
        return Settlement("unconfirmed" if may_be_billed else "refused", note)

    def as_answered(self, note: str | None) -> Settlement:
        """If pricing raises, the tokens are kept and the price is unknown."""
        completion, request = self.completion, self._request
        # No tokens for a reply that has text is no count at all, and must not be billed as free.
        if (usage := completion.salvaged_usage()) is None or (completion.content and not usage.output_tokens):
            return Settlement("answered", note)
        try:
            terms = terms_of(request.options.params, completion.service_tier)
            charge = charge_for(usage, request.route, completion.model, terms)
        except Exception as error:
            log.error("a call could not be priced", exc_info=True)
            return Settlement("answered", f"Pricing raised {type(error).__name__}.", usage)
        if request.route.is_openrouter and completion.charged_usd is not None:
            # It picks among hosts with prices of their own, so its word is the bill.
            usd = dollars_to_picodollars(completion.charged_usd)
            return Settlement("answered", note, usage, usd, None, charge.saved if charge else None)
        return Settlement("answered", note, usage, *(vars(charge).values() if charge else ()))

    async def settle(self, settlement: Settlement, also: Callable[[Transaction], Result]) -> Result:
        """Close the ledger row, in one commit with whatever came of it."""

        def change(tx: Transaction) -> Result:
            ledger.settle(tx, self._call_id, settlement)
            if self._request.route.provider == "azure":
                self.quirks.note_served(tx, self.completion.model)
            return also(tx)

        result = await claiming.write_until_stored(self._context, self._work, change)
        self.is_settled = True
        self._context.budget_waits.wake_next(self._task.run)
        report = RequestReport(
            self._task,
            self._flow_name,
            self._step,
            self.claim.attempts,
            self._request.route,
            self.body,
            self.completion,
            settlement,
            self.error_code,
            time.monotonic() - self.began,
        )
        self._context.tell_observers(lambda observer: observer.request_ended(report))
        return result

    async def record(self, settlement: Settlement, reply: ParsedReply) -> TurnResult | NoResult | RetryAfter:
        """Settle, with the reply as the turn's result and in the transcript."""
        task, request, rest = self._task, self._request, self.live.take()

        def change(tx: Transaction) -> TurnResult | NoResult | RetryAfter:
            result = claiming.conclude(tx, self._context, task, reply.result, reply.values, request.key)
            if result is reply.result:
                if rest:
                    self.live.write(tx, rest)
                transcript.add(tx, task.run, reply.row(task, request, settlement.usd))
                if reply.warning:
                    events.warn(tx, task.run, self._step, task.path, reply.warning)
            return result

        if (ended := await self.settle(settlement, change)) is reply.result:
            self._context.cache.remember(task.run, reply.values)
            self._context.tell_observers(
                lambda observer: observer.turn_recorded(self._flow_name, request.route.name)
            )
        return ended

    def release(self, tx: Transaction, reason: str | None, pause: Pause | None = None) -> None:
        """Give the address up for another attempt. With a `pause`, this one counts as a failure."""
        task, worker_id = self._task, self._context.worker_id
        if pause:
            claims.release_to_retry(tx, task.run, task.address, worker_id, reason or "", pause)
        else:
            claims.release(tx, task.run, task.address, worker_id)
        data: dict[str, Any] = {
            "attempt": self.claim.attempts,
            "reason": reason,
            "retry_in": pause and pause.seconds,
        }
        events.add(tx, task.run, "attempt_failed", self._step, task.path, **data)
