"""The private clone of a run, or of one `optimize` loop, which holds the files that each step left.

Only the result's branch is written back to the user's repository.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from rondel_core.private_files import private_folder
from rondel_repositories.checkouts import Checkout
from rondel_repositories.git import Git, GitError, escaped, pathspecs
from rondel_repositories.mirroring import remove

NEVER_COMMITTED = ("__pycache__/", ".pytest_cache/", ".mypy_cache/", ".ruff_cache/", ".hypothesis/")
_FETCH = (
    *("fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--recurse-submodules=no"),
    "--upload-pack=git -c uploadpack.allowAnySHA1InWant=true upload-pack",
)


def folder_of_run(home: Path, run_id: str, stamp: str) -> Path:
    return home / "repositories" / _short(f"{run_id} {stamp}")


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class Clone:
    def __init__(self, home: Path, run_id: str, stamp: str, loop: str = "", *, name: str = "") -> None:
        """`loop` is the path of an `optimize` with a repository of its own. `name` gives the folder's name instead."""
        self._run_id = run_id
        self.folder = folder_of_run(home.absolute(), run_id, stamp) / (name or _short(loop))
        self.git_dir, self.copies = self.folder / "clone.git", self.folder / "copies"
        self.git = Git(self.git_dir, {"GIT_DIR": str(self.git_dir)})

    def take_start(self, checkout: Checkout) -> str:
        """Clone the checkout, and give the commit of its tracked files as they are now."""
        with self._building() as (built, lock):
            users, ours = replace(checkout.git, lock=lock), Git(built, {"GIT_DIR": str(built)}, lock=lock)
            users("clone", "--quiet", "--bare", "--template=", ".", built)
            (built / "info").mkdir(exist_ok=True)
            ignored = [
                *_ignored_by_user(checkout),
                *NEVER_COMMITTED,
                *(f"/{escaped(link)}" for link in checkout.links),
            ]
            (built / "info" / "exclude").write_bytes(os.fsencode("\n".join(ignored) + "\n"))
            tree, start = _tree_of_files(users, built), checkout.head
            if tree != ours("rev-parse", f"{start}^{{tree}}"):
                message = "Uncommitted edits, as they were when the run started"
                start = ours("commit-tree", tree, "-p", start, stdin=message)
            ours("update-ref", "refs/rondel/start", start)
        return start

    def inherit(self, original: Clone) -> None:
        """Build this clone as a copy of `original`, so that a fork still works when its original is
        deleted.
        """

        def link_or_copy(source: str, target: str) -> None:
            # The original may still be running, and git may have renamed a temporary file.
            with suppress(FileNotFoundError):
                is_object = Path(source).is_relative_to(original.git_dir / "objects")
                (os.link if is_object else shutil.copy)(source, target)

        with self.locked("inherit"):
            if self.git_dir.is_dir():
                return
            with self._building() as (built, _):
                ignore = shutil.ignore_patterns("*.lock")
                shutil.copytree(original.git_dir, built, copy_function=link_or_copy, ignore=ignore)

    def commit(self, tree: str, parent: str, message: str) -> str:
        commit = self.git("commit-tree", tree, "-p", parent, stdin=message)
        self.git("update-ref", f"refs/rondel/tries/{commit}", commit)
        return commit

    def tree_of(self, commit: str) -> str:
        return self.git("rev-parse", f"{commit}^{{tree}}")

    def read(self, tree: str, path: str) -> bytes:
        return os.fsencode(self.git("cat-file", "blob", f"{tree}:{path}", whole=True))

    def with_file(self, tree: str, path: str, content: bytes) -> str:
        """Give a tree like `tree`, in which a plain file has this content."""
        mode = (
            "100755"
            if self.git("ls-tree", tree, "--", f":(literal){path}").startswith("100755")
            else "100644"
        )
        blob = self.git("hash-object", "-w", "--no-filters", "--stdin", stdin=os.fsdecode(content))
        with TemporaryDirectory(dir=self.folder) as scratch:
            git = replace(self.git, env={**self.git.env, "GIT_INDEX_FILE": f"{scratch}/index"})
            git("read-tree", tree)
            git("update-index", "--add", "--replace", "--cacheinfo", mode, blob, path)
            return git("write-tree")

    def changed(self, old: str, new: str, patterns: Sequence[str] = (), prefix: str = "") -> list[str]:
        """The paths that differ between `old` and `new`. A renamed file is listed under both its names."""
        return self.git.paths("diff-tree", "-r", "--name-only", old, new, "--", *pathspecs(patterns, prefix))

    def rewritten(self, old: str, new: str, paths: Collection[str]) -> list[str]:
        """Those of `paths` that `old` has, and that `new` has changed or lacks."""
        if not paths:
            return []
        return [
            path
            for path in self.git.paths("diff-tree", "-r", "--name-only", "--diff-filter=a", old, new)
            if path in paths
        ]

    def lost_lines(self, old: str, new: str) -> list[str]:
        """The paths in which lines were changed or removed, and not only added."""
        counts = (each.split("\t", 2) for each in self.git.paths("diff-tree", "-r", "--numstat", old, new))
        return [path for _, removed, path in counts if removed != "0"]

    def patch(self, old: str, new: str, context: int = 3) -> str:
        return self.git("diff-tree", "--patch", "--find-renames", f"--unified={context}", old, new)

    def publish(self, checkout: Checkout, commit: str) -> str:
        """Move the result's branch to the commit, and give its name.

        A branch that the user has checked out or committed to is theirs, so the result gets another.
        """
        claim, refused = self.folder / "branch", list[str]()
        # All the run's loops share this lock. Without it, two could pick the same free branch name at once.
        with self.locked("../branch") as lock:
            name = claim.read_text() if claim.exists() else ""
            while True:
                claim.write_text(name := name or checkout.free_branch(self._run_id, refused))
                try:
                    replace(checkout.git, lock=lock)(*_FETCH, self.git_dir, f"{commit}:refs/heads/{name}")
                except GitError:
                    if len(refused) == 2:
                        claim.write_text(refused[0])
                        raise
                    refused, name = [*refused, name], ""
                else:
                    return name

    @contextmanager
    def locked(self, name: str) -> Iterator[int]:
        """Hold the file lock called `name`, and yield its file descriptor.

        The kernel frees the lock when its holder ends, so a crash leaves no stale lock.
        """
        private_folder(self.folder.parent.parent)
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{name}.turn").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file.fileno()

    @contextmanager
    def _building(self) -> Iterator[tuple[Path, int]]:
        """Yield a temporary path to build the clone at, and the lock. On success, move the clone into place.

        So a crash never leaves a partial clone at `git_dir`.
        """
        with self.locked("clone") as lock:
            (self.folder.parent / "run").write_text(self._run_id)
            remove(built := self.folder / "unfinished.git")
            yield built, lock
            remove(self.git_dir)
            built.rename(self.git_dir)


