"""The event loop of Rondel's own processes and threads.

It is uvloop, since a streamed reply wakes the loop once for each token, and asyncio's own loop takes twice the CPU for that.
"""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

Result = TypeVar("Result")

new_loop = uvloop.new_event_loop


def run(work: Coroutine[Any, Any, Result]) -> Result:
    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(work)
