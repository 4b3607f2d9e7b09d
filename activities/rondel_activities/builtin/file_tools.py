"""Tools that let a model read and change the files of one folder."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path

from rondel_core.functions import Function, Invocation, Returned
from rondel_core.redaction import REDACTED, redact_content
from rondel_core.text import encodable

_MOST_BYTES = 256 * 1024
_MOST_ENTRIES = 500


def read_file(folder: Path, path: str) -> str:
    """Read a text file. The path is relative to the workspace."""
    with _regular(inside(folder, path)).open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    return redact_content(data[:_MOST_BYTES].decode(errors="replace")) + (
        "\n[The rest was left out.]" if len(data) > _MOST_BYTES else ""
    )


def write_file(folder: Path, path: str, content: str) -> str:
    """Create a text file, or replace all of one."""
    target = inside(folder, path)
    if REDACTED in content and target.is_file() and _holds_secret(target):
        raise ValueError(
            f"{path} holds a secret that you saw as {REDACTED}, and this would erase it; use edit_file"
        )
    _replace(target, content)
    return f"Wrote {path}."


def edit_file(folder: Path, path: str, old: str, new: str) -> str:
    """Replace one piece of text in a file. `old` must occur exactly once."""
    target = _regular(inside(folder, path))
    text = target.read_bytes().decode()
    if "\r\n" in text and "\r" not in old:
        old, new = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
    if (count := text.count(old)) != 1:
        raise ValueError(
            f"`old` occurs {count} times in {path}; read the file, and give text that occurs once"
        )
    _replace(target, text.replace(old, new))
    return f"Edited {path}."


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


def _regular(target: Path) -> Path:
    if not target.is_file():
        raise FileNotFoundError(f"{target.name} is not a file")
    return target


def _holds_secret(target: Path) -> bool:
    text = target.read_text(errors="replace")
    return redact_content(text) != text


def _replace(target: Path, content: str) -> None:
    """Whole or not at all, and never through a hard link."""
    if target.is_dir():
        raise IsADirectoryError(f"{target.name} is a folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.part")
    draft.unlink(missing_ok=True)
    draft.write_bytes(encodable(content).encode())
    if target.exists():
        draft.chmod(target.stat().st_mode)
    draft.replace(target)


def _as_function(tool: Callable[..., str]) -> Function:
    parameters = list(inspect.signature(tool).parameters.values())[1:]
    schema = {
        "type": "object",
        "properties": {each.name: {"type": "string"} for each in parameters},
        "required": [each.name for each in parameters if each.default is each.empty],
    }

    def call(invocation: Invocation) -> Returned:
        if not all(isinstance(value, str) for value in invocation.arguments.values()):
            raise TypeError("every argument must be text")
        return Returned(tool(invocation.folder, **invocation.arguments))

    return Function(call, lambda: {"description": inspect.getdoc(tool), "parameters": schema})


FILE_FUNCTIONS = {
    tool.__name__: _as_function(tool) for tool in (read_file, write_file, edit_file, list_files)
}
