"""Collecting what a command prints."""

from __future__ import annotations

import os
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from rondel_core.redaction import redact_content

TAIL_BYTES = 64 * 1024
"""How much of a log is kept."""
STDERR = 2


@dataclass(frozen=True)
class Printed:
    data: bytes = b""
    dropped: int = 0
    """How many bytes came before these."""

    @property
    def is_long(self) -> bool:
        return len(self.data) > TAIL_BYTES

    def tail(self) -> str:
        """The end of it, after a line that says how much came before."""
        data = redact_content(self.data.decode(errors="replace")).encode()
        dropped = self.dropped + max(0, len(data) - TAIL_BYTES)
        notice = f"[{dropped:,} earlier bytes were left out]\n" if dropped else ""
        return notice + data[-TAIL_BYTES:].decode(errors="replace")


class PipeReader:
    """Reads a pipe to its end, and keeps the last of it. With `copy_to`, it passes everything on to that file too."""

    def __init__(self, pipe: IO[bytes], most: int, copy_to: int | None = None) -> None:
        self._kept, self._dropped, self._most, self._copy_to = bytearray(), 0, most, copy_to
        self._copying = threading.Lock()
        self._thread = threading.Thread(target=self._read, args=(pipe,), daemon=True)
        self._thread.start()

    def printed(self) -> Printed:
        # A daemon that left the group may hold the pipe open. A slow reader of the copy is waited for.
        for _ in range(4):
            self._thread.join(0.5)
            with self._copying:
                pass
        return Printed(bytes(self._kept), self._dropped)

    def _read(self, pipe: IO[bytes]) -> None:
        # If the copy's reader is gone, closing the pipe tells the command so.
        with suppress(OSError), pipe:
            while block := os.read(pipe.fileno(), TAIL_BYTES):
                self._kept += block
                self._dropped += max(0, len(self._kept) - self._most)
                del self._kept[: -self._most]
                with self._copying:
                    while block and self._copy_to is not None:
                        block = block[os.write(self._copy_to, block) :]


def passing_through(stdout: int) -> tuple[int, int]:
    """What a user's program gets as its two outputs. A terminal is handed over as it is, so nothing of it is kept."""
    if os.isatty(stdout):
        own = stdout
    elif os.path.sameopenfile(stdout, STDERR):  # One pipe keeps their lines in order.
        return subprocess.PIPE, subprocess.STDOUT
    else:
        own = subprocess.PIPE
    return own, STDERR if os.isatty(STDERR) else subprocess.PIPE
