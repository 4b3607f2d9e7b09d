"""The answer to one request of a batch, read as if it had just come."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from rondel_activities.protocols import provider_errors
from rondel_activities.protocols.completion import Completion
from rondel_activities.protocols.fields import Body
from rondel_activities.protocols.stream import ReplyStream, noting_how_it_ends
from rondel_core.config.providers import ModelRoute


def as_answer(status: int, body: Any) -> str:
    return json.dumps({"status": status, "body": body}, separators=(",", ":"))


@dataclass(frozen=True)
class StoredReply:
    answer: str
    route: ModelRoute

    async def request(
        self, body: Body, completion: Completion, max_silence: float | None, on_data: Callable[[], None]
    ) -> None:
        await self.read_into(completion)

    async def read_into(self, completion: Completion) -> None:
        """Raises a `ProviderError`, as a request that was sent by itself would."""
        answer = json.loads(self.answer)

        async def body() -> AsyncIterator[bytes]:
            yield json.dumps(answer["body"]).encode()

        if answer["status"] != 200:
            completion.sent = completion.was_refused = True
            raise provider_errors.from_response(answer["status"], answer["body"], {}, self.route)
        with noting_how_it_ends(completion):
            await ReplyStream(completion, self.route, None, lambda: None).read(body(), "application/json")
