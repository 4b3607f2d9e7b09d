"""Printing. Text from users and models never reaches a terminal with its control characters."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from rondel_core.text import printable


def show(text: str) -> None:
    print(printable(text), flush=True)


def say(text: str) -> None:
    # A closed log pipe is no reason to stop a run.
    with until_reader_leaves(sys.stderr):
        print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def until_reader_leaves(stream: TextIO | None = None) -> Iterator[None]:
    """Ignore a broken pipe inside the block, and throw away all later output to the stream.

    A reader such as `head` closes its pipe once it has read enough, which is not an error. The stream is
    standard output by default.
    """
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), (stream or sys.stdout).fileno())
