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
"""How many bytes are kept from the end of a command's log."""
STDERR = 2


@dataclass(frozen=True)
class Printed:
    data: bytes = b""
    dropped: int = 0
    """How many bytes of earlier output were discarded before `data`."""

    @property
    def is_long(self) -> bool:
        return len(self.data) > TAIL_BYTES

    def tail(self) -> str:
        """The last `TAIL_BYTES` of the output, redacted, after a line that says how much was left out."""
        data = redact_content(self.data.decode(errors="replace")).encode()
        dropped = self.dropped + max(0, len(data) - TAIL_BYTES)
        notice = f"[{dropped:,} earlier bytes were left out]\n" if dropped else ""
        return notice + data[-TAIL_BYTES:].decode(errors="replace")


class PipeReader:
    """Reads a pipe to its end on a thread, and keeps the last `most` bytes.

    With `copy_to`, everything that is read is also written to that file descriptor.
    """

    def __init__(self, pipe: IO[bytes], most: int, copy_to: int | None = None) -> None:
        self._kept, self._dropped, self._most, self._copy_to = bytearray(), 0, most, copy_to
        self._copying = threading.Lock()
        self._thread = threading.Thread(target=self._read, args=(pipe,), daemon=True)
        self._thread.start()

    def printed(self) -> Printed:
        # Wait about two seconds at most, because a daemon that left the command's process group may hold the
        # pipe open. Taking the lock also waits for a write to `copy_to` that a slow reader is holding up.
        for _ in range(4):
            self._thread.join(0.5)
            with self._copying:
                pass
        return Printed(bytes(self._kept), self._dropped)

    def _read(self, pipe: IO[bytes]) -> None:
        # If nobody reads from `copy_to` any more, the write fails and the pipe is closed. The command then
        # sees a broken pipe, as it would without Rondel in between.
        with suppress(OSError), pipe:
            while block := os.read(pipe.fileno(), TAIL_BYTES):
                self._kept += block
                self._dropped += max(0, len(self._kept) - self._most)
                del self._kept[: -self._most]
                with self._copying:
                    while block and self._copy_to is not None:
                        block = block[os.write(self._copy_to, block) :]


def passing_through(stdout: int) -> tuple[int, int]:
    """The `stdout` and `stderr` arguments of `Popen` for a program whose output the user is watching.

    A terminal is given to the program directly, so Rondel keeps nothing that is printed there. Any other
    output goes through a pipe.
    """
    if os.isatty(stdout):
        own = stdout
    elif os.path.sameopenfile(stdout, STDERR):
        # Both streams go to the same file, so they share one pipe, which keeps their lines in order.
        return subprocess.PIPE, subprocess.STDOUT
    else:
        own = subprocess.PIPE
    return own, STDERR if os.isatty(STDERR) else subprocess.PIPE
