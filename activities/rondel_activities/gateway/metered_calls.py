"""All the calls of one pass of a step's own code: each is replayed, paid for, or refused."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from typing import Any

from rondel_activities.execution import claiming
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.in_flight import Work
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault, as_fault
from rondel_activities.gateway import relay
from rondel_activities.gateway.differences import difference
from rondel_activities.gateway.program_call import ProgramCall, StepMemory
from rondel_activities.gateway.replays import Replays
from rondel_activities.gateway.request_size import RequestSize
from rondel_activities.gateway.requests import ProgramRequest
from rondel_activities.gateway.server import Responder
from rondel_activities.protocols.transport import PROVIDER_HEADER, Endpoints
from rondel_core.config.providers import route_for_program
from rondel_core.errors import UnavailableError
from rondel_core.messages.tasks import FunctionTask
from rondel_core.units import from_picodollars
from rondel_store.runs import events, exchanges
from rondel_store.runs.exchanges import Exchange, Slot

_QUICK_TO_MEASURE = 50_000


class MeteredCalls:
    def __init__(
        self,
        context: WorkerContext,
        endpoints: Endpoints,
        task: FunctionTask,
        run: StoredRun,
        replays: Replays,
        stop: Callable[[Fault], None],
        *,
        is_strict: bool,
    ) -> None:
        self._context, self._endpoints, self._task, self._run = context, endpoints, task, run
        self.replays, self._stop, self._is_strict = replays, stop, is_strict
        self._step = run.step(task.node).label
        self._works: set[Work] = set()
        self._cut_by: str | None = None
        self._pending: set[asyncio.Task[Any]] = set()
        self._undelivered: list[tuple[Slot, Responder, asyncio.Task[None]]] = []
        self._memory = StepMemory()
        self._first_miss: tuple[int, ProgramRequest] | None = None
        self._looking: asyncio.Task[str | None] | None = None
        self.on_request: Callable[[Slot], None] = lambda slot: None
        self.order = self.count = self.replayed = self.reused = 0

    async def answer(self, request: ProgramRequest, responder: Responder) -> None:
        slot = await self._slot_of_retry(request)
        if slot is None:
            slot, self.count = self.replays.take(request.digest), self.count + 1
            self.on_request(slot)
        job = self.in_background(self._replay_or_pay(slot, request, responder))
        self._undelivered.append(entry := (slot, responder, job))
        await asyncio.wait([job])
        if not (responder.is_gone and slot in self.replays.recorded) and entry in self._undelivered:
            self._undelivered.remove(entry)

    async def _slot_of_retry(self, request: ProgramRequest) -> Slot | None:
        """If the request is an SDK's retry of a call that it hung up on, wait for that call and give its
        slot.

        The retry then gets the first call's answer, and nothing is paid twice. None if there is no such
        answer.
        """
        for entry in self._undelivered if request.is_sdk_retry else ():
            slot, responder, job = entry
            if slot.digest == request.digest and responder.is_gone:
                self._undelivered.remove(entry)
                await asyncio.wait([job])
                return slot if slot in self.replays.recorded else None
        return None

    async def _replay_or_pay(self, slot: Slot, request: ProgramRequest, responder: Responder) -> None:
        try:
            if recorded := self.replays.recorded.get(slot):
                packed = await self._context.read(
                    self._task, lambda _, stored: stored.resolve(recorded.reply_key)
                )
                self._memory.tokens_of_reply[str(packed["id"])] = packed["tokens"]
                self.note_replay(recorded)
                await relay.replay(packed, responder)
            elif exchange := await self._pay(slot, request, responder):
                self.replays.recorded[slot] = exchange
            else:
                await responder.error(503, "The call was closed before its reply came.", "CALL_CLOSED")
        except UnavailableError as error:
            await responder.error(503, error.message, error.code)
        except Exception as error:
            self._stop(fault := as_fault(error))
            await responder.error(400, fault.message, fault.code)
        if slot not in self.replays.recorded:
            self.replays.give_back(slot)
            self.count -= 1

    def new_exchange(self, slot: Slot) -> Exchange:
        self.order += 1
        this_pass = self.replays.this_pass
        return Exchange(
            address=self._task.address, slot=slot, position=self.order, made_in=this_pass, used_in=this_pass
        )

    def note_replay(self, recorded: Exchange) -> None:
        """Count a recorded call as replayed in this pass.

        The write to the store runs in the background, since losing it would only make a statistic wrong.
        """
        if recorded.used_in == self.replays.this_pass:
            return
        self.order += 1
        if recorded.turn:
            self.replayed += 1
            self.reused += recorded.turn.usd or 0
        note = partial(
            exchanges.note_use, run_id=self._task.run, exchange=recorded, this_pass=self.replays.this_pass
        )
        self.replays.recorded[recorded.slot] = replace(recorded, used_in=self.replays.this_pass)
        self.in_background(self.write(note))

    async def _pay(self, slot: Slot, request: ProgramRequest, responder: Responder) -> Exchange | None:
        context, task, exchange = self._context, self._task, self.new_exchange(slot)
        if self.replays.may_differ(slot):
            await self._look_for_difference(request)
        route = route_for_program(
            request.body["model"],
            request.protocol,
            context.settings,
            request.incoming.headers.get(PROVIDER_HEADER),
        )
        route.require_usable()
        endpoint = await self._endpoints.of(route)
        measure = partial(RequestSize, request, route, self._memory.tokens_of_reply)
        size = (
            measure()
            if len(request.incoming.body) < _QUICK_TO_MEASURE
            else await context.off_the_loop(measure)
        )
        if self._cut_by:
            return None
        self._works.add(work := Work(task.run, task.epoch))
        try:
            return await ProgramCall(
                context=context,
                run=self._run,
                task=task,
                width=task.width * len(self._works),
                endpoint=endpoint,
                request=request,
                size=size,
                responder=responder,
                exchange=exchange,
                memory=self._memory,
            ).make(work)
        finally:
            self._works.discard(work)

    async def _look_for_difference(self, request: ProgramRequest) -> None:
        if self._looking is None:
            self._first_miss = self.count, request
            self._looking = asyncio.create_task(self._announce_difference())
        if self._is_strict and (found := await asyncio.shield(self._looking)):
            advice = "Nothing was paid for it. To go on from here, resume with --no-strict."
            raise Fault(f"{found} {advice}", "REPLAY_DIFFERS", "never", of_run=True)

    async def _announce_difference(self) -> str | None:
        if (found := await self._difference_from(await self.replays.left_out())) and not self._is_strict:
            task = self._task
            await self.write(
                lambda tx: events.add(
                    tx, task.run, "replay_differed", self._step, task.path, difference=found
                )
            )
        return found

    async def _difference_from(self, left_out: Exchange | None) -> str | None:
        if left_out is None or self._first_miss is None:
            return None
        (number, request), key = self._first_miss, left_out.turn.request_key if left_out.turn else None
        return await self._context.read(
            self._task, lambda _, stored: difference(number, request, key, stored)
        )

    async def write(self, change: Callable[..., object]) -> None:
        work = Work(self._task.run, self._task.epoch)
        work.cut_by = self._cut_by
        await claiming.write_until_stored(self._context, work, change)

    def in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._pending.add(job := asyncio.create_task(work))
        job.add_done_callback(self._pending.discard)
        return job

    async def drain(self) -> None:
        """Wait for all pending calls and writes. A paid reply is read to its end, even if the program is
        gone.
        """
        while self._pending:
            await asyncio.wait(self._pending)

    def cut(self, reason: str) -> None:
        self._cut_by = reason
        for work in self._works:
            work.cut(reason)

    async def summary(self) -> dict[str, Any]:
        if self._looking:
            self._looking.cancel()
        return {
            "calls": self.count,
            "replayed_calls": self.replayed,
            "reused_usd": f"{from_picodollars(self.reused):f}",
            "difference": await self._difference_from(self.replays.first_left_out()),
        }