def _ignored_by_user(checkout: Checkout) -> list[str]:
    """The patterns that the user ignores outside `.gitignore`: for all repositories, and for this one."""
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git", "ignore")
    everywhere = checkout.git("config", "--path", "--default", usual, "core.excludesFile")
    files = (Path(checkout.top, everywhere), Path(checkout.git_folder, "info", "exclude"))
    return [line for file in files if file.is_file() for line in os.fsdecode(file.read_bytes()).splitlines()]


def _tree_of_files(users: Git, clone: Path) -> str:
    """Write the user's tracked files, as they are on disk, into the clone as a tree, and return its id.

    Git runs in the user's repository, so that their settings apply, such as for line endings. It uses a copy
    of their index and the clone's objects, so that their repository does not change.
    """
    index, objects = (
        users("rev-parse", "--path-format=absolute", "--git-path", each) for each in ("index", "objects")
    )
    env = {
        "GIT_INDEX_FILE": shutil.copy2(index, clone / "start.index"),
        "GIT_OBJECT_DIRECTORY": str(clone / "objects"),
        "GIT_ALTERNATE_OBJECT_DIRECTORIES": '"{}"'.format(objects.replace("\\", "\\\\").replace('"', '\\"')),
    }
    staging = replace(users, env={name: str(value) for name, value in env.items()})
    # `assume-unchanged` only spares git a look at a file. An edit to one is still the user's.
    if assumed := [each[2:] for each in staging.paths("ls-files", "-v") if each[0].islower()]:
        staging("update-index", "--no-assume-unchanged", "-z", "--stdin", stdin="\0".join(assumed))
    staging("add", "--update")
    tree = staging("write-tree")
    # A file that the user only staged is in no commit, so the clone may lack it. Pack such objects too.
    pack = clone / "objects" / "pack" / "pack"
    staging("pack-objects", "--quiet", "--revs", pack, stdin=f"{tree}\n^HEAD^{{tree}}\n")
    (clone / "start.index").unlink()
    return tree
