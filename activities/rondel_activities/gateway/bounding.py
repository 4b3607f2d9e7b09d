"""A program's request in the form that the budget's gate reads, so that it is reserved as a turn is."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rondel_activities.gateway.requests import ProgramRequest
from rondel_activities.protocols.request import ModelRequest, Question
from rondel_core.config.providers import ModelRoute
from rondel_core.flow.parts import ModelOptions
from rondel_core.messages.conversation import Attachment, Message, Opaque, Piece
from rondel_core.messages.refs import NewValues
from rondel_formats.attachments import describe_bytes

_LARGEST_IMAGE = Attachment(key="", name="", media_type="image/png", pixels=[6000, 6000])
_UNBOUNDED = ("conversation", "prompt", "web_search_options", "mcp_servers", "container", "audio")
_OWN_TOOLS = (None, "function", "custom", "namespace", "local_shell", "apply_patch")
_CLAUDES_OWN_TOOLS = ("bash_", "text_editor_", "memory_", "computer_")


class Bounded:
    def __init__(
        self, request: ProgramRequest, route: ModelRoute, step: str, tokens_of_reply: Mapping[str, int]
    ) -> None:
        """`tokens_of_reply` has the size of each conversation that the provider holds, by its last reply's id."""
        body = request.body
        self.why_not: str | None = None
        """What in the request has no bound that Rondel can know."""
        messages = [self._message(item) for item in (request.preamble, *request.items)]
        if earlier := body.get("previous_response_id"):
            held = Opaque(origin="", parts=[], tokens=tokens_of_reply.get(str(earlier), 0))
            messages.append(Message("user", [], opaque=held))
            self._lacks(None if held["tokens"] else "`previous_response_id` from outside this step")
        self._lacks(next((f"`{name}`" for name in _UNBOUNDED if body.get(name)), None))
        for kind in (tool.get("type") for tool in body.get("tools") or () if isinstance(tool, dict)):
            is_own = kind in _OWN_TOOLS or str(kind).startswith(_CLAUDES_OWN_TOOLS)
            self._lacks(None if is_own else f"the provider's own tool `{kind}`")
        params = request.settings | ({"cache_control": "1h"} if b'"1h"' in request.incoming.body else {})
        options = ModelOptions(params=params, max_tokens=1 if request.is_embedding else None)
        copies = body["n"] if type(body.get("n")) is int and body["n"] > 1 else 1
        self.request = ModelRequest(
            Question(step, ""),
            route,
            options,
            messages,
            "",
            None,
            "",
            "",
            NewValues(),
            [],
            False,
            1,
            False,
            {},
            copies=copies,
        )

    def _lacks(self, what: str | None) -> None:
        self.why_not = self.why_not or what

    def _message(self, item: Any) -> Message:
        files: list[Attachment] = []
        text = json.dumps(self._without_files(item, files), ensure_ascii=False)
        role = item.get("role") if isinstance(item, dict) else None
        return Message(
            "assistant" if role == "assistant" else "user",
            [Piece(text), *(Piece(file=each) for each in files)],
        )

    def _without_files(self, part: Any, files: list[Attachment]) -> Any:
        if isinstance(part, list):
            return [self._without_files(each, files) for each in part]
        if not isinstance(part, dict):
            return part
        kind = part.get("type")
        if kind in ("item_reference", "input_audio"):
            self._lacks(f"an `{kind}`")
        if kind not in ("image_url", "input_image", "image", "file", "input_file", "document"):
            return {key: self._without_files(each, files) for key, each in part.items()}
        holder = part.get("source") or part.get("file") or part.get("image_url") or part
        if isinstance(holder, dict) and holder.get("type") in ("text", "content"):
            return part
        data = (
            holder.get("data") or holder.get("file_data") or holder.get("url")
            if isinstance(holder, dict)
            else holder
        )
        with suppress(ValueError):
            files.append(describe_bytes(base64.b64decode(str(data).rpartition(",")[2], validate=True)))
            return kind
        if "image" in kind:
            files.append(_LARGEST_IMAGE | {"key": str(data)[:500]})
        else:
            self._lacks("a file that is not a PDF inside the request")
        return kind
