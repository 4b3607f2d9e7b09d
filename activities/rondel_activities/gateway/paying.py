"""One request of a program that has no record: through the gate, onto the ledger, and into the record."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from rondel_activities.execution.claiming import Wait
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.in_flight import Work
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault, out_of_time
from rondel_activities.gateway.bounding import Bounded
from rondel_activities.gateway.relay import Relay, pass_error_on
from rondel_activities.gateway.requests import ProgramRequest
from rondel_activities.gateway.server import Responder
from rondel_activities.protocols.adapting import adaptation, is_about_a_limit
from rondel_activities.protocols.completion import joined
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_activities.protocols.transport import Endpoint
from rondel_activities.turns.attempt import Attempt
from rondel_activities.turns.gate import BudgetGate
from rondel_activities.turns.quirks import Quirks
from rondel_core.billing.budgets import BUDGET
from rondel_core.messages.refs import NewValues
from rondel_core.messages.tasks import TurnTask
from rondel_store.billing import ledger, spending
from rondel_store.billing.ledger import Settlement
from rondel_store.coordination.claims import Claim
from rondel_store.db.transaction import Transaction
from rondel_store.runs import exchanges, transcript, values
from rondel_store.runs.exchanges import Exchange
from rondel_store.runs.transcript import TurnRow

_LONGEST_CALL = 3600
_LONGEST_SHARED_WAIT = 60
_NOTES = {"length": "truncated", "window": "truncated", "filtered": "filtered", "refused": "refusal"}


@dataclass
class PaidCall:
    context: WorkerContext
    run: StoredRun
    task: TurnTask
    """Its address is below the step's."""
    work: Work
    endpoint: Endpoint
    request: ProgramRequest
    bounded: Bounded
    responder: Responder
    exchange: Exchange
    """Its place in the record, with no reply yet."""
    stored_keys: set[str]
    """Of the values that the step's earlier calls have stored."""
    tokens_of_reply: dict[str, int]

    async def make(self) -> Exchange | None:
        """None if there is no reply to record. Raises a `Fault` that must end the step."""
        context, route = self.context, self.endpoint.route
        throttle = context.throttles[route.provider]
        throttle.configured = context.settings.provider(route.provider).max_concurrent
        waits = count()
        while not self.responder.is_gone:
            async with self.work.holding(throttle, context.connections) as may_go:
                opened = await context.writer.write(self.task.run, self._open) if may_go else None
                if not isinstance(opened, Wait):
                    context.budget_waits.wake_next(self.task.run)
                ended = await self._send_and_settle(opened) if isinstance(opened, Attempt) else opened
            if isinstance(ended, Fault):
                raise ended
            if not isinstance(ended, Wait):
                return ended
            await ended.until_over(context, self.task.run, next(waits))
        return None

    def _open(self, tx: Transaction) -> Attempt | Wait | Fault | None:
        context, task, request = self.context, self.task, self.bounded.request
        if context.halt_for(row := context.run_row(tx, task, lock=True), task):
            return None
        if row.paused:
            return Wait(0.25)
        if context.seconds_left(task, tx) <= 0:
            return out_of_time(task)
        quirks, gate = Quirks(tx, request), BudgetGate(task, self.run, request, context.settings)
        if self.bounded.why_not and gate.limits_spending:
            message = f"A request has {self.bounded.why_not}, whose cost no budget can bound. Remove it, or limit only calls."
            return Fault(message, "UNBOUNDED_REQUEST", "never")
        try:
            reservation = gate.admit(tx, quirks.served_as)
        except Fault as fault:
            return fault
        if isinstance(reservation, Wait):
            return reservation
        claim = Claim(attempts=ledger.attempts_at(tx, task.run, task.address) + 1)
        wire = self.request.wire()
        return Attempt(
            tx, context, task, self.work, self.run.flow.name, request, claim, reservation, quirks, wire
        )

    async def _send_and_settle(self, attempt: Attempt) -> Exchange | Wait | Fault | None:
        completion = attempt.completion
        relay = Relay(
            self.endpoint, self.request.incoming, self.responder, hides_count=self.request.lacks_usage
        )
        try:
            async with self.work.within(_LONGEST_CALL):
                await attempt.send(relay)
        except ProviderError as error:
            # What an unknown finish reason means is for the program to say.
            if error.code != "REPLY_INCOMPLETE" or completion.ending != "unknown":
                return await self._failed(attempt, error)
        except Exception as error:
            if not completion.ended:
                reason = self.work.cut_by or (
                    "a timeout" if isinstance(error, TimeoutError) else type(error).__name__
                )
                await self._release(attempt, attempt.as_unanswered(f"Closed by {reason}."))
                return None
        if completion.ending == "length" and attempt.capped_by is not None:
            await self._release(attempt, attempt.as_answered("truncated"))
            return self._too_long(attempt)
        recorded = await self._record(attempt, relay)
        await relay.finish()
        return recorded

    def _too_long(self, attempt: Attempt) -> Fault:
        message = (
            f"The budget limited a reply to {attempt.own_limit:,} tokens, which was too few. "
            "Raise the budget, or have the request set a higher limit of its own."
        )
        return Fault(message, BUDGET, "never", attempt.capped_by)

    async def _failed(self, attempt: Attempt, error: ProviderError) -> Wait | Fault | None:
        attempt.error_code, request, provider = error.code, self.bounded.request, self.endpoint.route.provider
        change = adaptation(error, request, attempt.body, attempt.quirks.known, attempt.own_limit)
        is_ours = isinstance(change, str) and (change == "stream_options" or is_about_a_limit(change))
        if error.code == "RATE_LIMITED":
            self.context.throttles[provider].refused()

        def note(tx: Transaction) -> None:
            if is_ours:
                attempt.quirks.add(tx, str(change))
            if error.code == "RATE_LIMITED" and error.retry_after:
                spending.back_off(tx, provider, min(error.retry_after, _LONGEST_SHARED_WAIT))
            attempt.release(tx, error.message)

        await attempt.settle(attempt.as_failed(error), note)
        if is_ours and not self.responder.has_begun:
            return Wait(0)
        if attempt.capped_by is not None and request.max_tokens and "budget_tokens" in error.message:
            return self._too_long(attempt)
        await pass_error_on(error, self.responder)
        return None

    async def _release(self, attempt: Attempt, settlement: Settlement) -> None:
        await attempt.settle(settlement, partial(attempt.release, reason=settlement.note))

    async def _record(self, attempt: Attempt, relay: Relay) -> Exchange:
        task, completion, new = self.task, attempt.completion, NewValues()
        settlement = attempt.as_answered(note := _NOTES.get(completion.ending))
        tokens = settlement.usage.input_tokens + settlement.usage.output_tokens if settlement.usage else 0
        self.tokens_of_reply[str(completion.id)] = tokens
        reasoning, calls = joined(completion.reasoning), completion.tool_calls
        turn = TurnRow(
            *(task.address, self.bounded.request.question.label, task.path, task.iteration),
            new.add(joined(completion.content or completion.refusal)),
            model=self.endpoint.route.name,
            reasoning_key=new.add(reasoning) if reasoning else None,
            request_key=self.request.store(new),
            tool_calls_key=new.add(calls) if calls else None,
            usd=settlement.usd,
            note=note,
        )
        reply_key = new.add(relay.packed() | {"id": completion.id, "tokens": tokens})
        exchange = replace(self.exchange, reply_key=reply_key, turn=json.dumps(vars(turn)))
        unstored = {key: body for key, body in new.items() if key not in self.stored_keys}
        rest = attempt.live.take()

        def change(tx: Transaction) -> bool:
            if exchanges.add(tx, task.run, exchange):
                values.save(tx, task.run, unstored)
                attempt.live.write(tx, rest)
                transcript.add(tx, task.run, turn)
                return True
            return False

        if await attempt.settle(settlement, change):
            self.stored_keys.update(unstored)
            self.context.tell_observers(
                lambda observer: observer.turn_recorded(self.run.flow.name, self.endpoint.route.name)
            )
        return exchange
