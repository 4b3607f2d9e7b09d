"""The loop that one would write on Temporal, with an activity for each turn. Its server is tuned as Rondel's is."""

from __future__ import annotations

from contextlib import AsyncExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

from openai import DefaultAsyncHttpxClient
from temporalio import activity, workflow

from benchmarks.contenders import Message, Model, debate, improve
from benchmarks.contenders.on_temporal import OnTemporal, start_server
from rondel_client.temporal.embedded.engine import TUNING


async def _turn(messages: list[Message]) -> str:
    return await workflow.execute_activity("turn", messages, start_to_close_timeout=timedelta(minutes=5))


@workflow.defn
class Chain:
    @workflow.run
    async def run(self, turns: int) -> None:
        draft = ""
        for _ in range(turns):
            if (draft := await _turn(improve(draft))).endswith("DONE"):
                break


@workflow.defn
class Conversation:
    @workflow.run
    async def run(self, turns: int) -> None:
        replies: list[str] = []
        for _ in range(turns):
            replies.append(await _turn(debate(replies)))


class Contender(OnTemporal):
    http_client: type[Any] = DefaultAsyncHttpxClient

    async def set_up(self, stack: AsyncExitStack, url: str, folder: Path) -> None:
        self.client, model = await start_server(stack, folder, TUNING), Model(url, self.http_client())

        @activity.defn
        async def turn(messages: list[Message]) -> str:
            return await model.ask(messages)

        await self.work(stack, workflows=[Chain, Conversation], activities=[turn])
