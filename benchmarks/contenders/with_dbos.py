"""DBOS on SQLite, with a step for each turn."""

from __future__ import annotations

from contextlib import AsyncExitStack
from pathlib import Path

from dbos import DBOS

from benchmarks.contenders import Message, Model, debate, improve, sqlite_bytes


class Contender:
    async def set_up(self, stack: AsyncExitStack, url: str, folder: Path) -> None:
        self._file, model = folder / "dbos.db", Model(url)
        DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{self._file}", "log_level": "ERROR"})

        @DBOS.step()
        async def turn(messages: list[Message]) -> str:
            return await model.ask(messages)

        @DBOS.workflow()
        async def chain(turns: int) -> None:
            draft = ""
            for _ in range(turns):
                if (draft := await turn(improve(draft))).endswith("DONE"):
                    break

        @DBOS.workflow()
        async def conversation(turns: int) -> None:
            replies: list[str] = []
            for _ in range(turns):
                replies.append(await turn(debate(replies)))

        self.chain, self.conversation = chain, conversation
        DBOS.launch()
        stack.callback(DBOS.destroy)

    async def stored_bytes(self) -> int:
        return sqlite_bytes(self._file)
