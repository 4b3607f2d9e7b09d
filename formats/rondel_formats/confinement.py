"""Rendering the templates of a remote caller's flow in a subprocess, with limits on memory and time.

A short template can be very costly, such as one that prints a list which holds another list twice, forty
levels deep. Without the limits, that template would hang every worker that tried the turn.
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


class _RenderProcess:
    """The subprocess that renders templates, shared by all threads of this process.

    The subprocess is started when it is first needed, and exits when its standard input closes.
    """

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
                    # Keep Ctrl-C from killing the subprocess, which the calls in flight may still need while
                    # they finish.
                    start_new_session=True,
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


_helper = _RenderProcess()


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
    # macOS does not enforce this memory limit, so only the alarm below applies there.
    with suppress(ValueError, OSError):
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
