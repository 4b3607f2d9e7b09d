"""Making a conversation fit for the model that is about to get it, whichever models had it before."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from rondel_activities.protocols.completion import Completion, tool_call
from rondel_activities.protocols.request import ModelRequest
from rondel_core.config.providers import ModelRoute
from rondel_core.messages.conversation import Message, Opaque, ToolCall
from rondel_core.replies.parsing import is_json_object


class RollingDigest:
    """A digest of a request, built message by message. Cache marks are left out, since they move on each
    turn.
    """

    def __init__(self, *start: Any) -> None:
        self._hash = hashlib.blake2b(ascii(start).encode(), digest_size=16)

    def add(self, message: Message) -> None:
        pieces = [piece.file["key"] if piece.file else piece.text for piece in message.pieces]
        parts = message.opaque and message.opaque["parts"]
        self._hash.update(
            ascii([message.role, pieces, message.tool_calls, message.tool_call_id, parts]).encode()
        )

    def __str__(self) -> str:
        return self._hash.hexdigest()


def origin_of(route: ModelRoute) -> str:
    return str(RollingDigest(route.protocol, route.base_url, route.model))


def for_route(messages: list[Message], route: ModelRoute, tools: list[dict[str, Any]]) -> list[Message]:
    if not any(message.opaque or message.tool_calls for message in messages):
        return messages
    origin, digest = origin_of(route), RollingDigest(tools)
    fitted: list[Message] = []
    ids: Iterator[str] = iter(())
    calls_before = 0
    for message in messages:
        if message.role == "tool":
            message = message._replace(tool_call_id=next(ids))
        elif message.role == "assistant":
            opaque = message.opaque
            # A message with no recorded origin is taken to come from Chat Completions, as in the oldest
            # stored runs.
            is_own = opaque["origin"] == origin if opaque else route.protocol == "chat"
            calls = [_call(call, calls_before + n, is_own) for n, call in enumerate(message.tool_calls)]
            is_valid = is_own and opaque and opaque.get("before") in (None, str(digest))
            message = message._replace(tool_calls=calls, opaque=opaque if is_valid else None)
            ids, calls_before = iter([call["id"] for call in calls]), calls_before + len(calls)
        fitted.append(message)
        if _binds_reasoning(route):
            digest.add(message)
    return fitted


def without_opaque_parts(messages: Sequence[Message]) -> list[Message]:
    return [message._replace(opaque=None) for message in messages]


def opaque_of(completion: Completion, request: ModelRequest) -> Opaque | None:
    if not (parts := completion.opaque_parts()) and not completion.tool_calls:
        return None
    tokens = completion.usage.output_tokens if completion.usage else len(str(parts))
    opaque = Opaque(origin=origin_of(request.route), parts=parts, tokens=tokens if parts else 0)
    if parts and _binds_reasoning(request.route):
        digest = RollingDigest(request.tools)
        for message in request.messages:
            digest.add(message)
        opaque["before"] = str(digest)
    return opaque


def _binds_reasoning(route: ModelRoute) -> bool:
    """Whether reasoning is valid only after the very same messages. Claude signs its thinking together with
    them.
    """
    return route.protocol == "messages" or route.traits.claude is not None


def _call(call: ToolCall, number: int, is_own: bool) -> ToolCall:
    """Rewrite an earlier tool call so that the provider accepts it. A call from another model gets a new id.

    Arguments that are not a JSON object become `{}`, since servers refuse them. The tool's answer still tells
    the model what it wrote.
    """
    name, written = call["function"]["name"], call["function"]["arguments"]
    arguments = written if is_json_object(written) else "{}"
    if is_own:
        return call | {"function": {"name": name, "arguments": arguments}}
    # Nine letters and digits, which is the one form that every provider takes.
    new_id = base64.b32encode(hashlib.blake2b(ascii([number, call["id"]]).encode()).digest())[:9]
    return tool_call(new_id.decode(), name, arguments)
