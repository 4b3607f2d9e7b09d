"""Rendering the templates of a flow that someone else sent, in a process with limits of its own.

Printing a list that holds itself twice, forty deep, would otherwise hang each worker that tried the turn.
"""

from __future__ import annotations

import json
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from rondel_core import limits
from rondel_core.errors import StepError
from rondel_core.languages.templates import CONFINED, render_here

_MEMORY_BYTES = 1024 * limits.MEGABYTE
_SECONDS = 5


class _Helper:
    """One for the process, started when first needed. It ends when its input closes."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def render(self, kind: str, source: str, variables: Mapping[str, Any]) -> Any:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # Out of Ctrl-C's reach, for the calls that are let finish.
                )
            assert self._process.stdin and self._process.stdout
            with suppress(BrokenPipeError):
                self._process.stdin.write(json.dumps([kind, source, dict(variables)]).encode() + b"\n")
                self._process.stdin.flush()
            if not (line := self._process.stdout.readline()).endswith(b"\n"):
                self._process.communicate()
                raise _too_much()
        value, error = json.loads(line)
        if error:
            raise StepError(error[0], code=error[1])
        return value


_helper = _Helper()


@contextmanager
def confined_templates(wanted: bool = True) -> Iterator[None]:
    before = CONFINED.set(_helper.render if wanted else None)
    try:
        yield
    finally:
        CONFINED.reset(before)


def _too_much() -> StepError:
    return StepError(
        f"A template needs more than {_MEMORY_BYTES // limits.MEGABYTE} MB or {_SECONDS} s, or gives more than "
        f"{limits.VALUE_BYTES // limits.MEGABYTE} MB. Make it smaller.",
        code="LIMIT_EXCEEDED",
    )


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # macOS has no such limit, and relies on the alarm.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    for line in sys.stdin.buffer:
        signal.alarm(_SECONDS)
        try:
            answer = json.dumps([render_here(*json.loads(line)), None], ensure_ascii=False)
            if len(answer) > limits.VALUE_BYTES:
                raise _too_much()
        except StepError as error:
            answer = json.dumps([None, [error.message, error.code]])
        signal.alarm(0)
        sys.stdout.buffer.write(answer.encode(errors="surrogatepass") + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
