"""Pydantic AI's durable agent, on a Temporal server that is tuned as Rondel's is."""

from __future__ import annotations

from contextlib import AsyncExitStack
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.durable_exec.temporal import AgentPlugin, PydanticAIPlugin, TemporalDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from temporalio import workflow
from temporalio.client import Client

from benchmarks.contenders.on_temporal import OnTemporal, start_server
from benchmarks.rig import MODEL
from rondel_client.temporal.embedded.engine import TUNING

_agents: list[Agent] = []


@workflow.defn
class Chain:
    @workflow.run
    async def run(self, turns: int) -> None:
        draft = ""
        for _ in range(turns):
            if (draft := (await _agents[0].run(f"Improve: {draft}")).output).endswith("DONE"):
                break


@workflow.defn
class Conversation:
    @workflow.run
    async def run(self, turns: int) -> None:
        history = None
        for _ in range(turns):
            history = (await _agents[0].run("Go on.", message_history=history)).all_messages()


class Contender(OnTemporal):
    async def set_up(self, stack: AsyncExitStack, url: str, folder: Path) -> None:
        model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key="none"))
        _agents.append(Agent(model, name="writer", capabilities=[TemporalDurability()]))
        address = (await start_server(stack, folder, TUNING)).service_client.config.target_host
        self.client = await Client.connect(address, plugins=[PydanticAIPlugin()])
        await self.work(stack, workflows=[Chain, Conversation], plugins=[AgentPlugin(_agents[0])])
