"""Text files as editors and spreadsheets really save them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from rondel_core import limits
from rondel_core.errors import InputError, did_you_mean

# With no such list, short Windows-1252 files are taken for rarer code pages.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "cp1251", "cp932", "gb18030"),
)


@dataclass(frozen=True)
class Decoded:
    text: str
    guessed: str | None
    """The code page that it was read in, if that was a guess."""


def read_text(path: Path, what: str, most_bytes: int | None = None) -> str:
    return decode(read_bytes(path, what, most_bytes), f"The {what} {path}")


def read_bytes(path: Path, what: str, most_bytes: int | None = None) -> bytes:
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
    return data


def decode(data: bytes, subject: str) -> str:
    decoded = decode_as(data, subject, None)
    if decoded.guessed:
        from rondel_core.logs import log

        log.warning(
            f"{subject} is not in a Unicode encoding, and was read as {decoded.guessed}. Save it as UTF-8."
        )
    return decoded.text


def decode_as(data: bytes, subject: str, encoding: str | None) -> Decoded:
    """Its text has `\\n` for every line ending."""
    import chardet

    name = (
        encoding
        or chardet.detect(data, max_bytes=len(data) or 1, include_encodings=_ENCODINGS)["encoding"]
        or "utf-8"
    )
    try:
        text = data.decode(name)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        what = f"{encoding} text" if encoding else "text in a known encoding"
        raise _not_text(data, subject, f"not {what} (line {line})") from None
    if "\0" in text:
        raise _not_text(data, subject, "binary, not text")
    is_certain = encoding or text.isascii() or name.lower().startswith("utf")
    return Decoded(
        text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n"),
        None if is_certain else name,
    )


def _not_text(data: bytes, subject: str, what: str) -> InputError:
    what = "a zip archive, such as an Excel workbook" if data.startswith(b"PK\3\4") else what
    if data.startswith((b"\x89PNG", b"\xff\xd8\xff", b"%PDF-")):
        advice = "To show it to a model, give its path, with no `@`, to a prompt's `attach`."
        return InputError(f"{subject} is an image or a PDF, not text. {advice}", code="NOT_TEXT")
    return InputError(f"{subject} is {what}. Save it as UTF-8 text.", code="NOT_TEXT")


def without_fence(text: str) -> str:
    """A file copied from a chat often keeps its Markdown fence. Its lines keep their numbers."""
    first, _, rest = text.lstrip().partition("\n")
    body, _, last = rest.rstrip().rpartition("\n")
    if re.fullmatch(r"```\w*\s*", first) and last.strip() == "```":
        return text[: text.index("```")] + "\n" + body + "\n"
    return text
