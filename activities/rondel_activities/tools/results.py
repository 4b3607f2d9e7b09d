"""What a model is shown of a tool's result."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rondel_core import limits
from rondel_core.errors import StepError
from rondel_core.messages.conversation import Attachment, Entry
from rondel_core.messages.refs import NewValues
from rondel_core.messages.results import FunctionResult
from rondel_core.redaction import redact_content
from rondel_core.replies.parsing import json_or_none
from rondel_core.text import as_text
from rondel_formats.attachments import describe_bytes, scaled_down

if TYPE_CHECKING:
    from mcp_types import CallToolResult

_MOST_IMAGES = 20
_WRAPPERS = ("result", "content")
"""Structured content must be an object, so servers put any other value under one of these keys."""


@dataclass(frozen=True)
class ToolResult:
    text: str
    images: list[tuple[Attachment, str]] = field(default_factory=list)
    """Each image's description, and its bytes in base64."""
    failed: bool = False

    def store(self, new: NewValues) -> FunctionResult:
        """Add the text and the images to `new`, and return the result that refers to them.

        A text that is too large to store is replaced by an error for the model. It is not cut, because the
        model could mistake the part for the whole.
        """
        failed = self.failed
        try:
            text = new.add_checked(self.text or "(no output)", f"its result of {len(self.text):,} characters")
        except StepError as error:
            text = new.add(
                f"Error: the call ran, but {error.message} None of it was kept. Ask for less at a time."
            )
            failed = True
        files = [image | {"key": new.add(data)} for image, data in self.images]
        return FunctionResult({"text": text, "files": new.add(files)} if files else text, tool_failed=failed)


def as_entry(stored: Any, call_id: str) -> Entry:
    text, files = (stored["text"], stored["files"]) if isinstance(stored, dict) else (stored, ())
    return Entry("tool", text, tool_call_id=call_id, attachments=files)


def read_call_result(result: CallToolResult) -> ToolResult:
    """Convert an MCP server's result into text and images for the model.

    Any other binary data is replaced by a short note, so that base64 is never sent as text.
    """
    texts: list[str] = []
    images: list[tuple[Attachment, str]] = []
    binaries: list[str] = []
    for block in result.content:
        held: Any = block.resource if block.type == "resource" else block
        if encoded := getattr(held, "data", None) or getattr(held, "blob", ""):
            binaries.append(encoded)
        if block.type == "resource_link":
            texts.append(f"[a link to {block.name}: {block.uri}]")
        elif hasattr(held, "text"):
            texts.append(held.text)
        elif len(images) < _MOST_IMAGES and (image := _as_image(encoded)):
            images.append(image)
            texts.append("[an image, which follows]")
        else:
            texts.append(f"[{held.mime_type or 'binary'} data, which cannot be shown]")
    if result.structured_content is not None and not _is_in_texts(result.structured_content, texts):
        structured = as_text(result.structured_content)
        for encoded in binaries:
            structured = structured.replace(as_text([encoded])[1:-1], '"[the data above]"')
        texts.append(structured)
    text = redact_content("\n".join(filter(None, texts)))
    if result.is_error:
        return ToolResult(f"Error: {text or 'the tool gave no reason.'}", images, failed=True)
    return ToolResult(text, images)


def _is_in_texts(structured: Any, texts: list[str]) -> bool:
    """Whether the text blocks already hold the structured content, so that it need not be shown again.

    Most servers repeat it as text: either whole, or with one block for each item of a list.
    """
    if not any(texts):
        return False
    forms = [structured]
    if isinstance(structured, dict) and len(structured) == 1:
        forms += [structured[key] for key in _WRAPPERS if key in structured]
    values = [text if (found := json_or_none(text)) is None else found for text in texts]
    return any(form in texts or form in values or form in (texts, values) for form in forms)


def _as_image(encoded: str) -> tuple[Attachment, str] | None:
    try:
        found = describe_bytes(data := base64.b64decode(encoded))
    except ValueError:
        return None
    if "pixels" not in found:
        return None
    if len(data) > limits.ATTACHMENT_BYTES:
        found = describe_bytes(data := scaled_down(data, max(found["pixels"]), limits.ATTACHMENT_BYTES))
    return found | {"name": "image from a tool"}, base64.b64encode(data).decode()
