"""Reading an image or a PDF to attach to a prompt. The file's type is told from its content, not its name."""

from __future__ import annotations

import base64
import hashlib
import io
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rondel_core import limits
from rondel_core.errors import InputError
from rondel_core.home_paths import expand_home
from rondel_core.languages.templates import render_value
from rondel_core.messages.conversation import Attachment
from rondel_core.messages.refs import UnsavedValues
from rondel_core.text import excerpt, printable

_IMAGE_TYPES = {"PNG": "png", "JPEG": "jpeg", "MPO": "jpeg", "GIF": "gif", "WEBP": "webp"}
_KINDS = "a PNG, JPEG, GIF, WebP or PDF"


def paths_in(template: str, names: Mapping[str, Any]) -> list[Path]:
    """Render an `attach` template, and return the file paths that it gives.

    An empty path is refused, since the model would then answer about a file that it never saw.
    """
    given = render_value(template, names)
    paths = given if isinstance(given, list) else [given]
    if not all(isinstance(path, str) and path.strip() for path in paths):
        message = (
            f"`attach`: `{excerpt(template)}` gave `{excerpt(str(given))}`, not a path or a list of paths."
        )
        raise InputError(message, code="BAD_ATTACHMENT")
    if url := next((path for path in paths if "://" in path), None):
        raise InputError(
            f"`attach` takes files, not URLs. Download `{excerpt(url)}` first.", code="BAD_ATTACHMENT"
        )
    return [expand_home(path.strip()) for path in paths]


def read_attachment(path: Path, values: UnsavedValues) -> Attachment:
    """Read and describe the file at `path`. Its bytes are added to `values`, in base64."""
    try:
        if not path.is_file():
            raise ValueError("there is no such file. Check the path")
        if path.stat().st_size > limits.ATTACHMENT_BYTES:
            most = limits.ATTACHMENT_BYTES // limits.MEGABYTE
            raise ValueError(f"it is over the limit of {most} MB. Scale it down, or split it")
        data = path.read_bytes()
        return describe_bytes(data) | {
            "key": values.add(base64.b64encode(data).decode()),
            "name": printable(path.name),
        }
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"`{path}` cannot be attached: {reason}.", code="BAD_ATTACHMENT") from None


def describe_bytes(data: bytes) -> Attachment:
    """Describe an image or a PDF from its bytes. Raises `ValueError` for any other data.

    The bytes are not stored, so the result's `key` is only their digest and refers to no stored value.
    """
    found = Attachment(key=hashlib.sha256(data).hexdigest(), name="", media_type="")
    return _as_pdf(data, found) if b"%PDF-" in data[:1024] else _as_image(data, found)


def scaled_down(data: bytes, longest_side: int, most_bytes: int) -> bytes:
    """Shrink an image until it fits both `longest_side` and `most_bytes`.

    The image keeps its format and proportions. An animation is reduced to its first frame.
    """
    from PIL import Image, ImageOps

    with Image.open(io.BytesIO(data)) as opened:
        kind = _IMAGE_TYPES[opened.format or ""]
        # Rotate the pixels upright, because saving drops the EXIF tag that says which way up a photo is.
        image = ImageOps.exif_transpose(opened)
    if image.mode in ("1", "P"):  # In these modes, resizing would drop thin lines of text.
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    scale = min(1.0, longest_side / max(image.size))
    while True:
        width, height = (max(1, round(side * scale)) for side in image.size)
        saved = io.BytesIO()
        image.resize((width, height), Image.Resampling.LANCZOS).save(saved, kind, quality=90)
        if saved.tell() <= most_bytes:
            return saved.getvalue()
        scale *= 0.95 * math.sqrt(most_bytes / saved.tell())


def looks_attachable(start: bytes) -> bool:
    """Whether a file's first bytes are those of a PDF, PNG, JPEG or GIF.

    Trying to decode the file would not tell, because a PDF can be all ASCII.
    """
    return start.lstrip().startswith((b"%PDF-", b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a"))


def _as_image(data: bytes, found: Attachment) -> Attachment:
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(data)) as image:
            kind, pixels = image.format or "", list(image.size)
            if kind in _IMAGE_TYPES:
                image.load()
    except UnidentifiedImageError:
        raise ValueError(f"it is not {_KINDS}. Convert it, or put its text in the prompt") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"the image cannot be read ({excerpt(str(error))}). Save it again") from None
    if kind not in _IMAGE_TYPES:
        raise ValueError(f"it is a {kind}, which providers do not take. Convert it to {_KINDS}")
    return found | {"media_type": f"image/{_IMAGE_TYPES[kind]}", "pixels": pixels}


def _as_pdf(data: bytes, found: Attachment) -> Attachment:
    from pypdf import PdfReader

    # Silence pypdf, which logs every fault that it repairs in a file.
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    try:
        reader = PdfReader(io.BytesIO(data))
        pages = 0 if reader.is_encrypted else len(reader.pages)
        texts = [page.extract_text() for page in reader.pages] if 0 < pages <= limits.PDF_PAGES else []
    except Exception as error:  # A damaged file can make pypdf raise anything.
        raise ValueError(f"the PDF cannot be read ({excerpt(str(error))}). Save it again") from None
    if reader.is_encrypted:
        raise ValueError("the PDF is encrypted. Save it with no password")
    if not texts:
        raise ValueError(f"it has {pages:,} pages, and a PDF may have 1 to {limits.PDF_PAGES}")
    text_bytes = sum(len(text.encode(errors="replace")) for text in texts)
    return found | {"media_type": "application/pdf", "pages": pages, "text_bytes": text_bytes}
