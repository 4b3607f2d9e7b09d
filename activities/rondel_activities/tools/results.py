"""What a model is shown of a tool's result."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rondel_core import limits
from rondel_core.messages.conversation import Attachment, Entry
from rondel_core.messages.refs import NewValues, Ref
from rondel_core.redaction import redact_content
from rondel_core.text import as_text
from rondel_formats.attachments import describe_bytes

if TYPE_CHECKING:
    from mcp_types import CallToolResult

_LONGEST_KEPT = limits.VALUE_BYTES // 6
"""In characters, none of which takes more than six bytes in JSON."""
_MOST_IMAGE_BYTES = 5 * limits.MEGABYTE
_MOST_IMAGES = 20


@dataclass(frozen=True)
class ToolResult:
    text: str
    images: list[tuple[Attachment, str]] = field(default_factory=list)
    """Each with its bytes in base64."""

    def store(self, new: NewValues) -> Ref:
        """Whatever its size, it does not end the run."""
        text = self.text or "(no output)"
        if len(text) > _LONGEST_KEPT and len(ascii(text)) * 2 > limits.VALUE_BYTES:
            text = f"{text[:_LONGEST_KEPT]}\n[{len(text) - _LONGEST_KEPT} more characters were too many to keep.]"
        files = [image | {"key": new.add(data)} for image, data in self.images]
        return {"text": new.add(text), "files": new.add(files)} if files else new.add(text)


def as_entry(stored: Any, call_id: str) -> Entry:
    text, files = (stored["text"], stored["files"]) if isinstance(stored, dict) else (stored, ())
    return Entry("tool", text, tool_call_id=call_id, attachments=files)


def read_call_result(result: CallToolResult) -> ToolResult:
    """Bytes never reach the model as text."""
    texts: list[str] = []
    images: list[tuple[Attachment, str]] = []
    for block in result.content:
        held: Any = block.resource if block.type == "resource" else block
        if block.type == "resource_link":
            texts.append(f"[a link to {block.name}: {block.uri}]")
        elif hasattr(held, "text"):
            texts.append(held.text)
        elif len(images) < _MOST_IMAGES and (
            image := _as_image(getattr(held, "data", None) or getattr(held, "blob", ""))
        ):
            images.append(image)
            texts.append("[an image, which follows]")
        else:
            texts.append(f"[{held.mime_type or 'binary'} data, which cannot be shown]")
    if result.structured_content is not None and not any(
        block.type == "text" and block.text for block in result.content
    ):
        texts.append(as_text(result.structured_content))
    text = redact_content("\n".join(filter(None, texts)))
    return ToolResult(f"Error: {text or 'the tool gave no reason.'}" if result.is_error else text, images)


def _as_image(encoded: str) -> tuple[Attachment, str] | None:
    try:
        found = describe_bytes(data := base64.b64decode(encoded))
    except ValueError:
        return None
    if "pixels" not in found or len(data) > _MOST_IMAGE_BYTES:
        return None
    return found | {"name": "image from a tool"}, base64.b64encode(data).decode()
