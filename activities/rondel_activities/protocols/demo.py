"""The demo's provider. It answers inside the HTTP client, so all else runs as it does for any provider."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

import httpx2

_SECONDS_A_REPLY = 0.35
_DRAFTS = (
    (
        "A high-quality kettle for all of your hot water needs.",
        4,
        "It could be any kettle. Say what is different.",
    ),
    (
        "The kettle that boils just one cup, so you save time and energy.",
        7,
        "The right idea. Cut it by half.",
    ),
    ("One cup. No waiting. No waste.", 9, "Ship it."),
)


def answer_demo(request: httpx2.Request) -> httpx2.Response:
    texts = [message["content"] or "" for message in json.loads(request.content)["messages"]]
    seen = next((number for number, (draft, _, _) in enumerate(_DRAFTS) if draft in texts[-1]), -1)
    if texts[-1].startswith("Score"):
        reply = json.dumps({"score": _DRAFTS[seen][1], "advice": _DRAFTS[seen][2]})
    else:
        reply = _DRAFTS[min(seen + 1, len(_DRAFTS) - 1)][0]
    usage = {"prompt_tokens": len("".join(texts)) // 4 + 1, "completion_tokens": len(reply) // 4 + 1}
    return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=_stream(reply, usage))


async def _stream(reply: str, usage: dict[str, int]) -> AsyncIterator[bytes]:
    def event(choice: dict[str, Any], **more: Any) -> bytes:
        return f"data: {json.dumps({'choices': [choice], **more})}\n\n".encode()

    for start in range(0, len(reply), 8):
        await asyncio.sleep(_SECONDS_A_REPLY * 8 / len(reply))
        yield event({"delta": {"content": reply[start : start + 8]}})
    yield event({"finish_reason": "stop"}, usage=usage)
