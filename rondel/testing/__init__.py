"""A scripted model on loopback, and pytest fixtures for testing your own flows.

The fixtures `scripted_model` and `rondel_client` are there in any pytest run once Rondel is installed.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rondel.testing._rehearsing import crash_at, skip_sleeps
    from rondel.testing._script import Reply, Request
    from rondel.testing._server import ScriptedModel

__all__ = ["Reply", "Request", "ScriptedModel", "crash_at", "skip_sleeps"]


def __getattr__(name: str) -> Any:
    # pytest imports this package in every project that has Rondel installed, so it loads nothing early.
    if name in __all__:
        return getattr(
            import_module(f"rondel.testing.{'_rehearsing' if name.islower() else '_server'}"), name
        )
    raise AttributeError(f"module 'rondel.testing' has no attribute {name!r}")
