"""Paths that start with `~`."""

from __future__ import annotations

import os
from pathlib import Path


def expand_home(written: str | Path) -> Path:
    """A name such as `~$report.docx`, where no user has that name, stays as it is. `Path.expanduser` would raise."""
    return Path(os.path.expanduser(written))  # noqa: PTH111
