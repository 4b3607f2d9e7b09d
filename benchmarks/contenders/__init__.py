"""The same two loops, written for each tool as its own documentation would have them.

A `Contender` has `set_up`, `chain`, `conversation` and `stored_bytes`. A chain sends its last reply, and a
conversation sends every reply so far. Only Rondel keeps a ledger, and only Rondel streams unless STREAMING is set.
"""

from __future__ import annotations

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from openai import AsyncOpenAI

from benchmarks.rig import MODEL

Message = dict[str, str]
STREAMING = "BENCHMARK_STREAMING"


class Model:
    def __init__(self, url: str, http_client: Any = None) -> None:
        self._client = AsyncOpenAI(base_url=url, api_key="none", max_retries=0, http_client=http_client)

    async def ask(self, messages: list[Message]) -> str:
        if STREAMING in os.environ:
            chunks = await self._client.chat.completions.create(model=MODEL, messages=messages, stream=True)
            return "".join([choice.delta.content or "" async for chunk in chunks for choice in chunk.choices])
        reply = await self._client.chat.completions.create(model=MODEL, messages=messages)
        return reply.choices[0].message.content or ""


def improve(draft: str) -> list[Message]:
    return [{"role": "user", "content": f"Improve: {draft}"}]


def debate(replies: list[str]) -> list[Message]:
    """As the party who speaks next sees it."""
    roles = ("assistant", "user") if len(replies) % 2 == 0 else ("user", "assistant")
    said = ({"role": roles[number % 2], "content": text} for number, text in enumerate(replies))
    return [{"role": "user", "content": "Debate."}, *said]


def sqlite_bytes(path: Path) -> int:
    with closing(sqlite3.connect(path)) as database:
        sql = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        return int(database.execute(sql).fetchone()[0])
