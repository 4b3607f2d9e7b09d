"""Wording errors for HTTP and MCP callers, who use routes or tools and not the `rondel` command."""

from __future__ import annotations

from collections.abc import Callable

from rondel_core.errors import Remedy, RondelError, RunNotFoundError


def worded(error: RondelError, name_of: Callable[[Remedy], str]) -> str:
    """Return an error's message for an HTTP or MCP caller.

    `name_of` gives the route or tool for the operation that the error suggests. The message for an unknown
    run is replaced, because the original tells where the store is.
    """
    cause = "No run has that id." if isinstance(error, RunNotFoundError) else error.cause
    return f"{cause} {error.remedy.naming(name_of(error.remedy))}" if error.remedy else cause
