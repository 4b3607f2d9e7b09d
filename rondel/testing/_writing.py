"""Writing a scripted reply in each protocol, as one response body or as the events of a stream."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rondel.testing._script import Reply, Request

Data = dict[str, Any]


class ReplyWriter:
    def __init__(self, request: Request, reply: Reply) -> None:
        self._request, self._reply = request, reply
        self._identity: Data = {"id": f"scripted-{request.number}", "model": request.model}
        messages = request.messages
        self.usage: Mapping[str, Any] | None
        if isinstance(reply.usage, str):
            read = sum(len(str(message.get("content") or "")) for message in messages) // 4 + 1
            written = len(reply.text) // 4 + 1
            self.usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        else:
            self.usage = reply.usage
        self._calls = [
            (
                f"call_{len(messages)}_{n}",
                name,
                arguments if isinstance(arguments, str) else json.dumps(arguments),
            )
            for n, (name, arguments) in enumerate(reply.tool_calls)
        ]
        self._finish = "tool_calls" if self._calls and reply.finish_reason == "stop" else reply.finish_reason
        self._thought = reply.delta.get("reasoning_content")
        self._signature = reply.delta.get("signature", f"signed-{request.number}")

    def whole(self) -> Data:
        raise NotImplementedError

    def opening(self) -> list[Data]:
        return []

    def text(self, piece: str) -> list[Data]:
        raise NotImplementedError

    def closing(self) -> list[Data | str]:
        raise NotImplementedError

    def _counts(self) -> tuple[int, int, int, int, int]:
        """Return the token counts: input, read from the cache, written to the cache, output, and reasoning.

        The two cache counts are part of the input, and reasoning is part of the output.
        """
        usage = self.usage or {}
        cache, output = usage.get("prompt_tokens_details", {}), usage.get("completion_tokens_details", {})
        return (
            usage.get("prompt_tokens", 0),
            cache.get("cached_tokens", 0),
            cache.get("cache_write_tokens", 0),
            usage.get("completion_tokens", 0),
            output.get("reasoning_tokens", 0),
        )


class ChatWriter(ReplyWriter):
    def whole(self) -> Data:
        message = {"role": "assistant", "content": self._reply.text, **self._extra()}
        choices = [{"index": 0, "message": message, "finish_reason": self._finish}]
        return self._chunk(choices, object="chat.completion", usage=self.usage)

    def text(self, piece: str) -> list[Data]:
        delta = {"role": "assistant", "content": piece}
        return [self._chunk([{"index": 0, "delta": delta, "finish_reason": None}])]

    def closing(self) -> list[Data | str]:
        last = self._chunk([{"index": 0, "delta": self._extra(), "finish_reason": self._finish}])
        is_counted = self.usage and self._request.body.get("stream_options", {}).get("include_usage")
        return [last, *([self._chunk([], usage=self.usage)] if is_counted else []), "[DONE]"]

    def _chunk(self, choices: list[Data], **more: Any) -> Data:
        envelope = self._identity | {"created": int(time.time())}
        return envelope | {"object": "chat.completion.chunk", "choices": choices, **more}

    def _extra(self) -> Data:
        calls = [
            {
                "index": n,
                "id": call_id,
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            for n, (call_id, name, arguments) in enumerate(self._calls)
        ]
        return dict(self._reply.delta) | ({"tool_calls": calls} if calls else {})


class ResponsesWriter(ReplyWriter):
    def __init__(self, request: Request, reply: Reply) -> None:
        super().__init__(request, reply)
        self._numbers = itertools.count()
        self._before: list[Data] = []
        if self._thought is not None:
            summary = [{"type": "summary_text", "text": self._thought}]
            self._before.append(self._item("reasoning", summary=summary, encrypted_content=self._signature))
        refusal = reply.delta.get("refusal")
        self._part = (
            {"type": "refusal", "refusal": refusal}
            if refusal
            else {"type": "output_text", "text": reply.text, "annotations": []}
        )
        said = self._item("message", role="assistant", content=[self._part], status="completed")
        self._said = [said] if reply.text or refusal or not self._calls else []
        self._after = [
            self._item("function_call", call_id=call_id, name=name, arguments=arguments)
            | {"id": f"fc_{call_id}"}
            for call_id, name, arguments in self._calls
        ]

    def whole(self) -> Data:
        read, cached, newly_cached, written, reasoning = self._counts()
        usage = self.usage and {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": newly_cached},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": read + written,
        }
        response = self._response(
            status="completed", output=self._before + self._said + self._after, usage=usage
        )
        if self._finish in ("stop", "tool_calls"):
            return response
        reason = "max_output_tokens" if self._finish == "length" else self._finish
        return response | {"status": "incomplete", "incomplete_details": {"reason": reason}}

    def opening(self) -> list[Data]:
        events = [self._event("created", response=self._response(status="in_progress", output=[]))]
        events += self._whole_items(self._before, 0)
        for said in self._said:
            events.append(
                self._event("output_item.added", output_index=len(self._before), item=said | {"content": []})
            )
            part = self._part | ({"text": ""} if "text" in self._part else {})
            events.append(self._event("content_part.added", **self._place(), part=part))
        return events

    def text(self, piece: str) -> list[Data]:
        return [self._event("output_text.delta", **self._place(), delta=piece, logprobs=[])] if piece else []

    def closing(self) -> list[Data | str]:
        done = [
            self._event("output_item.done", output_index=len(self._before), item=said) for said in self._said
        ]
        calls, response = self._whole_items(self._after, len(self._before + self._said)), self.whole()
        return [*done, *calls, self._event(response["status"], response=response)]

    def _whole_items(self, items: list[Data], first: int) -> list[Data]:
        return [
            self._event(f"output_item.{state}", output_index=index, item=item)
            for index, item in enumerate(items, first)
            for state in ("added", "done")
        ]

    def _place(self) -> Data:
        return {"item_id": self._said[0]["id"], "output_index": len(self._before), "content_index": 0}

    def _item(self, kind: str, **fields: Any) -> Data:
        return {"type": kind, "id": f"{kind}_{self._request.number}", **fields}

    def _event(self, name: str, **fields: Any) -> Data:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _response(self, **fields: Any) -> Data:
        envelope = self._identity | {"object": "response", "created_at": int(time.time())}
        return envelope | {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], **fields}


class MessagesWriter(ReplyWriter):
    def whole(self) -> Data:
        content: list[Data] = []
        if self._thought is not None:
            content.append({"type": "thinking", "thinking": self._thought, "signature": self._signature})
        content += [{"type": "text", "text": self._reply.text}] if self._reply.text else []
        for call_id, name, arguments in self._calls:
            given = {}
            with suppress(ValueError):
                given = json.loads(arguments)
            content.append({"type": "tool_use", "id": call_id, "name": name, "input": given})
        return self._message(content=content, stop_reason=self._stop_reason(), usage=self._usage())

    def opening(self) -> list[Data]:
        usage = self._usage() | {"output_tokens": 1} if self.usage else {}
        events = [
            {"type": "message_start", "message": self._message(content=[], stop_reason=None, usage=usage)}
        ]
        if self._thought is not None:
            events += [
                _block("start", 0, content_block={"type": "thinking", "thinking": "", "signature": ""}),
                _block("delta", 0, delta={"type": "thinking_delta", "thinking": self._thought}),
                _block("delta", 0, delta={"type": "signature_delta", "signature": self._signature}),
                _block("stop", 0),
            ]
        start = _block("start", self._text_index, content_block={"type": "text", "text": ""})
        return [*events, start] if self._reply.text else events

    def text(self, piece: str) -> list[Data]:
        return (
            [_block("delta", self._text_index, delta={"type": "text_delta", "text": piece})] if piece else []
        )

    def closing(self) -> list[Data | str]:
        events = [_block("stop", self._text_index)] if self._reply.text else []
        for index, (call_id, name, arguments) in enumerate(self._calls, self._text_index + len(events)):
            call = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
            events += [
                _block("start", index, content_block=call),
                _block("delta", index, delta={"type": "input_json_delta", "partial_json": arguments}),
                _block("stop", index),
            ]
        ending = {"stop_reason": self._stop_reason(), "stop_sequence": None}
        return [
            *events,
            {"type": "message_delta", "delta": ending, "usage": self._usage()},
            {"type": "message_stop"},
        ]

    @property
    def _text_index(self) -> int:
        return int(self._thought is not None)

    def _stop_reason(self) -> str:
        reasons = {
            "stop": "end_turn",
            "tool_calls": "tool_use",
            "length": "max_tokens",
            "content_filter": "refusal",
        }
        return "refusal" if "refusal" in self._reply.delta else reasons.get(self._finish, self._finish)

    def _usage(self) -> Data:
        read, cached, newly_cached, written, reasoning = self._counts()
        usage = {
            "input_tokens": read - cached - newly_cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": newly_cached,
            "output_tokens": written,
            "output_tokens_details": {"thinking_tokens": reasoning},
        }
        return usage if self.usage else {}

    def _message(self, **fields: Any) -> Data:
        return self._identity | {"type": "message", "role": "assistant", **fields}


def _block(event: str, index: int, **fields: Any) -> Data:
    return {"type": f"content_block_{event}", "index": index, **fields}


WRITERS: dict[str, type[ReplyWriter]] = {
    "chat": ChatWriter,
    "responses": ResponsesWriter,
    "messages": MessagesWriter,
}
