"""Errors in a remote caller's words."""

from __future__ import annotations

from collections.abc import Callable

from rondel_core.errors import Remedy, RondelError, RunNotFoundError


def worded(error: RondelError, name_of: Callable[[Remedy], str]) -> str:
    """`name_of` gives the front end's name for a remedy's operation. Where the store is, is not the caller's business."""
    cause = "No run has that id." if isinstance(error, RunNotFoundError) else error.cause
    return f"{cause} {error.remedy.naming(name_of(error.remedy))}" if error.remedy else cause
