"""Finding the files in a folder that were written between two moments, by their times of change."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from rondel_repositories.git import Git, GitError

_NOT_THE_USERS = {".git", ".venv", "venv", "node_modules", "__pycache__", ".cache", ".pytest_cache"}
_MOST_FILES = 100_000


def tracked_files_changed(folder: Path, began: float, ended: float) -> list[Path]:
    """Among the files that git tracks in the repository around `folder`. Empty if there is no repository."""
    try:
        top = Path(Git(folder, is_users=True)("rev-parse", "--show-toplevel"))
        tracked = Git(top, is_users=True).paths("ls-files")
    except GitError:
        return []
    return [top / each for each in tracked if began <= _changed_at(top / each) <= ended]


def files_written(folder: Path, began: float, ended: float) -> list[Path]:
    return [file for file in islice(_files_in(folder), _MOST_FILES) if began <= _changed_at(file) <= ended]


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [each for each in folders if each not in _NOT_THE_USERS]
        yield from (Path(parent, each) for each in files)


def _changed_at(file: Path) -> float:
    """When a file last changed. For one that is gone: when the nearest folder above it did."""
    for place in (file, *file.parents):
        with suppress(OSError):
            return place.lstat().st_ctime
    return 0
