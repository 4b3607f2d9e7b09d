"""Decoding text files, in the encodings and line endings that editors and spreadsheets save."""

from __future__ import annotations

import codecs
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rondel_core import limits
from rondel_core.errors import InputError, did_you_mean
from rondel_core.text import excerpt
from rondel_formats.word import is_word_document, word_text

_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "cp1251", "cp932", "gb18030"),
)
# Code pages that are used only if the `encoding` option names them, because detection easily mistakes a short
# Windows-1252 file for one of these.
_RARER = ("cp1250", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "cp949", "big5", "mac-roman")
# How many times likelier a rarer code page must be than the best usual encoding, for the file to be refused.
# For a short file, chance alone can make the wrong Latin code page 1.5 times as likely as the right one.
_CLEARLY_LIKELIER = 1.75
_BINARY = re.compile("[\x01-\x08\x0e-\x19\x1c-\x1f]")


@dataclass(frozen=True)
class Decoded:
    text: str
    guessed: str | None
    """The code page that the text was decoded with, if that code page was guessed. Otherwise None."""
    nul_line: int | None = None
    """The first line from which a NUL character was removed."""


def read_text(path: Path, what: str, most_bytes: int | None = None) -> str:
    data, subject = read_bytes(path, what, most_bytes), f"The {what} {path}"
    return word_text(data, subject) if is_word_document(path) else decode(data, subject)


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
    if decoded.nul_line:
        raise _not_text(data, subject, f"not plain text (line {decoded.nul_line} holds a NUL character)")
    if decoded.guessed:
        from rondel_core.logs import log

        log.warning(
            f"{subject} is not in a Unicode encoding, and was read as {decoded.guessed}. Save it as UTF-8."
        )
    return decoded.text


def decode_as(data: bytes, subject: str, encoding: str | None) -> Decoded:
    """Decode `data` with `encoding`, or else with a detected encoding. Every line ending becomes `\\n`."""
    name = encoding or _detected_encoding(data, subject)
    try:
        text = data.decode(name)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        what = f"{encoding} text" if encoding else "text in a known encoding"
        raise _not_text(data, subject, f"not {what} (line {line})") from None
    is_certain = encoding or text.isascii() or name.lower().startswith("utf")
    text = text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    before, nul, _ = text.partition("\0")
    if nul and (_BINARY.search(text) or not text.strip("\0")):
        raise _not_text(data, subject, "binary, not text")
    return Decoded(
        text.replace("\0", ""), None if is_certain else name, before.count("\n") + 1 if nul else None
    )


def encoding_of(data: bytes, subject: str) -> str:
    """UTF-8 if the data is valid as that, and otherwise its likeliest encoding."""
    with suppress(UnicodeDecodeError):
        data.decode()
        return "utf-8"
    return _detected_encoding(data, subject)


def _detected_encoding(data: bytes, subject: str) -> str:
    """Return the likeliest of the usual encodings for `data`.

    Raises `InputError` if a code page in `_RARER` is clearly likelier and gives different text, so that the
    user chooses the encoding.
    """
    import chardet

    # Remove NUL bytes, which mislead chardet, unless the file may be UTF-16 or UTF-32. Such a file has a
    # byte-order mark, or NULs in its first line. In any other file, NULs are only padding.
    if not data.startswith((b"\xff\xfe", b"\xfe\xff")) and b"\0" not in data.partition(b"\n")[0]:
        data = data.replace(b"\0", b"")
    ranked = chardet.detect_all(
        data, ignore_threshold=True, max_bytes=len(data) or 1, include_encodings=_ENCODINGS + _RARER
    )
    confidence = {each["encoding"] or "utf-8": each["confidence"] for each in ranked}
    best = next(iter(confidence))
    usual = next((name for name in confidence if codecs.lookup(name).name not in _RARER), "utf-8")
    if confidence[best] > _CLEARLY_LIKELIER * confidence.get(usual, 0):
        text = data.decode(best, "replace")
        if text != data.decode(usual, "replace"):
            raise InputError(
                f"{subject} is not in a Unicode encoding. It may be {best}, as in `{first_non_ascii_line(text)}`. "
                f"Save it as UTF-8, or for a `for_each` set `encoding: {codecs.lookup(best).name}` if that line is right.",
                code="NOT_TEXT",
            )
    return usual


def first_non_ascii_line(text: str) -> str:
    """An excerpt of the first line that is not ASCII, by which a user can judge a guessed code page."""
    return excerpt(next((line for line in text[:1_000_000].split("\n") if not line.isascii()), ""), 60)


def _not_text(data: bytes, subject: str, what: str) -> InputError:
    what = "a zip archive, such as an Excel workbook" if data.startswith(b"PK\3\4") else what
    if data.startswith((b"\x89PNG", b"\xff\xd8\xff", b"%PDF-")):
        advice = "To show it to a model, give its path, with no `@`, to a prompt's `attach`."
        return InputError(f"{subject} is an image or a PDF, not text. {advice}", code="NOT_TEXT")
    return InputError(f"{subject} is {what}. Save it as UTF-8 text.", code="NOT_TEXT")


def without_fence(text: str) -> str:
    """Remove a Markdown code fence around the whole text, which a file copied from a chat often has.

    The opening fence leaves a blank line, so that line numbers in errors stay right.
    """
    first, _, rest = text.lstrip().partition("\n")
    body, _, last = rest.rstrip().rpartition("\n")
    if re.fullmatch(r"```\w*\s*", first) and last.strip() == "```":
        return text[: text.index("```")] + "\n" + body + "\n"
    return text
