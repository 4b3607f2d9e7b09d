"""A reply's text as it arrives, for whoever follows the run. Nothing is written while nobody does."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from functools import partial

from rondel_activities.execution.context import WorkerContext
from rondel_activities.protocols.completion import Completion, joined
from rondel_core.errors import UnavailableError
from rondel_core.messages.tasks import TurnTask
from rondel_core.replies.parsing import after_thinking
from rondel_store import Transaction
from rondel_store.runs import events, runs

_BATCH_SECONDS = 0.05


class LiveText:
    def __init__(
        self,
        context: WorkerContext,
        task: TurnTask,
        step: str,
        attempt: int,
        followed: bool,
        completion: Completion,
    ) -> None:
        self._context, self._task, self._step, self._attempt = context, task, step, attempt
        self._followed = followed
        self._pieces_sent = 0
        self._held, self._is_answering = "", False
        self._completion = completion

    async def keep_up(self) -> None:
        """Runs beside the request until cancelled. The writer keeps its order, so these come before the turn's end."""
        while True:
            await asyncio.sleep(_BATCH_SECONDS if self._followed else 0.25)
            self._followed = self._task.run in self._context.followed or (
                self._followed and not self._pieces_sent
            )
            if text := self.take():
                with suppress(UnavailableError):
                    await self._context.writer.write(self._task.run, partial(self.write, text=text))

    def take(self) -> str:
        """The text that followers have not had. One who joins late gets the reply from its start."""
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
            purpose = "summary" if self._task.compaction else "judge" if self._task.role == "judge" else None
            data = {"text": text, "attempt": self._attempt} | ({"purpose": purpose} if purpose else {})
            events.add(tx, self._task.run, "text", self._step, self._task.path, **data)
