"""Tools that let a model read and change the files of one folder."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from io import BytesIO
from itertools import islice, takewhile
from pathlib import Path

from rondel_core.errors import InputError
from rondel_core.flow.parts import WRITING_TOOLS
from rondel_core.functions import Function, Invocation, Returned
from rondel_core.redaction import REDACTED, holds_secret, redact_content
from rondel_core.text import counted, encodable, excerpt
from rondel_formats.decoding import encoding_of

_MOST_BYTES = 256 * 1024
_MOST_ENTRIES = 500
_MOST_MATCHES = 100
_NOT_SEARCHED = ("node_modules", ".venv", "__pycache__")
_LINE_NUMBERS = {
    "first_line": {"type": "integer", "description": "Where to begin, from 1."},
    "last_line": {"type": "integer", "description": "The last to read."},
}


def read_file(folder: Path, path: str, first_line: int | None = None, last_line: int | None = None) -> str:
    """Read a text file. The path is relative to the workspace."""
    with _regular(inside(folder, path)).open("rb") as file:
        skipped = sum(1 for _ in islice(file, max(0, (first_line or 1) - 1)))
        data = file.read(_MOST_BYTES + 1)
    if first_line and not data:
        raise ValueError(f"{path} has {counted(skipped, 'line')}")
    if last_line is not None:
        data = b"".join(islice(BytesIO(data), max(0, last_line - skipped)))
    # It ends with a whole line if it can, so that no secret is cut in two.
    shown = data if len(data) <= _MOST_BYTES else data[: data.rfind(b"\n", 0, _MOST_BYTES) + 1 or _MOST_BYTES]
    next_line = skipped + max(1, shown.count(b"\n")) + 1
    rest = (
        f"\n[The rest was left out. Read on with first_line={next_line}.]" if len(data) > _MOST_BYTES else ""
    )
    return shown.decode(_encoding_of(inside(folder, path)), "replace") + rest


def search_files(folder: Path, text: str, path: str = ".") -> str:
    """Find the lines that hold this exact text, in a file or all through a folder. Gives path:line: content."""
    if not text:
        raise ValueError("`text` is empty")
    found = (
        f"{file.relative_to(folder.resolve())}:{number}: {excerpt(redact_content(line), 200)}"
        for file in _files_under(inside(folder, path))
        for number, line in _lines_of_text(file)
        if text in line and text in redact_content(line)
    )
    lines = list(islice(found, _MOST_MATCHES + 1))
    lines[_MOST_MATCHES:] = ["[There are more. Narrow `path` or `text`.]"] * len(lines[_MOST_MATCHES:])
    return "\n".join(lines) or "No line holds that text. It is no regular expression, and case matters."


def _lines_of_text(file: Path) -> Iterator[tuple[int, str]]:
    """It stops at a NUL, which only a binary file has."""
    with file.open(encoding="utf-8", errors="replace", newline="\n") as lines:
        yield from enumerate(takewhile(lambda line: "\0" not in line, lines), 1)


def _files_under(target: Path) -> Iterator[Path]:
    """No link is followed, so none leads outside."""
    if target.is_file():
        yield target
    elif target.is_dir():
        for each in sorted(target.iterdir()):
            if not (each.is_symlink() or _is_private(each.name) or each.name in _NOT_SEARCHED):
                yield from _files_under(each)


def write_file(folder: Path, path: str, content: str) -> str:
    """Create a text file, or replace all of one."""
    target = inside(folder, path)
    if REDACTED in content and target.is_file() and holds_secret(target.read_text(errors="replace")):
        raise ValueError(
            f"{path} holds a secret that you saw as {REDACTED}, and this would erase it; use edit_file"
        )
    _replace(target, content)
    return f"Wrote {path}."


def edit_file(folder: Path, path: str, old: str, new: str) -> str:
    """Replace one piece of text in a file. `old` must occur exactly once."""
    target = _regular(inside(folder, path))
    text = target.read_bytes().decode(_encoding_of(target))
    if "\r\n" in text and "\r" not in old:
        old, new = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
    if not old or text.count(old) != 1:
        raise ValueError(_why_no_edit(text, old, path))
    _replace(target, text.replace(old, new))
    return f"Edited {path}."


def _why_no_edit(text: str, old: str, path: str) -> str:
    if not old.strip():
        return "`old` is blank; give the text to replace, or use write_file"
    counts = f"`old` occurs {text.count(old)} times in {path}"
    if old in text:
        starts = islice(re.finditer(re.escape(old), text), 10)
        numbers = ", ".join(str(text.count("\n", 0, found.start()) + 1) for found in starts)
        return f"{counts}, at lines {numbers}; add lines around it, so that it occurs once"
    lines, wanted = text.split("\n"), old.strip().split("\n")
    if not (close := get_close_matches(wanted[0].strip(), [line.strip() for line in lines], 1)):
        return f"{counts}, and no line is like its first; read the file, and copy the text exactly"
    first = [line.strip() for line in lines].index(close[0])
    there = "\n".join(lines[first : first + len(wanted)])
    how = "It differs in white space from" if there.split() == old.split() else "The closest is"
    return f"{counts}. {how} this, from line {first + 1}:\n{redact_content(there)[:2000]}"


def list_files(folder: Path, path: str = ".") -> str:
    """List a folder. Names of folders end with a slash."""
    names = sorted(
        each.name + ("/" if each.is_dir() else "")
        for each in inside(folder, path).iterdir()
        if not _is_private(each.name)
    )
    return "\n".join(names[:_MOST_ENTRIES]) + (
        f"\n[and {len(names) - _MOST_ENTRIES} more]" if len(names) > _MOST_ENTRIES else ""
    )


def inside(folder: Path, path: str) -> Path:
    """Links are followed first, so one that points outside is refused too."""
    target = (folder / path).resolve()
    if not target.is_relative_to(folder.resolve()):
        raise PermissionError(f"{path} is outside the workspace")
    if any(map(_is_private, target.relative_to(folder.resolve()).parts)):
        raise PermissionError(f"{path} is off limits")
    return target


def _is_private(name: str) -> bool:
    """Git runs what its folder names, and a .env holds keys."""
    return name.lower() in (".git", ".env") or name.lower().startswith(".env.")


def _encoding_of(file: Path) -> str:
    """A file is read and written in the encoding that it has. If that cannot be told, it is taken for UTF-8."""
    with suppress(InputError), file.open("rb") as opened:
        start = opened.read(16 * _MOST_BYTES)
        return encoding_of(start + opened.readline(_MOST_BYTES), file.name)
    return "utf-8"


def _regular(target: Path) -> Path:
    if not target.is_file():
        raise FileNotFoundError(f"{target.name} is not a file")
    return target


def _replace(target: Path, content: str) -> None:
    """Whole or not at all, and never through a hard link."""
    if target.is_dir():
        raise IsADirectoryError(f"{target.name} is a folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.part")
    draft.unlink(missing_ok=True)
    draft.write_bytes(encodable(content).encode(_encoding_of(target) if target.is_file() else "utf-8"))
    if target.exists():
        draft.chmod(target.stat().st_mode)
    draft.replace(target)


def _as_function(tool: Callable[..., str]) -> Function:
    parameters = list(inspect.signature(tool).parameters.values())[1:]
    schema = {
        "type": "object",
        "properties": {each.name: _LINE_NUMBERS.get(each.name, {"type": "string"}) for each in parameters},
        "required": [each.name for each in parameters if each.default is each.empty],
    }

    def call(invocation: Invocation) -> Returned:
        given = invocation.arguments
        numbers = {name: int(given[name] or 0) or None for name in given.keys() & _LINE_NUMBERS}
        if not all(isinstance(given[name], str) for name in given.keys() - numbers):
            raise TypeError("every argument must be text")
        return Returned(tool(invocation.folder, **given | numbers))

    return Function(call, lambda: {"description": inspect.getdoc(tool), "parameters": schema})


FILE_FUNCTIONS = {
    tool.__name__: _as_function(tool) for tool in (read_file, write_file, edit_file, list_files, search_files)
}
READING_FUNCTIONS = [function for name, function in FILE_FUNCTIONS.items() if name not in WRITING_TOOLS]
