"""A submission's values, which may be a whole folder of files."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile

from rondel_core import limits
from rondel_core.messages.refs import UnsavedValues


class SpooledValues(UnsavedValues):
    """Unsaved values that move from memory to a temporary file once they exceed a few megabytes."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(4 * limits.MEGABYTE)  # noqa: SIM115
        self._places: dict[str, tuple[int, int]] = {}
        weakref.finalize(self, self._file.close)

    def __setitem__(self, key: str, body: str) -> None:
        if key not in self._places:
            self._places[key] = self._file.seek(0, os.SEEK_END), self._file.write(body.encode())

    def __getitem__(self, key: str) -> str:
        start, length = self._places[key]
        self._file.seek(start)
        return self._file.read(length).decode()

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
