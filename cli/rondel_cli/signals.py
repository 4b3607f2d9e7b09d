"""Running a command's coroutine with a runner, and what signals do to it."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rondel_cli.output import EXIT_INTERRUPTED
from rondel_core import event_loop
from rondel_core.logs import log
from rondel_worker.runner import Runner

Result = TypeVar("Result")


def run_with(runner: Runner, work: Callable[[], Awaitable[Result]], *, gentle: bool = False) -> Result | None:
    """Run `work` on a new event loop, then close `runner`. Returns the result, or None after a signal.

    SIGTERM lets the calls in flight finish before the work is cancelled. So does the first Ctrl-C if
    `gentle`; otherwise Ctrl-C cancels the work at once, which closes those calls. A signal after the work has
    been cancelled exits on the spot, which loses nothing that was recorded.
    """

    async def main() -> Result | None:
        loop, job = asyncio.get_running_loop(), asyncio.ensure_future(work())
        draining: list[asyncio.Task[None]] = []

        def on_signal(patient: bool) -> None:
            if job.cancelling() or job.done():
                os._exit(EXIT_INTERRUPTED)
            if not patient or draining:
                job.cancel()
                return
            if gentle:
                log.warning("Finishing the calls in flight. Ctrl-C closes them now.")
            draining.append(asyncio.create_task(runner.drain()))
            draining[0].add_done_callback(lambda _: job.cancel())

        loop.add_signal_handler(signal.SIGINT, on_signal, gentle)
        loop.add_signal_handler(signal.SIGTERM, on_signal, True)
        try:
            await asyncio.wait([job])
            return None if job.cancelled() else job.result()
        finally:
            await runner.close()

    return event_loop.run(main())
