"""Passing a provider's reply on to the program as it arrives, while it is read for the bill."""

from __future__ import annotations

import base64
import re
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import httpx2

from rondel_activities.gateway.server import Incoming, Responder
from rondel_activities.protocols.completion import Completion
from rondel_activities.protocols.fields import Body
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_activities.protocols.stream import ReplyStream
from rondel_activities.protocols.transport import Endpoint, encoded
from rondel_core.redaction import redact

_SENT_ON = ("anthropic-beta", "anthropic-version", "openai-beta")
_ACCOUNT_HEADERS = {
    "openai": ("openai-organization", "openai-project"),
    "anthropic": ("anthropic-workspace-id", "anthropic-user-profile-id"),
}
"""By provider: the headers that say which part of the account pays. They go to no other provider."""
_OF_ONE_CONNECTION = ("host", "connection", "content-length", "transfer-encoding", "accept-encoding")
_SENT_BACK = ("content-type", "retry-after", "retry-after-ms", "x-should-retry")
_WHOLE_EVENTS = re.compile(rb".*\n\r?\n", re.DOTALL)
_FINAL_EVENT = re.compile(
    rb'^data: ?\[DONE\]|"type": ?"(?:message_stop|response\.(?:completed|incomplete))"', re.MULTILINE
)
_COUNT_ALONE = re.compile(rb'^data:(?=.*"choices": ?\[\])(?=.*"usage": ?\{).*\n\r?\n', re.MULTILINE)


class Relay:
    """Sends a program's request to the provider, and streams the reply back to the program.

    The end of the reply is held back until the reply is recorded, so the program never acts on a reply that a
    crash could lose.
    """

    def __init__(
        self, endpoint: Endpoint, incoming: Incoming, responder: Responder, *, hides_count: bool
    ) -> None:
        """`hides_count` drops the chunk that holds only the token count.

        Rondel asked for that chunk and the program did not, so its empty `choices` could break the program.
        """
        self._endpoint, self._incoming, self._responder, self._hides_count = (
            endpoint,
            incoming,
            responder,
            hides_count,
        )
        self._content_type, self._unfinished = "", b""
        self._data, self._sent = bytearray(), 0

    async def request(
        self, body: Body, completion: Completion, max_silence: float | None, on_data: Callable[[], None]
    ) -> None:
        async with self._endpoint.replying(
            *_upstream(self._incoming, self._endpoint, body), completion
        ) as response:
            self._content_type = response.headers.get("content-type", "application/json")
            stream = ReplyStream(completion, self._endpoint.route, max_silence, on_data)
            await stream.read(self._passed_on(response), self._content_type)

    async def _passed_on(self, response: httpx2.Response) -> AsyncIterator[bytes]:
        is_stream, has_ended = "event-stream" in self._content_type, False
        async for block in response.aiter_bytes():
            if not is_stream:
                self._data += block
            elif events := self._whole_events(block):
                self._data += events
                has_ended = has_ended or _FINAL_EVENT.search(events) is not None
                if not has_ended:
                    await self._send()
            yield block

    def _whole_events(self, block: bytes) -> bytes:
        self._unfinished += block
        events = found[0] if (found := _WHOLE_EVENTS.match(self._unfinished)) else b""
        self._unfinished = self._unfinished[len(events) :]
        return _COUNT_ALONE.sub(b"", events) if self._hides_count else events

    async def _send(self, *, is_last: bool = False) -> None:
        if not self._responder.has_begun:
            await self._responder.begin(200, {"content-type": self._content_type})
        unsent, self._sent = bytes(self._data[self._sent :]), len(self._data)
        await self._responder.write(unsent + self._unfinished if is_last else unsent, is_last=is_last)

    async def finish(self) -> None:
        await self._send(is_last=True)

    def packed(self) -> dict[str, Any]:
        """The reply as it is stored for replay. It is compressed, since a stream repeats its envelope for
        every token.
        """
        data = zlib.compress(self._data + self._unfinished)
        return {"content_type": self._content_type, "data": base64.b64encode(data).decode()}


async def replay(
    packed: dict[str, Any], responder: Responder, its_turn: Callable[[], Awaitable[None]]
) -> None:
    """Send a recorded reply. Only the body waits for `its_turn`, since a program may open several streams."""
    data = zlib.decompress(base64.b64decode(packed["data"]))
    await responder.begin(200, {"content-type": packed["content_type"], "content-length": str(len(data))})
    await its_turn()
    await responder.write(data, is_last=True)


async def pass_error_on(error: ProviderError, responder: Responder) -> None:
    """Send the program the provider's own error response, so that it handles the error as it would without
    Rondel.

    If there is no such response, or the reply has already begun, send an error of the gateway's own.
    """
    if error.response is None or responder.has_begun:
        await responder.error(502, error.message, error.code)
    else:
        headers = {name: value for name, value in error.response.headers.items() if name in _SENT_BACK}
        await responder.whole(error.response.status_code, headers, redact(error.response.text).encode())


async def pass_through(
    endpoint: Endpoint, incoming: Incoming, body: Body | None, responder: Responder
) -> None:
    """Forward a request without a ledger row, because it is free or its sender bills it itself."""
    try:
        async with endpoint.replying(*_upstream(incoming, endpoint, body), Completion()) as response:
            await responder.begin(
                200, {"content-type": response.headers.get("content-type", "application/json")}
            )
            async for block in response.aiter_bytes():
                if responder.is_gone:
                    break
                await responder.write(block)
        await responder.write(b"", is_last=True)
    except ProviderError as error:
        await pass_error_on(error, responder)


def _upstream(
    incoming: Incoming, endpoint: Endpoint, body: Body | None
) -> tuple[str, bytes | None, dict[str, str]]:
    if incoming.addressed_to:
        headers = {name: value for name, value in incoming.headers.items() if name not in _OF_ONE_CONNECTION}
        return incoming.addressed_to[0], encoded(body or {}), headers
    path = f"/v1{incoming.path}" if endpoint.route.protocol == "messages" else incoming.path
    route = endpoint.route
    sent_on = (*_SENT_ON, *(() if route.named_by_dotenv else _ACCOUNT_HEADERS.get(route.provider, ())))
    headers = {name: value for name, value in incoming.headers.items() if name in sent_on}
    return (
        f"{path}?{incoming.query}" if incoming.query else path,
        None if body is None else encoded(body),
        headers,
    )
