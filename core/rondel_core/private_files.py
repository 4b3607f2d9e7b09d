"""Keeping what Rondel stores its owner's alone.

The home itself may be a folder that the user made, with other things in it. So it keeps its mode, and each
file and folder that Rondel puts there is made private.
"""

from __future__ import annotations

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

_RIGHTS_OF_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def is_private(path: Path) -> bool:
    return not path.stat().st_mode & _RIGHTS_OF_OTHERS


def make_private(path: Path) -> None:
    """It does nothing to a path that does not exist, or that this user cannot change."""
    with suppress(OSError):
        if not is_private(path):
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~_RIGHTS_OF_OTHERS)


def private_folder(path: Path) -> Path:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    make_private(path)
    return path


def private_secret(path: Path, new: str) -> str:
    """The secret that is kept in this file, which is `new` if there was none.

    One that others could read is replaced: they may know it, or it came with a cloned folder. Of two
    processes that start together, both get the first one's.
    """
    with suppress(FileNotFoundError):
        if is_private(path) and path.stat().st_uid == os.geteuid():
            return path.read_text(encoding="utf-8-sig", errors="replace").strip()
        path.unlink()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
        print(new, file=draft, flush=True)
        os.fsync(draft.fileno())
        os.link(draft.name, path)
    return path.read_text(encoding="utf-8-sig", errors="replace").strip()
