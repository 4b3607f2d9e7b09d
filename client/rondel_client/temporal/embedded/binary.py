"""Finding the `temporal` program."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

from platformdirs import user_cache_path

from rondel_client.temporal.embedded.supervisor import locked
from rondel_core.config.settings import Settings
from rondel_core.errors import InputError, UnavailableError
from rondel_core.home_paths import expand_home

_DOWNLOADER = "rondel_client.temporal.embedded.download"
_BY_HAND = "Install Temporal's CLI on PATH, or name it in RONDEL_TEMPORAL_BIN."


def installed_binary(settings: Settings) -> Path | None:
    if named := settings.get("RONDEL_TEMPORAL_BIN"):
        if (found := shutil.which(expand_home(named))) is None:
            raise InputError(
                f"RONDEL_TEMPORAL_BIN is {named}, which is not a program. Fix or unset it.",
                code="BAD_SETTING",
            )
        return Path(found).absolute()
    if found := shutil.which("temporal", path=settings.get("PATH")):
        return Path(found).absolute()
    return _cached() if os.access(_cached(), os.X_OK) else None


def find_or_fetch_binary(settings: Settings) -> Path:
    if found := installed_binary(settings):
        return found
    target = _cached()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with locked(target.with_name("download.lock")):
            if not os.access(target, os.X_OK):
                command = [sys.executable, "-P", "-m", _DOWNLOADER, str(target)]
                reasons = subprocess.run(
                    command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
                ).stdout
                if not target.exists():
                    raise OSError("; ".join(reasons.splitlines()))
    except OSError as error:
        raise UnavailableError(
            f"Temporal's server could not be fetched ({error}). {_BY_HAND}", code="NO_TEMPORAL"
        ) from None
    return target


def _cached() -> Path:
    # The program is cached outside RONDEL_HOME. Otherwise a home folder that was copied from elsewhere, or
    # named by a .env file, could supply a program for Rondel to run.
    return user_cache_path("rondel") / "temporal-1.7" / "temporal"
