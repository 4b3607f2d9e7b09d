"""A plain loop, which survives nothing."""

from __future__ import annotations

from contextlib import AsyncExitStack
from pathlib import Path

from benchmarks.contenders import Model, debate, improve


class Contender:
    async def set_up(self, stack: AsyncExitStack, url: str, folder: Path) -> None:
        self._model = Model(url)

    async def chain(self, turns: int) -> None:
        draft = ""
        for _ in range(turns):
            if (draft := await self._model.ask(improve(draft))).endswith("DONE"):
                break

    async def conversation(self, turns: int) -> None:
        replies: list[str] = []
        for _ in range(turns):
            replies.append(await self._model.ask(debate(replies)))

    async def stored_bytes(self) -> int:
        return 0
