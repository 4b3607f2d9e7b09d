"""The folders in which steps work: one for a flow, one for each candidate of an `optimize`, and one for measuring.

A copy is reset for each use, which rewrites only the files that differ. It has a `.git` of its own, so
that a coding agent finds a repository there and can harm no other. Rondel never reads that one.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from rondel_core import limits
from rondel_core.errors import StepError
from rondel_core.redaction import holds_secret, redact_content
from rondel_repositories import links
from rondel_repositories.checkouts import Checkout
from rondel_repositories.clones import NEVER_COMMITTED, Clone
from rondel_repositories.git import Git, GitError, escaped
from rondel_repositories.mirroring import mirror, remove
from rondel_repositories.setup_inputs import Prepared, digest_of_manifests, digest_of_sources, noting_reads


class Copy:
    def __init__(
        self, clone: Clone, checkout: Checkout, name: str, owner: str, *, shares_links: bool
    ) -> None:
        """`owner` identifies the item, try or sample that will use this copy.

        Unless it `shares_links`, which only a sandbox makes safe, it gets its own copies of the borrowed paths.
        """
        self.clone, self.checkout, self._name, self._owner = clone, checkout, name, owner
        self.shares_links = shares_links
        self.top = clone.copies / name
        self.folder = self.top / checkout.prefix
        self._index, self._state = self._beside("index"), self._beside("state")
        self._touched = self._beside("touched")
        """Exists if a model has had a free hand here, and so may have changed files that git ignores."""
        self._stash, self._stashed = self._beside("prepared"), self._beside("prepared.json")
        """What `setup` left, and the record of its run."""
        self.shadows, self.scratch_home = self._beside("links"), self._beside("home")

    def _beside(self, what: str) -> Path:
        return self.clone.copies / f"{self._name}.{what}"

    def place_of(self, path: Path) -> Path:
        """Map a path in the user's checkout to the same path in this copy. Other paths are returned
        as given.
        """
        real = path.resolve()
        if real.is_relative_to(self.checkout.top) and not real.is_relative_to(self.top.resolve()):
            return self.top / real.relative_to(self.checkout.top)
        return path

    def provide(
        self,
        commit: str,
        files: str | None = None,
        *,
        to_change: bool = False,
        afresh: bool = False,
        for_model: bool = False,
    ) -> None:
        """Make the copy hold the tree `files`, or by default the files of `commit`.

        `to_change` says that the caller may edit the copy. `afresh` forces a reset of the files that git ignores
        too. So does the first use after a model's edits that is not itself `for_model`, so that a check sees
        only what will be committed.
        """
        with self._git() as git:
            if afresh or (self._touched.exists() and not for_model):
                self._state.unlink(missing_ok=True)
                self._touched.unlink(missing_ok=True)
            owner, _, held = (self._state.read_text() if self._state.exists() else "").rpartition("\n")
            if (owner, held) != (self._owner, files or commit) or not self.top.is_dir():
                self._state.unlink(missing_ok=True)
                try:
                    self._reset(
                        git, commit, files or commit, keep_ignored=bool(held) and owner == self._owner
                    )
                except (GitError, OSError):  # The last step left something that cannot be cleaned in place.
                    remove(self.top)
                    self._index.unlink(missing_ok=True)
                    self._reset(git, commit, files or commit, keep_ignored=False)
            if for_model and to_change:
                self._touched.touch()
            self._state.write_text(f"{self._owner}\n{'changing' if to_change else files or commit}")

    def prepare(
        self, setup: str, run_setup: Callable[[], None], commit: str, files: str | None, *, for_model: bool
    ) -> None:
        """Run `setup` in a copy that has just been provided, unless what it left is still up to date.

        The untracked files that it leaves are kept aside, and each later reset puts them back. `for_model` only
        looks at the manifests, so that a model's every command does not wait for a new build.
        """
        with self._git() as git:
            known, manifests = Prepared.load(self._stashed), digest_of_manifests(git, setup)
            if known.manifests == manifests and (
                for_model or known.sources == digest_of_sources(git, known.read)
            ):
                return
            state = self._state.read_text()
            for stale in (self._state, self._stashed, self._stash, self._index):
                remove(stale)
            for each in list(self.top.iterdir()):
                remove(each)
            self._reset(git, commit, files or commit, keep_ignored=False)
            with noting_reads(git, self.top, self._beside("probe")) as read:
                run_setup()
            others = (path.rstrip("/") for path in git.paths("ls-files", "--others", "--directory"))
            left = [path for path in others if not _is_among(path, self.checkout.borrowed)]
            for path in left:
                mirror(self.top / path, self._stash / path)
            Prepared(manifests, read, digest_of_sources(git, read), left).save(self._stashed)
            self._reset(git, commit, files or commit, keep_ignored=False)
            self._state.write_text(state)

    def snapshot(self, *, is_last: bool = True) -> str:
        """Store the copy's files in the clone, and return the id of their tree. With `is_last`, no edit follows."""
        with self._git() as git:
            kept_out = [*self.checkout.borrowed, *self._left_by_setup()]
            listed = git.paths(
                "ls-files", "--modified", "--others", "--exclude-standard", *_excluding(self._left_by_setup())
            )
            changed = [path for path in dict.fromkeys(listed) if not _is_among(path, kept_out)]
            self._require_storable(changed)
            for path in (each for each in changed if links.is_inside(self.top / each, self.top)):
                self._take_out_new_secrets(git, path)
                # Git misses an edit of the same size in the same second, unless the file's time is recent.
                with suppress(FileNotFoundError, NotADirectoryError):
                    os.utime(self.top / path, follow_symlinks=False)
            if changed:
                gone = {path for path in changed if not _is_a_file_in(self.top, path)}
                for flags, paths in (
                    (("--force-remove",), gone),
                    (("--add", "--replace"), [each for each in changed if each not in gone]),
                ):
                    if paths:
                        git("update-index", *flags, "-z", "--stdin", stdin="\0".join(paths))
            tree = git("write-tree")
            if is_last:
                self._state.write_text(f"{self._owner}\n{tree}")
        return tree

    def ignored_files(self) -> list[str]:
        """What steps have left here that git ignores, and so is in no snapshot. A folder is named as a whole."""
        with self._git() as git:
            found = git.paths(
                "ls-files",
                "--others",
                "--ignored",
                "--exclude-standard",
                "--directory",
                "--no-empty-directory",
            )
        not_ours = [*self.checkout.borrowed, *self._left_by_setup()]
        return [path for path in found if not (_is_among(path, not_ours) or path.endswith(NEVER_COMMITTED))]

    def take_from(self, tree: str, paths: Sequence[str]) -> None:
        """Make these paths as they are in `tree`. Those that it lacks are removed. Call `snapshot` afterwards."""
        with self._git() as git:
            self._state.write_text(f"{self._owner}\nchanging")
            there = set(git.paths("ls-tree", "-r", "--name-only", tree))
            for path in (self.top / each for each in paths if each not in there):
                if links.is_inside(path, self.top):
                    remove(path)
            if wanted := [f":(literal){path}" for path in paths if path in there]:
                from_stdin = ("--pathspec-from-file=-", "--pathspec-file-nul")
                git("restore", f"--source={tree}", "--worktree", *from_stdin, stdin="\0".join(wanted))

    def _left_by_setup(self) -> list[str]:
        return Prepared.load(self._stashed).left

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
        prepared, checkout = self._left_by_setup(), self.checkout
        if self.shares_links:
            links.take_back(checkout, self.top)
        remove(self.top / ".git")
        git("read-tree", "--reset", "-u", files)
        git("clean", "-qffd" if keep_ignored else "-qffdx", *_excluding([*prepared, *checkout.links]))
        for path in (
            each for each in prepared if not keep_ignored and links.is_inside(self.top / each, self.top)
        ):
            mirror(self._stash / path, self.top / path)
        if self.shares_links:
            links.take_back(checkout, self.top)  # Git has just put a submodule's folder, or a pointer, there.
        links.lend(checkout, self.top, self.shadows, shares=self.shares_links)
        own, shared, its_git = self.top / ".git", self.clone.git_dir, Git(self.top, lock=git.lock)
        its_git("init", "--quiet", "--template=", f"--object-format={_hash_of(commit)}")
        (own / "objects" / "info" / "alternates").write_bytes(os.fsencode(shared / "objects"))
        (own / "HEAD").write_text(f"{commit}\n")
        shutil.copy2(self._index, own / "index")
        shutil.copytree(shared / "info", own / "info")
        with (own / "info" / "exclude").open("ab") as exclude:
            exclude.write(os.fsencode("".join(f"/{escaped(path)}\n" for path in prepared)))
        with suppress(FileNotFoundError):
            shutil.copy(shared / "shallow", own)
        if checkout.large_files:
            its_git("update-index", "--skip-worktree", "-z", "--stdin", stdin="\0".join(checkout.large_files))

    @contextmanager
    def _git(self) -> Iterator[Git]:
        if not self.clone.git_dir.is_dir():
            raise GitError(f"This run's private clone is gone from {self.clone.folder}. Start a new run.")
        with self.clone.locked(self._name) as lock:
            self.clone.copies.mkdir(exist_ok=True)
            # Any lock on the index is stale, since this process holds the copy's lock.
            Path(f"{self._index}.lock").unlink(missing_ok=True)
            places = {
                "GIT_DIR": self.clone.git_dir,
                "GIT_WORK_TREE": self.top,
                "GIT_INDEX_FILE": self._index,
            }
            yield Git(self.top, {name: str(path) for name, path in places.items()}, lock=lock)


def _excluding(paths: Sequence[str]) -> list[str]:
    return [f"--exclude=/{escaped(path)}" for path in paths]


def _is_among(path: str, others: Sequence[str]) -> bool:
    return not {str(each) for each in (PurePosixPath(path), *PurePosixPath(path).parents)}.isdisjoint(others)


def _is_a_file_in(top: Path, path: str) -> bool:
    """Whether git can store the path: it is a file or a symbolic link, and no folder above it is a link."""
    file = top / path
    return (file.is_symlink() or file.is_file()) and file.parent.resolve() == (top.resolve() / path).parent


def _hash_of(commit: str) -> str:
    return "sha1" if len(commit) == 40 else "sha256"
