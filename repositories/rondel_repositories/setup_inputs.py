"""Knowing when `setup` has to run again: when a manifest has changed, or any other tracked file that it read.

A `setup` such as `pip install .`, or `npm ci` with a `prepare` script, copies or builds the project's own code.
A check would then test that old build. The files' times of access show which ones it read.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath

from rondel_repositories.git import Git, pathspecs

_MANIFESTS = (
    *(
        "package.json",
        "package-lock.json",
        "npm-shrinkwrap.json",
        "pnpm-lock.yaml",
        "pnpm-workspace.yaml",
        "*.lock",
    ),
    *("pyproject.toml", "setup.py", "setup.cfg", "requirements*.txt", "Pipfile", "environment.yml"),
    *(
        "Cargo.toml",
        "go.mod",
        "go.sum",
        "CMakeLists.txt",
        "CMakePresets.json",
        "meson.build",
        "conanfile.*",
        "vcpkg.json",
    ),
    *("Gemfile", "composer.json", "pom.xml", "build.gradle*", "mix.exs", "*.csproj"),
)


@dataclass
class Prepared:
    """The record of one run of `setup`."""

    manifests: str = ""
    """A digest of the command and the manifests."""
    read: list[str] = field(default_factory=list)
    sources: str = ""
    """A digest of the files that it `read`, and of those beside them."""
    left: list[str] = field(default_factory=list)
    """The untracked paths that it made."""

    @classmethod
    def load(cls, file: Path) -> Prepared:
        return cls(**json.loads(file.read_text())) if file.exists() else cls()

    def save(self, file: Path) -> None:
        (draft := file.with_suffix(".unfinished")).write_text(json.dumps(asdict(self)))
        draft.replace(file)


def digest_of_manifests(git: Git, setup: str) -> str:
    return _digest([setup, git("ls-files", "--stage", "--", *pathspecs(_MANIFESTS, ""))])


def digest_of_sources(git: Git, read: list[str]) -> str:
    """A new file in a folder of sources counts too, since a build would have taken it in."""
    named, folders = set(read), {PurePosixPath(path).parent for path in read} - {PurePosixPath()}
    entries = ((entry, entry.partition("\t")[2]) for entry in git.paths("ls-files", "--stage"))
    return _digest(
        [entry for entry, path in entries if path in named or PurePosixPath(path).parent in folders]
    )


@contextmanager
def noting_reads(git: Git, top: Path, probe: Path) -> Iterator[list[str]]:
    """Yield a list that, after the block, has the tracked files other than manifests that were read in it.

    The files must have just been written. If the file system keeps no times of access, all count as read.
    """
    read: list[str] = []
    probe.write_text("probe")
    os.utime(probe, (1, 2))
    probe.read_text()
    yield read
    manifests, is_known = set(git.paths("ls-files", "--", *pathspecs(_MANIFESTS, ""))), _was_read(probe)
    read += [
        path
        for path in git.paths("ls-files")
        if path not in manifests and (not is_known or _was_read(top / path))
    ]


def _was_read(file: Path) -> bool:
    with suppress(OSError):
        return (found := file.lstat()).st_atime_ns > found.st_mtime_ns
    return True


def _digest(parts: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(parts))).hexdigest()
