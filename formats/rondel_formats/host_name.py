"""This machine's name, as runs that touch its files know it.

A laptop's name changes with its network. So the first one is kept in the home, and stays in use.
"""

from __future__ import annotations

import hashlib
import platform
from contextlib import suppress
from pathlib import Path

from rondel_core.config.settings import Settings
from rondel_core.private_files import make_private


def first_host_name(home: Path) -> str:
    with suppress(OSError):
        return _file_in(home).read_text().strip() or platform.node()
    return platform.node()


def keep_host_name(settings: Settings) -> None:
    with suppress(OSError):  # It is there already, or the home cannot be written.
        settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _file_in(settings.home).open("x") as file:
            file.write(settings.host)
        make_private(_file_in(settings.home))


def _file_in(home: Path) -> Path:
    """One for each machine, where the system can tell them apart, since several may mount one home."""
    with suppress(OSError):
        return home / f"host-{hashlib.sha256(Path('/etc/machine-id').read_bytes()).hexdigest()[:8]}"
    return home / "host"
