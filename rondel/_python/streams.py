"""An agent's run as it goes: whole messages once they are recorded, or pieces of text as they arrive."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from functools import cache
from typing import Self

from rondel._python.agent_runs import AgentRun
from rondel._python.responses import AgentResponse, AgentResponseUpdate
from rondel_core.address import Address

_POLL_SECONDS = 0.03
_ASK_FOR_TEXT_SECONDS = 2


class ResponseStream:
    def __init__(self, begin: Callable[[], AgentRun], *, by_token: bool = False) -> None:
        self._run = cache(begin)
        self._updates = _updates(self._run, _Pieces if by_token else _Messages)
        self.aclose = self._updates.aclose

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AgentResponseUpdate:
        return await anext(self._updates)

    async def get_final_response(self) -> AgentResponse:
        """Wait for the run, reading any updates that are left, and return its response.

        If the agent has a loop, the response holds only the last iteration.
        """
        async for _ in self:
            pass
        return self._run().response(final_only=True)


class _Messages:
    """Streams a run as whole messages. Each is already recorded, so a retry never withdraws one."""

    def __init__(self, run: AgentRun) -> None:
        self._run, self._turns_seen = run, run.after_turn

    def news(self) -> Iterator[AgentResponseUpdate]:
        for number, iteration, message in self._run.messages(self._turns_seen):
            self._turns_seen = number
            if message.text and message.role != "tool":
                yield AgentResponseUpdate(message.text, message.role, iteration)


class _Pieces:
    """Streams a run's replies as pieces of text, while they arrive.

    The pieces of a reply, less any text that is withdrawn, add up to exactly the reply's recorded text.
    """

    def __init__(self, run: AgentRun) -> None:
        self._run, self._service, self._turns_seen = run, run.engine.service, run.after_turn
        self._service.following.ask_for_text(run.run_id)
        self._asked_at, self._shown = time.monotonic(), ""
        self._events_seen = self._service.queries.latest_event(run.run_id)
        self._earlier = list(self._recorded(up_to=None))

    def news(self) -> Iterator[AgentResponseUpdate]:
        earlier, self._earlier = self._earlier, []
        yield from earlier
        if time.monotonic() - self._asked_at > _ASK_FOR_TEXT_SECONDS:
            self._service.following.ask_for_text(self._run.run_id)
            self._asked_at = time.monotonic()
        while events := self._service.queries.events(self._run.run_id, self._events_seen)[0]:
            self._events_seen = events[-1].seq
            for event in events:
                if event.type == "text" and "purpose" not in event.data:
                    self._shown += event.data["text"]
                    iteration = next((number for _, number in Address(event.path or "").loops()), None)
                    yield AgentResponseUpdate(event.data["text"], iteration=iteration)
                elif event.type == "turn_ended":
                    yield from self._recorded(up_to=event.data["n"])
                if event.type in ("turn_ended", "text_withdrawn", "attempt_failed", "run_ended"):
                    yield from self._withdraw()

    def _recorded(self, up_to: int | None) -> Iterator[AgentResponseUpdate]:
        for number, iteration, message in self._run.messages(self._turns_seen):
            if up_to is not None and number > up_to:
                break
            self._turns_seen = number
            if message.role == "assistant" and message.text:
                if not message.text.startswith(self._shown):
                    yield from self._withdraw()
                rest, self._shown = message.text[len(self._shown) :], ""
                yield AgentResponseUpdate(rest, iteration=iteration, ends_reply=True)

    def _withdraw(self) -> Iterator[AgentResponseUpdate]:
        shown, self._shown = self._shown, ""
        if shown:
            yield AgentResponseUpdate("", withdrawn=shown)


async def _updates(
    begin: Callable[[], AgentRun], kind: type[_Messages | _Pieces]
) -> AsyncGenerator[AgentResponseUpdate]:
    run = begin()
    await run.engine.await_on(run.run_id, run.begin())
    reader = await asyncio.to_thread(lambda: kind(run))
    working = asyncio.ensure_future(run.engine.await_on(run.run_id, run.work()))
    try:
        while True:
            over = working.done()
            for update in await asyncio.to_thread(lambda: list(reader.news())):
                yield update
            if over:
                break
            await asyncio.wait([working], timeout=_POLL_SECONDS)
        working.result()
        if requests := run.response().user_input_requests:
            yield AgentResponseUpdate("", user_input_requests=requests)
    finally:
        working.cancel()
        await asyncio.wait([working])
