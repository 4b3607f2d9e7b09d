"""The requests that one pass of a step's own code makes of models: each is replayed, paid for, or refused."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from rondel_activities.execution.in_flight import Work
from rondel_activities.failures import Fault, as_fault
from rondel_activities.gateway import relay
from rondel_activities.gateway.differences import difference
from rondel_activities.gateway.program_call import ProgramCall, StepMemory
from rondel_activities.gateway.recorder import InterruptedPassError, Recorder
from rondel_activities.gateway.replays import Origin
from rondel_activities.gateway.request_size import RequestSize
from rondel_activities.gateway.requests import ProgramRequest
from rondel_activities.gateway.server import Responder
from rondel_activities.protocols.transport import PROVIDER_HEADER, Endpoint, Endpoints
from rondel_core.config.providers import route_for_program, route_to
from rondel_core.errors import UnavailableError
from rondel_core.rehearsal import REHEARSAL
from rondel_core.units import from_picodollars
from rondel_store.runs import events, exchanges
from rondel_store.runs.exchanges import Exchange, Slot

_QUICK_TO_MEASURE = 50_000


class MeteredCalls:
    def __init__(
        self,
        recorder: Recorder,
        endpoints: Endpoints,
        on_request: Callable[[Slot, Origin | None], None],
        *,
        is_strict: bool,
    ) -> None:
        self._recorder, self._endpoints, self._on_request = recorder, endpoints, on_request
        self._context, self._task, self._replays = recorder.context, recorder.task, recorder.replays
        self._is_strict = is_strict
        self._works: set[Work] = set()
        self._undelivered: list[tuple[Slot, Responder, asyncio.Task[None]]] = []
        self._memory = StepMemory()
        self._first_miss: tuple[int, ProgramRequest] | None = None
        self._looking: asyncio.Task[str | None] | None = None
        self.count = self._replayed = self._reused = 0

    async def answer(self, request: ProgramRequest, responder: Responder) -> None:
        slot, origin = await self._slot_of_retry(request), request.incoming.origin
        if slot is None:
            slot = await self._replays.take(request.digest, origin)
            self.count += 1
            self._on_request(slot, origin)
        job = self._recorder.in_background(self._replay_or_pay(slot, request, responder))
        self._undelivered.append(entry := (slot, responder, job))
        await asyncio.wait([job])
        if not (responder.is_gone and slot in self._replays.recorded) and entry in self._undelivered:
            self._undelivered.remove(entry)
        if origin:
            await asyncio.wrap_future(responder.closed)
            self._recorder.in_background(self._note_whether_heard(slot, responder))
        self._replays.played(slot)

    async def _slot_of_retry(self, request: ProgramRequest) -> Slot | None:
        """If the request is an SDK's retry of a call that it hung up on, wait for that call and give its slot.

        The retry then gets the first call's answer, and nothing is paid twice. None if there is no such answer.
        """
        for entry in self._undelivered if request.is_sdk_retry else ():
            slot, responder, job = entry
            if slot.digest == request.digest and responder.is_gone:
                self._undelivered.remove(entry)
                await asyncio.wait([job])
                return slot if slot in self._replays.recorded else None
        return None

    async def _replay_or_pay(self, slot: Slot, request: ProgramRequest, responder: Responder) -> None:
        try:
            if recorded := self._replays.recorded.get(slot):
                await self._replay(recorded, request.incoming.origin, responder)
            elif not await self._pay(slot, request, responder):
                await responder.error(503, "The call was closed before its reply came.", "CALL_CLOSED")
        except UnavailableError as error:
            await responder.error(503, error.message, error.code)
        except InterruptedPassError as interruption:
            self._recorder.stop(interruption)
            await responder.error(400, "This step has ended.", "STEP_ENDED")
        except Exception as error:
            self._recorder.stop(fault := as_fault(error))
            await responder.error(400, fault.message, fault.code)
        if slot not in self._replays.recorded:
            self._replays.give_back(slot)
            self.count -= 1

    async def _replay(self, recorded: Exchange, origin: Origin | None, responder: Responder) -> None:
        packed = await self._context.read(self._task, lambda _, stored: stored.resolve(recorded.reply_key))
        self._memory.tokens_of_reply[str(packed["id"])] = packed["tokens"]
        if self._recorder.note_replay(recorded) and recorded.turn:
            self._replayed += 1
            self._reused += recorded.turn.usd or 0
        if recorded.gave_up_after is not None and origin and recorded.made_in != self._replays.this_pass:
            await self._replays.hold_back(recorded, asyncio.wrap_future(responder.closed))
            if responder.closed.done():
                return
            recorded = replace(
                recorded, position=next(self._replays.positions)
            )  # To the code, it is a new reply.
        await relay.replay(packed, responder, partial(self._replays.hand_over, recorded, origin))

    async def _note_whether_heard(self, slot: Slot, responder: Responder) -> None:
        record, recorder = self._replays.recorded.get(slot), self._recorder
        if record and (record.gave_up_after is None) != (responder.gave_up_after is None):
            record = self._replays.recorded[slot] = replace(record, gave_up_after=responder.gave_up_after)
            await recorder.write(lambda tx: exchanges.set_gave_up(tx, self._task.run, record))

    async def _pay(self, slot: Slot, request: ProgramRequest, responder: Responder) -> bool:
        """Have the request paid for, and pass its reply on. Returns False if no reply was recorded."""
        recorder, task, origin = self._recorder, self._task, request.incoming.origin
        if self._replays.may_differ(slot):
            await self._look_for_difference(request)
        endpoint = await self._endpoint_for(request)
        measure = partial(RequestSize, request, endpoint.route, self._memory.tokens_of_reply)
        is_small = len(request.incoming.body) < _QUICK_TO_MEASURE
        size = measure() if is_small else await self._context.off_the_loop(measure)
        if recorder.cut_by:
            return False
        self._works.add(work := Work(task.run, task.epoch))
        call = ProgramCall(
            context=self._context,
            run=recorder.run,
            task=task,
            width=task.width * len(self._works),
            endpoint=endpoint,
            request=request,
            size=size,
            responder=responder,
            new_exchange=lambda: replace(
                recorder.new_exchange(slot, origin), gave_up_after=responder.gave_up_after
            ),
            memory=self._memory,
        )
        try:
            exchange = await call.make(work)
        finally:
            self._works.discard(work)
        if exchange is None:
            return False
        self._replays.recorded[slot] = exchange
        recorder.note_progress()
        if crash := REHEARSAL.crash_after(None):
            lost = [] if crash.is_recorded else [exchange]
            await recorder.write(lambda tx: exchanges.set_state(tx, task.run, lost, "dropped"))
            raise InterruptedPassError
        await self._replays.hand_over(exchange, origin)
        await call.finish()
        return True

    async def _endpoint_for(self, request: ProgramRequest) -> Endpoint:
        model, incoming, settings = request.body["model"], request.incoming, self._context.settings
        if incoming.addressed_to:
            route = route_to(*incoming.addressed_to, model, request.protocol, settings)
            return self._endpoints.of_own_client(route)
        route = route_for_program(model, request.protocol, settings, incoming.headers.get(PROVIDER_HEADER))
        route.require_usable()
        return await self._endpoints.of(route)

    async def _look_for_difference(self, request: ProgramRequest) -> None:
        if self._looking is None:
            self._first_miss = self.count, request
            self._looking = asyncio.create_task(self._announce_difference())
        if self._is_strict and (found := await asyncio.shield(self._looking)):
            advice = "Nothing was paid for it. To go on from here, resume with --no-strict."
            raise Fault(f"{found} {advice}", "REPLAY_DIFFERS", "never", of_run=True)

    async def _announce_difference(self) -> str | None:
        if (found := await self._difference_from(await self._replays.left_out())) and not self._is_strict:
            task, step = self._task, self._recorder.step
            await self._recorder.write(
                lambda tx: events.add(tx, task.run, "replay_differed", step, task.path, difference=found)
            )
        return found

    async def _difference_from(self, left_out: Exchange | None) -> str | None:
        if left_out is None or self._first_miss is None:
            return None
        (number, request), key = self._first_miss, left_out.turn.request_key if left_out.turn else None
        return await self._context.read(
            self._task, lambda _, stored: difference(number, request, key, stored)
        )

    def cut(self, reason: str) -> None:
        self._recorder.cut_by = reason
        for work in self._works:
            work.cut(reason)

    async def summary(self) -> dict[str, Any]:
        if self._looking:
            self._looking.cancel()
        return {
            "calls": self.count,
            "replayed_calls": self._replayed,
            "reused_usd": f"{from_picodollars(self._reused):f}",
            "difference": await self._difference_from(self._replays.first_left_out()),
        }
