"""The answer to one request of a batch, read as if it had just come."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx2

from rondel_activities.protocols import provider_errors
from rondel_activities.protocols.completion import Completion
from rondel_activities.protocols.fields import Body
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_activities.protocols.stream import ReplyStream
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
        answer, completion.sent = json.loads(self.answer), True
        if answer["status"] != 200:
            completion.was_refused = True
            raise provider_errors.from_response(answer["status"], answer["body"], {}, self.route)
        response = httpx2.Response(200, content=json.dumps(answer["body"]).encode())
        try:
            await ReplyStream(response, completion, self.route, None, lambda: None).read()
        except ProviderError as error:
            completion.was_refused = not (error.maybe_charged or completion.began or completion.usage)
            raise
        completion.ended = True
