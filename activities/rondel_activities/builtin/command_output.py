"""Collecting what a command prints."""

from __future__ import annotations

import os
import subprocess
import termios
import threading
import tty
from contextlib import ExitStack, suppress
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

    def latest(self) -> Printed:
        """The end of what has been read so far. This does not block."""
        return Printed(
            data := bytes(self._kept[-2 * TAIL_BYTES :]), self._dropped + len(self._kept) - len(data)
        )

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


def passing_through(stdout: int, held: ExitStack) -> tuple[tuple[int, int], list[IO[bytes] | None]]:
    """The `stdout` and `stderr` arguments of `Popen` for a program whose output the user is watching.

    Where the user has a terminal, the program gets a pseudo-terminal, so that it prints as it would there. The
    second result has the reading end of each, and None for a pipe. `held` closes the writing ends.
    """
    if not os.isatty(stdout) and os.path.sameopenfile(stdout, STDERR):
        # Both streams go to the same file, so they share one pipe, which keeps their lines in order.
        return (subprocess.PIPE, subprocess.STDOUT), [None, None]
    (out, reads_out), (err, reads_err) = (_stand_in_for(each, held) for each in (stdout, STDERR))
    return (out, err), [reads_out, reads_err]


def _stand_in_for(descriptor: int, held: ExitStack) -> tuple[int, IO[bytes] | None]:
    if not os.isatty(descriptor):
        return subprocess.PIPE, None
    reading, writing = os.openpty()
    held.callback(os.close, writing)
    tty.setraw(writing)  # The user's terminal turns newlines into what it needs.
    termios.tcsetwinsize(writing, termios.tcgetwinsize(descriptor))
    return writing, os.fdopen(reading, "rb")
