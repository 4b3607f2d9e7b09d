"""The folders in which tries are made and measured: one for each candidate, and one for measuring.

A copy is reset for each use, which rewrites only the files that differ. It has a `.git` of its own, so
that a coding agent finds a repository there and can harm no other. Rondel never reads that one.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rondel_core import limits
from rondel_core.errors import StepError
from rondel_core.redaction import holds_secret, redact_content
from rondel_repositories.checkouts import Checkout
from rondel_repositories.clones import Clone, remove
from rondel_repositories.git import Git, GitError


class Copy:
    def __init__(self, clone: Clone, checkout: Checkout, name: str, owner: str) -> None:
        """`owner` identifies the try or the sample that will use this copy."""
        self._clone, self.checkout, self._name, self._owner = clone, checkout, name, owner
        self.top = clone.copies / name
        self.folder = self.top / checkout.prefix
        self._index, self._state = clone.copies / f"{name}.index", clone.copies / f"{name}.state"

    def place_of(self, path: Path) -> Path:
        """Map a path in the user's checkout to the same path in this copy. Other paths are returned
        as given.
        """
        real = path.resolve()
        if real.is_relative_to(self.checkout.top) and not real.is_relative_to(self.top.resolve()):
            return self.top / real.relative_to(self.checkout.top)
        return path

    def provide(
        self, commit: str, files: str | None = None, *, to_change: bool = False, afresh: bool = False
    ) -> None:
        """Make the copy hold the tree `files`, or by default the files of `commit`.

        `to_change` says that the caller will edit the copy. `afresh` forces a reset, which also removes the
        files that git ignores.
        """
        with self._git() as git:
            if afresh:
                self._state.unlink(missing_ok=True)
            owner, _, held = (self._state.read_text() if self._state.exists() else "").rpartition("\n")
            if (owner, held) != (self._owner, files or commit) or not self.top.is_dir():
                self._state.unlink(missing_ok=True)
                try:
                    self._reset(git, commit, files or commit, keep_ignored=owner == self._owner)
                except (GitError, OSError):  # The last try left something that cannot be cleaned in place.
                    remove(self.top)
                    self._index.unlink(missing_ok=True)
                    self._reset(git, commit, files or commit, keep_ignored=False)
            self._state.write_text(f"{self._owner}\n{'changing' if to_change else files or commit}")

    def snapshot(self) -> str:
        """Store the copy's files in the clone, and return the id of their tree."""
        with self._git() as git, self._without_links():
            changed = git.paths("ls-files", "--modified", "--others", "--exclude-standard")
            self._require_storable(changed)
            for path in changed:
                self._take_out_new_secrets(git, path)
                # Git misses an edit of the same size in the same second, unless the file's time is recent.
                with suppress(FileNotFoundError, NotADirectoryError):
                    os.utime(self.top / path, follow_symlinks=False)
            if changed:
                git("add", "--all")
            tree = git("write-tree")
            self._state.write_text(f"{self._owner}\n{tree}")
        return tree

    def _take_out_new_secrets(self, git: Git, path: str) -> None:
        """Redact the secrets that a try wrote into a file, so that none reaches a commit, a diff or the
        branch.

        A secret that the file held before is left, since the user put it there.
        """
        file = self.top / path
        if file.is_symlink() or not file.is_file():
            return
        if not holds_secret(text := os.fsdecode(file.read_bytes())):
            return
        before = ""
        with suppress(GitError):  # The file is new.
            before = git("cat-file", "blob", f":0:{path}")
        mode = file.stat().st_mode
        file.unlink()  # It may be a hard link to a file of the user's.
        file.write_bytes(os.fsencode(redact_content(text, unless_in=before)))
        file.chmod(mode)

    def _require_storable(self, changed: list[str]) -> None:
        sizes = {
            path: (self.top / path).lstat().st_size for path in changed if os.path.lexists(self.top / path)
        }
        if nested := next((path for path in changed if path.endswith("/")), None):
            raise StepError(
                f"It made `{nested}` a git repository, which a commit cannot hold.", code="BAD_TRY"
            )
        if sum(sizes.values()) > limits.TRY_BYTES:
            raise StepError(
                f"It wrote more than the limit of {limits.TRY_BYTES // limits.MEGABYTE} MB, most of it to "
                f"`{max(sizes, key=sizes.__getitem__)}`. If that is no part of the work, add it to .gitignore.",
                code="LIMIT_EXCEEDED",
            )

    def _reset(self, git: Git, commit: str, files: str, *, keep_ignored: bool) -> None:
        self.top.mkdir(exist_ok=True)
        with self._without_links():
            remove(self.top / ".git")
            git("read-tree", "--reset", "-u", files)
            git("clean", "-qffd" if keep_ignored else "-qffdx")
        own, shared = self.top / ".git", self._clone.git_dir
        Git(self.top, lock=git.lock)("init", "--quiet", "--template=", f"--object-format={_hash_of(commit)}")
        (own / "objects" / "info" / "alternates").write_bytes(os.fsencode(shared / "objects"))
        (own / "HEAD").write_text(f"{commit}\n")
        shutil.copy2(self._index, own / "index")
        shutil.copytree(shared / "info", own / "info")
        with suppress(FileNotFoundError):
            shutil.copy(shared / "shallow", own)

    @contextmanager
    def _without_links(self) -> Iterator[None]:
        """Remove the copy's links to the user's untracked paths, and put them back after the block.

        Git then neither commits a link, whatever `.gitignore` says, nor deletes files through one.
        """
        for link in (self.top / each for each in self.checkout.links):
            if not link.parent.resolve().is_relative_to(self.top.resolve()):
                continue  # A try replaced the link's parent folder with a link that leads out of the copy.
            link.unlink(missing_ok=True) if link.is_symlink() or not link.is_dir() else remove(link)
        yield
        for each in self.checkout.links:
            if (link := self.top / each).parent.resolve().is_relative_to(self.top.resolve()):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(Path(self.checkout.top, each))

    @contextmanager
    def _git(self) -> Iterator[Git]:
        if not self._clone.git_dir.is_dir():
            raise GitError(f"This run's private clone is gone from {self._clone.folder}. Start a new run.")
        with self._clone.locked(self._name) as lock:
            self._clone.copies.mkdir(exist_ok=True)
            # Any lock on the index is stale, since this process holds the copy's lock.
            Path(f"{self._index}.lock").unlink(missing_ok=True)
            places = {
                "GIT_DIR": self._clone.git_dir,
                "GIT_WORK_TREE": self.top,
                "GIT_INDEX_FILE": self._index,
            }
            yield Git(self.top, {name: str(path) for name, path in places.items()}, lock=lock)


def _hash_of(commit: str) -> str:
    return "sha1" if len(commit) == 40 else "sha256"
