"""A worker may be started at any moment, so also while a shared server is restarting."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from rondel_core.errors import UnavailableError, WrongSettingError
from rondel_core.logs import log

if TYPE_CHECKING:
    from rondel_worker.runner import Session

Result = TypeVar("Result")
_USUAL_PATIENCE_SECONDS = 120


async def once_servers_answer(session: Session, start: Callable[[], Awaitable[Result]]) -> Result:
    """A wrong port looks like an outage, so the cause is logged at once and the wait has an end."""
    patience = session.settings.number("RONDEL_START_SECONDS", _USUAL_PATIENCE_SECONDS)
    give_up, told = time.monotonic() + patience, None
    while True:
        try:
            return await start()
        except UnavailableError as error:
            passing = error.code == "TEMPORAL_UNAVAILABLE" or session.store.will_recover_from(error)
            if not passing or isinstance(error, WrongSettingError) or time.monotonic() >= give_up:
                raise
            if error.code != told:
                log.warning(f"{error.message} Trying again for up to {patience:g} s.")
            told = error.code
        await asyncio.sleep(0.5)
