"""Crashing your own function at a chosen call, and skipping its sleeps, in a test."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from rondel_core.rehearsal import REHEARSAL, Crash


@contextmanager
def crash_at(call: int | str, *, recorded: bool = True) -> Iterator[None]:
    """Inside this block, a function that this process runs loses its pass once, and starts again from its top.

    `call` is the name of a marked function, or a number that counts the calls of models and of marked functions
    from 1. The crash comes just after that call. With `recorded=False`, the call's result is lost too, so the
    call is made again. Raises `AssertionError` if the block ends and there was no such call.
    """
    REHEARSAL.crashes.append(crash := Crash(call, recorded))
    try:
        yield
    finally:
        REHEARSAL.crashes.remove(crash)
    if not crash.happened:
        raise AssertionError(
            f"There was no crash, since no function in this process got to the call {call!r}."
        )


@contextmanager
def skip_sleeps() -> Iterator[list[float]]:
    """Inside this block, each sleep that begins in this process ends at once. Yields the list of their seconds."""
    before, REHEARSAL.skipped_sleeps = REHEARSAL.skipped_sleeps, []
    try:
        yield REHEARSAL.skipped_sleeps
    finally:
        REHEARSAL.skipped_sleeps = before
