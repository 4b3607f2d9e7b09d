"""A worker's background duties, such as renewing its lease and sending notifications.

If a duty raises, the error is logged and shown in the health check, and the duty runs again.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from rondel_core.errors import UnavailableError
from rondel_core.logs import log

_SHOWN_SECONDS = 30
_LOGGED_EVERY_SECONDS = 30


class Duties:
    def __init__(self) -> None:
        self.tasks: list[asyncio.Task[None]] = []
        self._failed: dict[str, tuple[float, str]] = {}
        self._logged_at: dict[str, float] = {}

    def repeat(self, name: str, do_once: Callable[[], Awaitable[object]], seconds: float) -> None:
        async def for_ever() -> None:
            while True:
                await asyncio.sleep(seconds)
                with self.guarding(name):
                    await do_once()

        self.tasks.append(asyncio.create_task(for_ever()))

    @contextmanager
    def guarding(self, name: str) -> Iterator[None]:
        """Catch any error from one round of the duty `name`, and record it for the log and the health check.

        An outage of the store or Temporal is not recorded as the duty's failure, because the health check
        reports outages separately. This may be used on any thread.
        """
        try:
            yield
        except UnavailableError as error:
            log.debug("a duty must wait", duty=name, reason=error.message)
        except Exception as error:
            self._failed[name] = (now := time.monotonic(), type(error).__name__)
            if now > self._logged_at.get(name, -_LOGGED_EVERY_SECONDS) + _LOGGED_EVERY_SECONDS:
                self._logged_at[name] = now
                log.error("a duty raised, and will be tried again", duty=name, exc_info=True)

    def troubles(self) -> list[str]:
        since = time.monotonic() - _SHOWN_SECONDS
        failed = dict(self._failed).items()
        return [
            f"Its {name} raised {error}. The log says more." for name, (at, error) in failed if at > since
        ]
