"""Uvicorn, for a process that it does not own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import uvicorn
from starlette.types import ASGIApp


class GuestServer(uvicorn.Server):
    """It leaves signals and logging to the process, which lets calls in flight finish before it stops."""

    @classmethod
    def of(cls, app: ASGIApp, **options: Any) -> Self:
        quiet: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False}
        return cls(uvicorn.Config(app, interface="asgi3", lifespan="off", ws="none", **quiet, **options))

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
