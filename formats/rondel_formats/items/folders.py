"""The files that a pattern names, as items."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from rondel_core import limits
from rondel_core.errors import InputError
from rondel_core.home_paths import expand_home
from rondel_core.text import printable
from rondel_formats.attachments import looks_attachable
from rondel_formats.decoding import Decoded, decode_as, read_bytes
from rondel_formats.word import is_word_document, word_text

_LITTER = re.compile(r"\.|~\$|(?:Thumbs\.db|desktop\.ini|__MACOSX)$")
_CHOICE = re.compile(r"\{([^{}]*,[^{}]*)\}")


@dataclass(frozen=True)
class FileItem:
    item: dict[str, str | None]
    decoded: Decoded | None = None
    fault: str | None = None
    """Why the file could not be read, or None.

    An image, a PDF or any other binary file has no text, but that is not a fault.
    """


def find_files(pattern: str, folders: Sequence[Path]) -> list[Path]:
    """Find the files that match `pattern`, without duplicates and in natural order (`2` before `10`).

    The pattern is tried relative to each of `folders` in turn. The first folder with a match gives the
    result.
    """
    for folder in folders if pattern else ():
        found = (path for each in _alternatives(pattern) for path in _matches(folder / expand_home(each)))
        once: dict[Path, Path] = {}
        for path in sorted(found, key=lambda path: (path.is_symlink(), _naturally(path))):
            once.setdefault(path.resolve(), path)
        if once:
            return sorted(once.values(), key=_naturally)
    raise InputError(
        f"No file fits `{pattern}`, from {' or '.join(dict.fromkeys(str(each.resolve()) for each in folders))}. "
        "Give a folder, or a pattern such as docs/**/*.md. Hidden files are skipped unless the pattern names them.",
        code="FILE_NOT_FOUND",
    )


def read_file_item(path: Path, encoding: str | None) -> FileItem:
    decoded = fault = None
    try:
        decoded = _text_of(path, encoding)
    except InputError as error:
        fault = error.message
    whole = Path(os.path.normpath(path.absolute()))
    shown = whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole
    item = {
        "path": printable(str(shown)),
        "name": printable(path.name),
        "text": decoded.text if decoded else None,
    }
    return FileItem(item, decoded, fault)


def _text_of(path: Path, encoding: str | None) -> Decoded | None:
    data, subject = read_bytes(path, "file", limits.VALUE_BYTES), f"The file {path}"
    if is_word_document(path):
        return Decoded(word_text(data, subject), None)
    if looks_attachable(data[:1024]):
        return None
    try:
        return decode_as(data, subject, encoding)
    except InputError:
        if b"\0" not in data:
            raise
        return None


def _alternatives(pattern: str) -> list[str]:
    if (choice := _CHOICE.search(pattern)) is None or os.path.lexists(pattern):
        return [pattern]
    before, after = pattern[: choice.start()], pattern[choice.end() :]
    return [whole for each in choice[1].split(",") for whole in _alternatives(before + each.strip() + after)]


def _matches(pattern: Path) -> Iterator[Path]:
    # The longest start of the pattern that exists on disk is taken literally, so that a folder's name may
    # hold wildcard characters, as `r[1]` does.
    start = next(each for each in (pattern, *pattern.parents) if os.path.lexists(each))
    rest = pattern.parts[len(start.parts) :]
    return _below(start, rest or (("**",) if start.is_dir() else ()), frozenset())


def _below(path: Path, parts: tuple[str, ...], above: frozenset[Path]) -> Iterator[Path]:
    if not parts:
        yield from [path] if path.is_file() else []
    elif path.is_dir() and parts[0] != "**":
        for child in _children(path, parts[0]):
            yield from _below(child, parts[1:], above)
    elif path.is_dir() and (real := path.resolve()) not in above:
        yield from _below(path, parts[1:] or ("*",), above)
        for child in _children(path, "*"):
            yield from _below(child, parts, above | {real})


def _children(folder: Path, pattern: str) -> list[Path]:
    """List the entries of `folder` whose names match `pattern`.

    Letter case is ignored, so that `*.pdf` finds a scanner's SCAN.PDF. Hidden and system files are left out,
    unless the pattern itself asks for them.
    """
    try:
        children = list(folder.iterdir())
    except OSError as error:
        raise InputError(
            f"The folder {folder} cannot be read: {error.strerror}.", code="FILE_UNREADABLE"
        ) from None
    return [
        child
        for child in children
        if (child.name == pattern or fnmatchcase(child.name.lower(), pattern.lower()))
        and (_LITTER.match(pattern) or not _LITTER.match(child.name))
    ]


def _naturally(path: Path) -> tuple[list[list[str | int]], str]:
    pieces = (re.split("([0-9]+)", part.casefold()) for part in path.parts)
    return [[int(piece) if n % 2 else piece for n, piece in enumerate(part)] for part in pieces], str(path)
