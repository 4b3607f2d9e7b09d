"""Making the files that Rondel stores accessible only to their owner.

Rondel's home may be a folder that the user made, with other things in it. So the home's own permissions are
left alone, and each file and folder that Rondel puts there is made private.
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
    """Remove the group's and others' access. Does nothing if the path is missing or cannot be changed."""
    with suppress(OSError):
        if not is_private(path):
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~_RIGHTS_OF_OTHERS)


def private_folder(path: Path) -> Path:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    make_private(path)
    return path


def private_secret(path: Path, new: str) -> str:
    """The secret stored in this file. If there is no such file, `new` is stored and returned.

    A file that is open to other users, or belongs to another user, is replaced: others may know the secret,
    or the file came with a cloned folder. If two processes start together, both get the secret that was
    written first.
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
