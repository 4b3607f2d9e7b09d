"""Making one tree of files the same as another, by rewriting only what differs."""

from __future__ import annotations

import os
import shutil
import stat
from pathlib import Path
from tempfile import TemporaryDirectory


def remove(path: Path) -> None:
    """Remove a file or a folder if it exists, even if it holds read-only folders. No link is followed."""
    if path.is_symlink() or not path.is_dir():
        if os.path.lexists(path):
            path.unlink()
        return
    with TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True) as bin:
        try:
            path.rename(Path(bin) / "removed")
        except PermissionError:  # Moving a folder to another parent needs the right to write in it.
            path.chmod(0o700)
            path.rename(Path(bin) / "removed")
        except FileNotFoundError:
            pass


def mirror(source: Path, target: Path) -> None:
    """Make `target` a private copy of `source`. Files keep their times, so a build sees them as they were."""
    wanted, found = source.lstat(), target.lstat() if os.path.lexists(target) else None
    if stat.S_ISDIR(wanted.st_mode):
        if not (found and stat.S_ISDIR(found.st_mode) and found.st_mode & stat.S_IWUSR):
            remove(target)
            target.mkdir(parents=True)
        names = {each.name for each in os.scandir(source)}
        for extra in [each for each in target.iterdir() if each.name not in names]:
            remove(extra)
        for name in names:
            mirror(source / name, target / name)
    elif not (found and _looks(found) == _looks(wanted)) and (source.is_symlink() or source.is_file()):
        remove(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target, follow_symlinks=False)


def _looks(found: os.stat_result) -> tuple[int, int, int]:
    return found.st_mode, found.st_size, found.st_mtime_ns
