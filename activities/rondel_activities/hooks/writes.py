"""A hook on the ways in which Python code changes files."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from rondel_core.functions import CURRENT

_WRITES = os.O_WRONLY | os.O_RDWR
# For each event: the positions of a path, and of the descriptor of the folder that it is relative to.
_CHANGES = {"open": (0, None), "os.remove": (0, 1), "os.rename": (1, 3), "shutil.rmtree": (0, 1)}


def audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _CHANGES or not (
        (invocation := CURRENT.get()) and invocation.write_guard and invocation.strand
    ):
        return
    path, folder = (None if position is None else arguments[position] for position in _CHANGES[event])
    is_a_read = event == "open" and not arguments[2] & _WRITES
    if not is_a_read and folder in (None, -1) and isinstance(path, str | bytes | os.PathLike):
        invocation.write_guard(Path(os.fsdecode(path)).resolve())
