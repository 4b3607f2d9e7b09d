"""The loop that one would write on Temporal without Rondel: an activity for each turn, and no ledger."""

from __future__ import annotations

from datetime import timedelta

from temporalio import activity, workflow

with workflow.unsafe.imports_passed_through():
    from openai import AsyncOpenAI


class Turns:
    def __init__(self, url: str) -> None:
        self._client = AsyncOpenAI(base_url=url, api_key="none", max_retries=0)

    @activity.defn
    async def turn(self, draft: str) -> str:
        messages = [{"role": "user", "content": f"Improve: {draft}"}]
        reply = await self._client.chat.completions.create(model="gpt-4o-mini", messages=messages)
        return reply.choices[0].message.content or ""


@workflow.defn
class Chain:
    @workflow.run
    async def run(self, turns: int) -> str:
        draft = ""
        for _ in range(turns):
            draft = await workflow.execute_activity_method(
                Turns.turn, draft, start_to_close_timeout=timedelta(minutes=1)
            )
            if draft.endswith("DONE"):
                break
        return draft
