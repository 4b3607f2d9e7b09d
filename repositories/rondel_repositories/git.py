"""Running `git`, with no hook, and with none of the user's settings unless the repository is theirs."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rondel_core.errors import RondelError

_SETTINGS = (
    *("core.hooksPath=/dev/null", "core.fsmonitor=false", "core.splitIndex=false", "core.quotePath=false"),
    *("gc.auto=0", "maintenance.auto=false", "core.fsync=committed", "protocol.file.allow=always"),
)
_OUR_SETTINGS = ("core.excludesFile=/dev/null", "core.attributesFile=/dev/null", "core.safecrlf=false")
_OUR_ENV = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **dict.fromkeys(("GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME"), "Rondel"),
    **dict.fromkeys(("GIT_AUTHOR_EMAIL", "GIT_COMMITTER_EMAIL"), "rondel@localhost"),
}


class GitError(RondelError):
    code = "GIT_FAILED"


@dataclass(frozen=True)
class Git:
    folder: Path
    env: Mapping[str, str] = field(default_factory=dict)
    is_users: bool = False
    lock: int | None = None
    """The descriptor of a locked file. Git inherits it, so the lock lasts until git ends, even if the worker
    dies first.
    """

    def __call__(self, *arguments: str | Path, stdin: str = "", whole: bool = False) -> str:
        """Give what git printed. Unless `whole`, its last newline is left out."""
        settings, ours = (_SETTINGS, {}) if self.is_users else (_SETTINGS + _OUR_SETTINGS, _OUR_ENV)
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or (self.is_users and name.startswith("GIT_CONFIG"))
        }
        try:
            done = subprocess.run(
                ["git", *(part for each in settings for part in ("-c", each)), "-C", self.folder, *arguments],
                input=os.fsencode(stdin),
                capture_output=True,
                env={**inherited, "GIT_OPTIONAL_LOCKS": "0", **ours, **self.env},
                pass_fds=() if self.lock is None else (self.lock,),
                start_new_session=True,  # Ctrl-C is for the worker, which stops in good order.
            )
        except FileNotFoundError:
            raise GitError("Work on a repository needs the program `git`. Install it.") from None
        if done.returncode:
            raise GitError(
                f"`git {arguments[0]}` failed: {done.stderr.decode(errors='replace').strip()[-500:]}"
            )
        return os.fsdecode(done.stdout).removesuffix("" if whole else "\n")

    def paths(self, command: str, *arguments: str) -> list[str]:
        return self(command, "-z", *arguments).split("\0")[:-1]


def pathspecs(patterns: Sequence[str], prefix: str) -> list[str]:
    """Turn patterns into git pathspecs below `prefix`.

    As in `.gitignore`, a name with no slash matches at any depth, and a folder matches all that is in it.
    """
    specs = []
    for pattern in (each.rstrip("/") for each in patterns):
        rooted = pattern.removeprefix("./").lstrip("/") if "/" in pattern else f"**/{pattern}"
        specs += [f":(top,glob){escaped(prefix)}{rooted}{ending}" for ending in ("", "/**")]
    return specs


def escaped(path: str) -> str:
    return "".join(f"\\{each}" if each in "*?[\\" else each for each in path)
