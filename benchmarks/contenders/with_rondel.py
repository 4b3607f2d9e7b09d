"""Rondel as it comes: its embedded engine and SQLite, with the ledger and the transcript."""

from __future__ import annotations

from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from temporalio.client import Client

from benchmarks.contenders import sqlite_bytes
from benchmarks.contenders.on_temporal import history_bytes
from benchmarks.rig import MODEL, chain_of, settings_for
from rondel import AsyncClient
from rondel_client.temporal.embedded.engine import EmbeddedEngine
from rondel_formats.settings_files import load_settings


class Contender:
    turns = "regular"

    async def set_up(self, stack: AsyncExitStack, url: str, folder: Path) -> None:
        self._file, env = folder / "rondel.db", settings_for(url, folder) | {"RONDEL_TURNS": self.turns}
        self._engine = EmbeddedEngine(load_settings(env))
        stack.callback(self._engine.stop)
        self._client = await stack.enter_async_context(AsyncClient(worker=True, env=env))

    async def chain(self, turns: int) -> None:
        await self._run(chain_of(turns), turns)

    async def conversation(self, turns: int) -> None:
        talk = {"topic": "Debate.", "parties": [{"name": "a"}, {"name": "b"}], "max_rounds": turns // 2}
        await self._run({"model": MODEL, "steps": [{"talk": talk}]}, turns)

    async def stored_bytes(self) -> int:
        return sqlite_bytes(self._file) + await history_bytes(
            await Client.connect(self._engine.address or "")
        )

    async def _run(self, flow: dict[str, Any], turns: int) -> None:
        run = await (await self._client.start(flow)).result()
        assert run.turns == run.cost.calls == turns
