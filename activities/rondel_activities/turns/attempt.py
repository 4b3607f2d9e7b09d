"""One request of a turn, from the commit that opens its ledger row to the commit that settles it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar

from rondel_activities.execution import claiming
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.in_flight import RetryAfter, Work
from rondel_activities.observing import RequestReport
from rondel_activities.protocols.chat import ChatCompletions
from rondel_activities.protocols.chat_body import build_body
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_activities.protocols.request import ModelRequest
from rondel_activities.turns.gate import Reservation
from rondel_activities.turns.live_text import LiveText
from rondel_activities.turns.replies import ParsedReply
from rondel_core.billing.pricing import charge_for, terms_of
from rondel_core.logs import log
from rondel_core.messages.refs import NewValues
from rondel_core.messages.results import NoResult, TurnResult
from rondel_core.messages.tasks import TurnTask
from rondel_core.retries.backoff import Pause
from rondel_store import Transaction
from rondel_store.billing import ledger
from rondel_store.billing.ledger import Settlement
from rondel_store.coordination import claims
from rondel_store.coordination.claims import Claim
from rondel_store.runs import events, runs, transcript, values

Result = TypeVar("Result")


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
    ) -> None:
        """Opens the ledger row in `tx`."""
        self._context, self._work, self._flow_name, self._request = context, work, flow_name, request
        self._task, self._step = task, request.question.label
        step = self._step
        self.claim = claim
        self.capped_by = reservation.owner if reservation.cap else None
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
        self._live = LiveText(context, task, step, claim.attempts, bool(runs.followed_among(tx, {task.run})))
        self._endpoint = NewValues().add([request.route.base_url, request.route.model])
        self.completion = self._live.completion
        self.quirks = ledger.quirks(tx, self._endpoint)
        self.body = build_body(request, self.quirks, reservation.cap)
        self.began = time.monotonic()
        self.error_code: str | None = None
        self.is_settled = False
        self._provider_error: ProviderError | None = None

    async def send(self, completions: ChatCompletions) -> None:
        throttle = self._context.throttles[self._request.route.provider]
        keeping_up = asyncio.create_task(self._live.keep_up())
        try:
            with throttle.sending():
                await completions.request(self._request.route, self.body, self.completion)
        except ProviderError as error:
            self._provider_error = error
            raise
        finally:
            keeping_up.cancel()
        throttle.answered()

    def as_unanswered(self, note: str) -> Settlement:
        """Free only if it is known that the request was not sent, or that the provider refused it."""
        error = self._provider_error
        may_be_billed = error.maybe_charged if error else self.completion.sent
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
        return Settlement("answered", note, usage, *((charge.picodollars, charge.rates) if charge else ()))

    async def settle(self, settlement: Settlement, also: Callable[[Transaction], Result]) -> Result:
        """Close the ledger row, in one commit with whatever came of it."""

        def change(tx: Transaction) -> Result:
            ledger.settle(tx, self._call_id, settlement)
            return also(tx)

        result = await claiming.write_until_stored(self._context, self._work, change)
        self.is_settled = True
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
        task, request, rest = self._task, self._request, self._live.take()

        def change(tx: Transaction) -> TurnResult | NoResult | RetryAfter:
            result = claiming.conclude(tx, self._context, task, reply.result, reply.values, request.key)
            if result is reply.result:
                if rest:
                    self._live.write(tx, rest)
                transcript.add(tx, task.run, reply.row(task, request, settlement.usd))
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

    def remember_quirk(self, tx: Transaction, quirk: str) -> None:
        ledger.add_quirk(tx, self._endpoint, quirk)
