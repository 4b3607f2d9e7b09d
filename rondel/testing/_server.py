"""An OpenAI-compatible server on loopback that answers from a script.

It writes HTTP itself because its job includes misbehaving: hanging, and cutting a stream short.
"""

from __future__ import annotations

import asyncio
import json
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from rondel._portal import Portal
from rondel.testing._script import Answer, Reply, Request

__all__ = ["Reply", "Request", "ScriptedModel"]

_PIECES = 8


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
                if "/chat/completions" not in lines[0]:
                    _send_whole(writer, Reply.error(404, "Only /chat/completions is served."))
                    continue
                request = Request(number=len(self.requests) + 1, body=json.loads(body), headers=headers)
                self.requests.append(request)
                await _answer(request, self._reply_to(request), reader, writer)
        writer.transport.abort()
        self._connections.discard(connection)


async def _answer(
    request: Request, reply: Reply, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    end = time.monotonic()

    async def pause(seconds: float, until: threading.Event | None = None) -> None:
        nonlocal end
        end += seconds  # Each sleep runs a little over, which must not add up over a stream's pieces.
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
    usage = _usage(request, reply)
    envelope = {"id": f"scripted-{request.number}", "created": int(time.time()), "model": request.model}
    extra = dict(reply.delta) | ({"tool_calls": _tool_calls(request, reply)} if reply.tool_calls else {})
    finish_reason = "tool_calls" if reply.tool_calls else reply.finish_reason
    if reply.body is not None or reply.status != 200 or not request.body.get("stream"):
        await pause(reply.delay, reply.hold)
        message = {"role": "assistant", "content": reply.text, **extra}
        choices = [{"index": 0, "message": message, "finish_reason": finish_reason}]
        request.usage = usage if reply.body is None and reply.status == 200 else None
        _send_whole(
            writer, reply, envelope | {"object": "chat.completion", "choices": choices, "usage": usage}
        )
        return

    def event(**fields: Any) -> bytes:
        return _chunked(json.dumps(envelope | {"object": "chat.completion.chunk", **fields}))

    def delta(fields: dict[str, Any], finish: str | None = None) -> bytes:
        return event(choices=[{"index": 0, "delta": fields, "finish_reason": finish}])

    out = [b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"]
    count = _PIECES if reply.delay else 2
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
        out.append(delta({"role": "assistant", "content": text} if piece == 0 else {"content": text}))
    out.append(delta(extra, finish_reason))
    if usage and request.body.get("stream_options", {}).get("include_usage"):
        out.append(event(choices=[], usage=usage))
    request.usage = usage
    writer.write(b"".join([*out, _chunked("[DONE]"), b"0\r\n\r\n"]))
    await writer.drain()


def _chunked(data: str) -> bytes:
    line = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(line), line)


def _send_whole(writer: asyncio.StreamWriter, reply: Reply, otherwise: Any = None) -> None:
    content = otherwise if reply.body is None else reply.body
    data = (content if isinstance(content, str) else json.dumps(content)).encode()
    kind = "text/html" if isinstance(content, str) else "application/json"
    headers = {"content-type": kind, "content-length": len(data), **reply.headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    writer.write(f"HTTP/1.1 {reply.status} Scripted\r\n{head}\r\n".encode() + data)


def _usage(request: Request, reply: Reply) -> Mapping[str, Any] | None:
    if not isinstance(reply.usage, str):
        return reply.usage
    read = sum(len(str(message.get("content") or "")) for message in request.messages) // 4 + 1
    written = len(reply.text) // 4 + 1
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _tool_calls(request: Request, reply: Reply) -> list[dict[str, Any]]:
    return [
        {
            "index": index,
            "id": f"call_{len(request.messages)}_{index}",
            "type": "function",
            "function": {
                "name": name,
                "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
            },
        }
        for index, (name, arguments) in enumerate(reply.tool_calls)
    ]
