"""A last word before SIGTERM ends a program that has no handler of its own for it."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from weakref import WeakMethod

_LAST_WORD_SECONDS = 2
_last_words: list[tuple[int, WeakMethod[Callable[[], None]]]] = []


def watch_for_sigterm() -> None:
    """Only the main thread may set a handler."""
    if (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    ):
        signal.signal(signal.SIGTERM, _on_sigterm)


def before_sigterm(method: Callable[[], None]) -> None:
    _last_words[:] = [*(each for each in _last_words if each[1]()), (os.getpid(), WeakMethod(method))]


def _on_sigterm(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for pid, reference in _last_words:
        if pid == os.getpid() and (method := reference()):  # A forked child inherits the list.
            # On a thread, since the interrupted code may hold the lock that it needs.
            speaking = threading.Thread(target=method, daemon=True)
            speaking.start()
            speaking.join(_LAST_WORD_SECONDS)
    signal.raise_signal(signal.SIGTERM)
