"""A server on loopback that answers from a script, in Chat Completions, Responses and Messages.

It writes HTTP itself because its job includes misbehaving: hanging, and cutting a stream short.
"""

from __future__ import annotations

import asyncio
import json
import threading
import time
from contextlib import suppress
from typing import Any, Self

from rondel._portal import Portal
from rondel.testing._script import Answer, Reply, Request
from rondel.testing._writing import WRITERS

__all__ = ["Reply", "Request", "ScriptedModel"]

_PIECES = 8
_PATHS = {
    "/chat/completions": "chat",
    "/responses": "responses",
    "/messages": "messages",
    "/embeddings": "chat",
}


class ScriptedModel:
    """Answers requests in the order scripted; the last answer of a script repeats.

    with ScriptedModel("first draft", "second draft") as model:
        model.when("Rate", {"score": 5}, {"score": 9})
    """

    def __init__(self, *answers: Answer) -> None:
        self.requests: list[Request] = []
        self._default = list(answers)
        self._rules: list[tuple[str, list[Answer]]] = []
        self._portal = Portal()
        self._connections: set[asyncio.Task[Any]] = set()
        self._server = self._portal.call(asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=4096))
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/v1"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def env(self) -> dict[str, str]:
        """The variables that point Rondel at this server."""
        return {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": "scripted-model-key"}

    def script(self, *answers: Answer) -> None:
        """Set the answers to requests that no `when` fits."""
        self._default = list(answers)

    def when(self, text: str, *answers: Answer) -> None:
        """Set the answers to requests whose system prompt or last message holds `text`. The newest rule wins."""
        self._rules.insert(0, (text, list(answers)))

    def wait_for(self, count: int, timeout: float = 60) -> Request:
        """Block until request number `count` has arrived."""
        give_up = time.monotonic() + timeout
        while len(self.requests) < count:
            if time.monotonic() > give_up:
                raise TimeoutError(f"{len(self.requests)} of {count} requests arrived in {timeout} s")
            time.sleep(0.005)
        return self.requests[count - 1]

    def close(self) -> None:
        async def shut() -> None:
            self._server.close()
            for connection in self._connections:
                connection.cancel()
            await asyncio.gather(*self._connections, return_exceptions=True)

        self._portal.call(shut())
        self._portal.close()

    def _reply_to(self, request: Request) -> Reply:
        fitting = (
            answers for text, answers in self._rules if text in request.prompt or text in request.system
        )
        if not (answers := next(fitting, self._default)):
            return Reply.error(400, f"Nothing is scripted for: {request.prompt[:200]}")
        answer: Any = answers.pop(0) if len(answers) > 1 else answers[0]
        try:
            answer = answer(request) if callable(answer) else answer
        except Exception as error:
            return Reply.error(400, f"The script raised {error!r}")
        return (
            answer
            if isinstance(answer, Reply)
            else Reply(answer if isinstance(answer, str) else json.dumps(answer))
        )

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = asyncio.current_task()
        assert connection is not None
        self._connections.add(connection)
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")
                headers = {
                    name.lower(): value.strip()
                    for name, _, value in (line.partition(":") for line in lines[1:])
                }
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                await self._respond(lines[0], headers, body, reader, writer)
        writer.transport.abort()
        self._connections.discard(connection)

    async def _respond(
        self,
        line: str,
        headers: dict[str, str],
        body: bytes,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        if "/batches" in line or not (
            protocol := next((name for path, name in _PATHS.items() if path in line), None)
        ):
            _send_whole(writer, Reply.error(404, f"Only {', '.join(_PATHS)} are served."))
            return
        request = Request(
            number=len(self.requests) + 1, body=json.loads(body), headers=headers, protocol=protocol
        )
        self.requests.append(request)
        await _answer(request, self._reply_to(request), reader, writer)


async def _answer(
    request: Request, reply: Reply, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    end = time.monotonic()

    async def pause(seconds: float, until: threading.Event | None = None) -> None:
        nonlocal end
        # Pauses are measured against a running deadline. Each sleep overruns a little, and the overruns must
        # not add up over the pieces of a stream.
        end += seconds
        while time.monotonic() < end or (until and not until.is_set()):
            left = end - time.monotonic()
            await asyncio.sleep(min(0.05, left) if left > 0 else 0.005)
            if reader.at_eof() or writer.is_closing():
                request.closed.set()
                raise ConnectionResetError
        if until:
            end = time.monotonic()

    if reply.breaks == "before":
        raise ConnectionResetError
    script = WRITERS[request.protocol](request, reply)
    if reply.body is not None or reply.status != 200 or not request.body.get("stream"):
        await pause(reply.delay, reply.hold)
        request.usage = script.usage if reply.body is None and reply.status == 200 else None
        _send_whole(writer, reply, script.whole())
        return

    out = [b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"]
    out += map(_chunked, script.opening())
    count = reply.chunks or (_PIECES if reply.delay else 2)
    for piece in range(count):
        if reply.delay or (piece == count // 2 and (reply.hold or reply.breaks)):
            writer.write(b"".join(out))
            out.clear()
            await pause(reply.delay / count, reply.hold if piece == count // 2 else None)
        if piece == count // 2 and reply.breaks:
            if reply.breaks == "quietly":
                writer.write(b"0\r\n\r\n")
                return
            await asyncio.sleep(0.02)
            raise ConnectionResetError
        text = reply.text[len(reply.text) * piece // count : len(reply.text) * (piece + 1) // count]
        out += map(_chunked, script.text(text))
    request.usage = script.usage
    writer.write(b"".join([*out, *map(_chunked, script.closing()), b"0\r\n\r\n"]))
    await writer.drain()


def _chunked(event: dict[str, Any] | str) -> bytes:
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    line = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(line), line)


def _send_whole(writer: asyncio.StreamWriter, reply: Reply, otherwise: Any = None) -> None:
    content = otherwise if reply.body is None else reply.body
    data = (content if isinstance(content, str) else json.dumps(content)).encode()
    kind = "text/html" if isinstance(content, str) else "application/json"
    headers = {"content-type": kind, "content-length": len(data), **reply.headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    writer.write(f"HTTP/1.1 {reply.status} Scripted\r\n{head}\r\n".encode() + data)
