"""Reading a response to its end, and saying whether what came is a whole reply."""

from __future__ import annotations

import asyncio
import codecs
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager

import httpx2

from rondel_activities.protocols import provider_errors
from rondel_activities.protocols.completion import Completion
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_core import limits
from rondel_core.config.providers import ModelRoute
from rondel_core.units import duration_text

_EVENTS = "text/event-stream"
# Some servers leave the body open. After the finish reason only a count may come, and after the final event
# only the end of the body, which frees the connection for the next request.
_SECONDS_FOR_A_COUNT, _SECONDS_FOR_THE_END = 5, 0.25
_JSON = json.JSONDecoder(strict=False)
_ANY_REQUEST = httpx2.Request("POST", "/")
"""An event source needs one, only to attach it to its errors."""


@contextmanager
def noting_how_it_ends(completion: Completion) -> Iterator[None]:
    """Around the sending of a request and the reading of its reply: note what the ledger must know of them."""
    completion.sent = True
    try:
        yield
    except ProviderError as error:
        completion.was_refused = not (error.maybe_charged or completion.began or completion.usage)
        raise
    completion.ended = True


class ReplyStream:
    def __init__(
        self,
        completion: Completion,
        route: ModelRoute,
        max_silence: float | None,
        on_data: Callable[[], None],
    ) -> None:
        self._completion, self._route = completion, route
        self._max_silence, self._on_data = max_silence, on_data
        self._unforeseen: Exception | None = None
        self._first = ""
        self._is_one_piece = False

    async def read(self, blocks: AsyncIterator[bytes], content_type: str) -> None:
        completion = self._completion
        try:
            async with (
                asyncio.timeout(None) as silence,
                aclosing(self._chunks(blocks, content_type)) as chunks,
            ):
                async for text in chunks:
                    self._take(text)
                    self._on_data()
                    if completion.failure:
                        break
                    _put_off(silence, self._patience())
        except TimeoutError:
            if not (completion.is_finished or completion.is_over):
                what = f"sent nothing for {duration_text(self._max_silence or 0)}, so it was cut"
                raise provider_errors.interrupted(what, self._route, sent=True) from None
        except httpx2.HTTPError:
            if not (completion.is_finished or completion.is_over):
                raise
        self._require_whole()

    def _patience(self) -> float | None:
        if self._completion.is_over:
            return _SECONDS_FOR_THE_END
        return _SECONDS_FOR_A_COUNT if self._completion.is_finished else self._max_silence

    async def _chunks(self, blocks: AsyncIterator[bytes], content_type: str) -> AsyncGenerator[str]:
        """Yield the data of each event. If the server answers in one piece instead, yield its body as the
        only chunk.
        """
        body = bytearray(await anext(blocks, b"")).removeprefix(codecs.BOM_UTF8)

        async def stream() -> AsyncIterator[bytes]:
            yield bytes(body)
            async for block in blocks:
                yield block

        # The first bytes decide whether this is a stream, since servers mislabel both streams and plain JSON.
        if not body.lstrip().startswith((b"{", b"<")) and (b"data:" in body or _EVENTS in content_type):
            events = httpx2.Response(
                200, headers={"content-type": _EVENTS}, content=stream(), request=_ANY_REQUEST
            )
            async for event in httpx2.EventSource(events, max_event_size=limits.VALUE_BYTES):
                if event.data.strip():
                    yield event.data
            return
        async for block in blocks:
            body += block
            _require_within_limit(len(body))
        yield body.decode(errors="replace")
        self._completion.end(in_one_piece=True)
        self._is_one_piece = True

    def _take(self, text: str) -> None:
        completion, self._first = self._completion, self._first or text
        if text.strip() == "[DONE]":
            completion.is_over = True
            completion.end(in_one_piece=False)
            return
        if self._unforeseen is None:
            try:
                completion.add(_JSON.decode(text))
            except Exception as error:
                is_malformed = isinstance(
                    error, ValueError | AttributeError | TypeError | KeyError | RecursionError
                )
                if is_malformed and not (completion.began or completion.usage):
                    raise provider_errors.not_a_completion(text, self._route) from None
                self._unforeseen = error
        # The reply is being paid for, and its count comes last, so the rest is received first.
        if self._unforeseen:
            completion.unparsed.append(text)
            completion.size += len(text)
        _require_within_limit(completion.size)

    def _require_whole(self) -> None:
        completion, route = self._completion, self._route
        if self._unforeseen:
            completion.ended = True
            raise self._unforeseen
        if completion.failure:
            raise provider_errors.from_response(200, completion.failure, {}, route)
        if not completion.is_finished:
            if not completion.began and (completion.id or completion.usage or self._is_one_piece):
                raise provider_errors.not_a_completion(self._first, route)
            raise provider_errors.interrupted("ended before its reply was complete", route, sent=True)
        if completion.ending in ("dropped", "unknown"):
            raise provider_errors.unfinished(
                str(completion.finish_reason), route, may_pass=completion.ending == "dropped"
            )


def _put_off(timeout: asyncio.Timeout, seconds: float | None) -> None:
    """Have it expire in `seconds`, or up to 2% later. The slack spares most chunks the cost of a new timer."""
    if not seconds:
        timeout.reschedule(None)
        return
    soonest, slack = asyncio.get_running_loop().time() + seconds, seconds / 50
    if not soonest <= (timeout.when() or 0) <= soonest + slack:
        timeout.reschedule(soonest + slack)


def _require_within_limit(size: int) -> None:
    if size > limits.VALUE_BYTES:
        message = (
            f"The reply is over the limit of {limits.VALUE_BYTES // limits.MEGABYTE} MB. Set `max_tokens`."
        )
        raise ProviderError("LIMIT_EXCEEDED", message, "final", maybe_charged=True)
