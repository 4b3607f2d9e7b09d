"""What a confined command may write, and what is hidden from it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts", "shm", "dri", "kfd")
_CACHES_OF_PROGRAMS = {
    "pip": ["{cache}/pip"],
    "uv": ["{cache}/uv"],
    "poetry": ["{cache}/pypoetry"],
    "npm": ["~/.npm", "{cache}/node"],
    "yarn": ["{cache}/yarn", "~/.yarn/berry"],
    "pnpm": ["{cache}/pnpm", "~/.local/share/pnpm/store"],
    "bun": ["~/.bun/install/cache"],
    "cargo": ["{cargo}/registry", "{cargo}/git"],
    "go": ["{cache}/go-build", "~/go/pkg"],
    "mvn": ["~/.m2/repository"],
    "ccache": ["{cache}/ccache"],
}
_CARGOS_LOCKS = (".package-cache", ".package-cache-mutate", ".global-cache")


@dataclass(frozen=True)
class Policy:
    """All paths are real: they lead through no symbolic link."""

    writable: list[Path]
    hidden: list[Path]
    """A hidden path stays hidden inside a writable one. A path that is named inside a hidden one is not."""
    readable: list[Path]


def usually_writable(env: Mapping[str, str]) -> Iterator[Path]:
    """Devices, and the caches of the package managers that are installed. A cache that is missing is made."""
    yield from (Path("/dev", name) for name in _DEVICES)
    yield from Path("/dev").glob("nvidia*")
    home = env.get("HOME", "")
    places = {
        "cache": env.get("XDG_CACHE_HOME") or f"{home}/.cache",
        "cargo": env.get("CARGO_HOME") or f"{home}/.cargo",
    }
    for program, written in _CACHES_OF_PROGRAMS.items():
        caches = [Path(each.replace("~", home, 1).format(**places)) for each in written]
        if os.path.isabs(home) and (caches[0].is_dir() or shutil.which(program, path=env.get("PATH"))):  # noqa: PTH117
            with suppress(OSError):
                yield from map(_made, caches)
                for lock in (Path(places["cargo"], name) for name in _CARGOS_LOCKS if program == "cargo"):
                    lock.open("a").close()
                    yield lock
    named = ("PIP_CACHE_DIR", "UV_CACHE_DIR", "npm_config_cache", "GOCACHE", "GOMODCACHE", "CCACHE_DIR")
    yield from (Path(env[name]) for name in named if env.get(name))


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder
