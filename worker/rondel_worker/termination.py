"""Running callbacks just before SIGTERM ends a program that has no SIGTERM handler of its own."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from weakref import WeakMethod

_LAST_WORD_SECONDS = 2
_last_words: list[tuple[int, WeakMethod[Callable[[], None]]]] = []


def watch_for_sigterm() -> None:
    """Install the SIGTERM handler that runs the callbacks, unless the program has a handler of its own.

    Does nothing outside the main thread, because Python lets only the main thread set a handler.
    """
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
        # A forked child inherits the list, but must not run its parent's callbacks.
        if pid == os.getpid() and (method := reference()):
            # Run the callback on a thread, with a time limit, because the code that the signal interrupted
            # may hold a lock that the callback needs.
            speaking = threading.Thread(target=method, daemon=True)
            speaking.start()
            speaking.join(_LAST_WORD_SECONDS)
    signal.raise_signal(signal.SIGTERM)
