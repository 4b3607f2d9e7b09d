"""Printing. Text from users and models never reaches a terminal with its control characters."""

from __future__ import annotations

import sys
from contextlib import suppress

from rondel_core.text import printable


def show(text: str) -> None:
    print(printable(text), flush=True)


def say(text: str) -> None:
    # A closed log pipe is no reason to stop a run.
    with suppress(BrokenPipeError):
        print(printable(text), file=sys.stderr, flush=True)
