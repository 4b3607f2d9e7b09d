"""A stable name for this machine, which ties a run that uses local files to the machine that has them.

A laptop's host name changes with its network. So the first name is saved in Rondel's home folder, and is used
from then on.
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
    with suppress(OSError):  # The name is saved already, or the home folder cannot be written.
        settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _file_in(settings.home).open("x") as file:
            file.write(settings.host)
        make_private(_file_in(settings.home))


def _file_in(home: Path) -> Path:
    """The file in `home` that holds this machine's saved name.

    Several machines may mount the same home folder, so each has its own file where `/etc/machine-id` exists.
    """
    with suppress(OSError):
        return home / f"host-{hashlib.sha256(Path('/etc/machine-id').read_bytes()).hexdigest()[:8]}"
    return home / "host"
