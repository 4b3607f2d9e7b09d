"""A durable function's approvals and sleeps.

The function waits where it stands, so nothing is replayed unless its process ends. The question, the answer and
the end of a sleep are in the store, so a later pass waits for the same thing. A worker that is stopping, or
that is short of room, ends the pass and leaves the waiting to the workflow.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from rondel_activities.gateway.child_runs import ChildRuns
from rondel_activities.gateway.recorded_functions import RecordedFunctions
from rondel_activities.gateway.recorder import InterruptedPassError, ParkedError, Recorder
from rondel_activities.gateway.replays import Origin
from rondel_core.messages.refs import NewValues
from rondel_core.rehearsal import REHEARSAL
from rondel_core.text import excerpt
from rondel_store.coordination import claims
from rondel_store.db.transaction import Transaction
from rondel_store.runs import approvals, exchanges, sleeps, values
from rondel_store.runs.exchanges import WAIT, Exchange

_SECONDS_BETWEEN_LOOKS = 0.2
_MOST_WAITING_ON_A_WORKER = 200
_SECONDS_BEFORE_GIVING_UP_A_SLOT = 3


class Waits:
    def __init__(self, recorder: Recorder, functions: RecordedFunctions, children: ChildRuns) -> None:
        self._children = children
        self._recorder, self._functions, self._replays = recorder, functions, recorder.replays
        self._context, self._task = recorder.context, recorder.task
        self._ends: dict[str, float] = {}
        """For each wait in progress, by its address: when it ends at the latest, by `time.monotonic`."""

    async def ask(self, question: dict[str, Any], timeout: float | None, origin: Origin) -> dict[str, Any]:
        run_id, doing = self._task.run, f'ask "{excerpt(question["text"])}"'
        record = await self._begin(WAIT + NewValues().add(question), origin, doing, is_question=True)
        if record.state == "done":
            return dict(await self._recorder.restore(record.reply_key))
        address = record.call_address

        def request(tx: Transaction) -> None:
            asked = question | {"expires_at": timeout and tx.now + timeout}
            approvals.request(tx, run_id, address, self._recorder.step, asked)

        def look(tx: Transaction) -> tuple[dict[str, Any] | None, float]:
            approval = approvals.get(tx, run_id, address)
            return (approval.answer, approval.seconds_left(tx.now)) if approval else (None, math.inf)

        def time_out(tx: Transaction) -> None:
            if approval := approvals.get(tx, run_id, address):
                approvals.answer(tx, approval, approved=False, comment=None, by=None, timed_out=True)

        await self._recorder.write_if_wanted(request)
        async with self._waiting(record) as began:
            while (seen := await self._context.read(self._task, lambda _, stored: look(stored.tx)))[
                0
            ] is None:
                if seen[1] <= 0:
                    await self._recorder.write(time_out)
                else:
                    await self._rest(record, seen[1], began)
        await self._end(record, origin, answer := seen[0])
        return answer

    async def sleep(self, seconds: float, origin: Origin) -> None:
        # The length is not part of the digest, since code often works it out from the time of day.
        record = await self._begin(f"{WAIT}sleep", origin, "sleep", is_question=False)
        if record.state == "done":
            return
        seconds, step = REHEARSAL.length_of_sleep(seconds), self._recorder.step
        left = await self._recorder.write(
            lambda tx: sleeps.begin(tx, self._task.run, record.call_address, step, seconds)
        )
        # By the wall clock, which unlike the monotonic one goes on while a laptop is shut.
        ends_at = time.time() + left
        async with self._waiting(record) as began:
            while (left := ends_at - time.time()) > 0:
                await self._rest(record, left, began)
        await self._end(record, origin, {})

    async def _begin(self, digest: str, origin: Origin, doing: str, *, is_question: bool) -> Exchange:
        """Find the wait's record, in its turn, or make a new one."""
        replays, recorder = self._replays, self._recorder
        slot, outdated = await replays.take(digest, origin), []
        if recorded := replays.recorded.get(slot):
            await replays.turn_of(recorded, origin)
            replays.played(slot)
            if not is_question or not await self._has_heard_news_since(recorded):
                recorder.note_replay(recorded)
                return recorded
            # The answer may have been about something else than the code has in hand now.
            slot, outdated = replays.new_slot(digest), [recorded]
        outdated += await self._functions.require_no_effect_left_behind(origin, doing)
        for each in outdated:
            replays.pass_over(each.slot, as_taken=True)
        record = replace(recorder.new_exchange(slot, origin), state="begun")

        def change(tx: Transaction) -> None:
            exchanges.set_state(tx, self._task.run, outdated, "dropped")
            exchanges.put(tx, self._task.run, record)

        await recorder.write_if_wanted(change)
        return record

    async def _has_heard_news_since(self, question: Exchange) -> bool:
        """Whether a model, a marked function or a child run has given this pass what it lacked when it first asked."""
        if self._replays.latest_heard > question.position:
            return True
        return await self._context.read(
            self._task, lambda _, stored: self._children.have_paid_in_this_pass(stored.tx)
        )

    async def _end(self, record: Exchange, origin: Origin, answer: dict[str, Any]) -> None:
        new, run_id = NewValues(), self._task.run
        ended = replace(self._recorder.new_exchange(record.slot, origin), reply_key=new.add(answer))

        def change(tx: Transaction) -> None:
            exchanges.put(tx, run_id, ended)
            values.save(tx, run_id, new)
            approvals.mark_heard(tx, run_id, record.call_address)

        await self._recorder.write_if_wanted(change)

    @asynccontextmanager
    async def _waiting(self, record: Exchange) -> AsyncIterator[float]:
        """Count a wait as in progress, and yield the time at which it began."""
        context, task, recorder = self._context, self._task, self._recorder
        self._ends[record.call_address] = math.inf
        context.waiting_functions += 1
        try:
            recorder.note_progress()
            await recorder.write(
                lambda tx: claims.set_runs_code(tx, task.run, task.address, context.worker_id, False)
            )
            yield time.monotonic()
        except asyncio.CancelledError:
            # The code itself has stopped waiting, as with `asyncio.wait_for`.
            if not recorder.is_over():
                await recorder.write(lambda tx: exchanges.set_state(tx, task.run, [record], "dropped"))
            raise
        finally:
            del self._ends[record.call_address]
            context.waiting_functions -= 1
        if not (self._ends or context.stopping):
            await recorder.write(
                lambda tx: claims.set_runs_code(tx, task.run, task.address, context.worker_id, True)
            )

    async def _rest(self, record: Exchange, seconds_left: float, began: float) -> None:
        """Wait a moment, unless the pass has ended or should end."""
        context, now = self._context, time.monotonic()
        self._ends[record.call_address] = now + seconds_left
        if self._recorder.is_over():
            raise InterruptedPassError
        is_crowded = context.limited_queues or context.waiting_functions > _MOST_WAITING_ON_A_WORKER
        should_leave = context.stopping or (is_crowded and now - began > _SECONDS_BEFORE_GIVING_UP_A_SLOT)
        is_idle = not (self._recorder.is_busy or self._functions.are_running)
        if should_leave and is_idle and self._task.role == "step":
            left = min(*(end - now for end in self._ends.values()), context.seconds_left(self._task))
            raise ParkedError(None if left == math.inf else max(0, left) + 0.01)
        await asyncio.sleep(min(seconds_left, _SECONDS_BETWEEN_LOOKS * (1 + context.waiting_functions / 20)))

    def withdraw_the_rest(self, tx: Transaction) -> None:
        """Close the questions and sleeps that are still open when the code has returned."""
        open_waits = [
            each
            for each in exchanges.in_order(tx, self._task.run, self._task.address)
            if each.is_wait and each.state == "begun"
        ]
        exchanges.set_state(tx, self._task.run, open_waits, "dropped")
