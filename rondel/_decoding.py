"""Text files as editors and spreadsheets really save them."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from rondel_core import limits
from rondel_core.errors import InputError, did_you_mean

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_text(path: Path, what: str, most_bytes: int | None = None) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(-1 if most_bytes is None else most_bytes + 1)
    except FileNotFoundError:
        nearby = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = did_you_mean(path.name, nearby[:2000]) or " Check the path."
        raise InputError(f"The {what} {path} does not exist.{hint}", code="FILE_NOT_FOUND") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"The {what} {path} cannot be read: {reason}.", code="FILE_UNREADABLE") from None
    if most_bytes is not None and len(data) > most_bytes:
        raise InputError(
            f"The {what} {path} is over the limit of {most_bytes // limits.MEGABYTE} MB.",
            code="LIMIT_EXCEEDED",
        )
    return decode(data, f"The {what} {path}")


def decode(data: bytes, subject: str) -> str:
    """Text with `\\n` for every line ending."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None) or _unmarked(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{subject} is not text in a known encoding (line {line}). Save it as UTF-8.", code="NOT_TEXT"
        ) from None
    if "\0" in text:
        kind = "a zip archive, such as an Excel workbook" if data.startswith(b"PK") else "binary"
        raise InputError(f"{subject} is {kind}, not text. Save it as UTF-8 text.", code="NOT_TEXT")
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _unmarked(data: bytes) -> str:
    start = data[:2000]
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        data.decode()
    except UnicodeDecodeError:
        # Western Windows text has accents here and there. Runs of high bytes are some other code page,
        # or damaged UTF-8, and guessing would garble them.
        high = bytes(byte >= 0x80 for byte in range(256))
        if b"\1\1\1" not in data.translate(high) and data.decode(errors="ignore").isascii():
            return "cp1252"
    return "utf-8"


def without_fence(text: str) -> str:
    """A file copied from a chat often keeps its Markdown fence. Its lines keep their numbers."""
    first, _, rest = text.lstrip().partition("\n")
    body, _, last = rest.rstrip().rpartition("\n")
    if re.fullmatch(r"```\w*\s*", first) and last.strip() == "```":
        return text[: text.index("```")] + "\n" + body + "\n"
    return text
