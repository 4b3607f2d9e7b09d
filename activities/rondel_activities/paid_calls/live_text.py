"""A reply's text as it arrives, for whoever follows the run. Nothing is written while nobody does."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from functools import partial

from rondel_activities.execution.context import WorkerContext
from rondel_activities.paid_calls.description import PaidCall
from rondel_activities.protocols.completion import Completion, joined
from rondel_core.errors import UnavailableError
from rondel_core.replies.parsing import after_thinking
from rondel_store import Transaction
from rondel_store.runs import events, runs

_BATCH_SECONDS = 0.05


class LiveText:
    def __init__(
        self, tx: Transaction, context: WorkerContext, call: PaidCall, attempt: int, completion: Completion
    ) -> None:
        self._context, self._call, self._task, self._attempt = context, call, call.task, attempt
        self._followed = bool(runs.followed_among(tx, {call.task.run}))
        self._pieces_sent = 0
        self._held, self._is_answering = "", False
        self._completion = completion

    async def keep_up(self) -> None:
        """Stores new text in batches, until cancelled. Writes keep their order, so all text comes before the turn's end."""
        while True:
            await asyncio.sleep(_BATCH_SECONDS if self._followed else 0.25)
            self._followed = self._task.run in self._context.followed or (
                self._followed and not self._pieces_sent
            )
            if text := self.take():
                with suppress(UnavailableError):
                    await self._context.writer.write(self._task.run, partial(self.write, text=text))

    def take(self) -> str:
        """Take the text that has not been sent to followers yet. A late first follower gets the reply from
        its start.
        """
        if not (self._followed or self._pieces_sent):
            return ""
        text = self._held + joined(self._completion.content[self._pieces_sent :])
        self._pieces_sent = len(self._completion.content)
        if not self._is_answering:
            self._held, text = text, after_thinking(text)
            self._is_answering = bool(text)
        self._held = "" if self._is_answering else self._held
        return text

    def write(self, tx: Transaction, text: str) -> None:
        run = runs.get(tx, self._task.run, lock=True)
        if text and run and not run.ended:
            purpose = self._call.purpose
            data = {"text": text, "attempt": self._attempt} | ({"purpose": purpose} if purpose else {})
            data |= events.of_call(self._call.address)
            events.add(tx, self._task.run, "text", self._call.step, self._task.path, **data)
