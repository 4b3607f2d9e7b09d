"""An upper bound on the input tokens of a program's request, worked out from its body."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rondel_activities.gateway.requests import ProgramRequest
from rondel_activities.paid_calls.prompt_size import PromptSize
from rondel_activities.paid_calls.request_fields import hosted_tool
from rondel_core.config.providers import ModelRoute
from rondel_core.messages.conversation import Attachment, Message, Opaque, Piece
from rondel_formats.attachments import describe_bytes

_LARGEST_IMAGE = Attachment(key="", name="", media_type="image/png", pixels=[6000, 6000])
_FILE_PARTS = ("image_url", "input_image", "image", "file", "input_file", "document", "computer_screenshot")
_UNBOUNDED_PARTS = ("item_reference", "input_audio", "input_video", "video_url", "compaction_trigger")


class RequestSize:
    def __init__(
        self, request: ProgramRequest, route: ModelRoute, tokens_of_reply: Mapping[str, int]
    ) -> None:
        """`tokens_of_reply` has the size of each conversation that the provider holds, by its last reply's id."""
        self.unbounded: str | None = None
        """The first thing in the conversation whose cost has no bound that Rondel can know."""
        self.params = request.settings | ({"cache_control": "1h"} if b'"1h"' in request.incoming.body else {})
        messages = [self._message(item) for item in (request.preamble, *request.items)]
        if earlier := self.params.pop("previous_response_id", None):
            messages.append(self._held(tokens_of_reply.get(str(earlier)), "`previous_response_id`"))
        if any(map(_is_reasoning_by_id, request.items)):
            # Reasoning that is given by its id belongs to an earlier reply, so the largest earlier
            # conversation bounds its size.
            messages.append(self._held(max(tokens_of_reply.values(), default=None), "stored reasoning"))
        self.prompt = PromptSize(messages, route, self.params)

    def _held(self, tokens: int | None, what: str) -> Message:
        """Make a placeholder message for text that the provider has stored and will add to the prompt.

        If `tokens` is unknown, the request is marked as unbounded.
        """
        self._note_unbounded(None if tokens else f"{what} from outside this step")
        return Message("user", [], opaque=Opaque(origin="", parts=[], tokens=tokens or 0))

    def _note_unbounded(self, what: str | None) -> None:
        self.unbounded = self.unbounded or what

    def _message(self, item: Any) -> Message:
        files: list[Attachment] = []
        text = json.dumps(self._without_files(item, files), ensure_ascii=False)
        fields = item if isinstance(item, dict) else {}
        self._note_unbounded(hosted_tool(fields.get("tools")))
        if "id" in fields and fields.keys() <= {"id", "type"}:
            self._note_unbounded("an item that is given by its id alone")
        return Message(
            "assistant" if fields.get("role") == "assistant" else "user",
            [Piece(text), *(Piece(file=each) for each in files)],
        )

    def _without_files(self, part: Any, files: list[Attachment]) -> Any:
        """The part with each file taken out and put in `files`, since a file is not billed by its bytes."""
        if isinstance(part, list):
            return [self._without_files(each, files) for each in part]
        if not isinstance(part, dict):
            return part
        kind = part.get("type")
        if kind in _UNBOUNDED_PARTS:
            self._note_unbounded(f"a part of type `{kind}`")
        if str(kind).endswith("tool_use"):
            return part  # Its arguments are text, even if they look like a file.
        if kind not in _FILE_PARTS:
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
        if "image" in kind or kind == "computer_screenshot":
            files.append(_LARGEST_IMAGE | {"key": str(data)[:500]})
        else:
            self._note_unbounded("a file that is not a PDF inside the request")
        return kind


def _is_reasoning_by_id(item: Any) -> bool:
    is_reasoning = isinstance(item, dict) and item.get("type") == "reasoning"
    return is_reasoning and not (item.get("encrypted_content") or item.get("content"))
