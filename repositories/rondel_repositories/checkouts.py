"""A user's checkout. Rondel only reads it, except to write the branch that holds a result."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path, PurePosixPath

from rondel_core.errors import InputError
from rondel_repositories.git import Git, GitError

_UNTRACKED_NAMED = 20


@dataclass
class Checkout:
    top: str
    prefix: str
    """The folder to work in, relative to `top`. It is empty or ends with a slash."""
    head: str
    links: list[str] = field(default_factory=list)
    """The untracked paths that each copy gets a symbolic link to, relative to `top`."""
    untracked: list[str] = field(default_factory=list)
    start: str = ""
    """The commit of the tracked files as they were. It is `head` unless they had uncommitted edits."""

    @property
    def git(self) -> Git:
        return Git(Path(self.top), is_users=True)

    def free_branch(self, run_id: str, passed_over: Sequence[str] = ()) -> str:
        """Choose a valid name for the result's branch that clashes with no branch and none of `passed_over`.

        A name also clashes with a branch below it, as `a` does with `a/b`.
        """
        listed = self.git("for-each-ref", "--format=%(refname:strip=2)", "refs/heads").lower().splitlines()
        taken = [*listed, *(name.lower() for name in passed_over)]
        stem = re.sub(r"[^\w.+=@-]|\.(?=\.|$|lock$)", "-", run_id[:60])
        return next(
            name
            for name in _numbered(f"rondel{'-' if 'rondel' in taken else '/'}{stem}")
            if not any(f"{each}/".startswith(f"{name.lower()}/") for each in taken)
        )


def _numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}-{number}" for number in count(2))


def read_checkout(folder: Path, links: Sequence[str]) -> Checkout:
    """Describe the git checkout that holds `folder`. Raises `InputError` if `optimize` cannot work on it."""
    if not folder.is_dir():
        raise _refusal(folder, "is not a folder. The path is relative to where the run is started")
    here = Git(folder, is_users=True)
    try:
        top, prefix = here("rev-parse", "--show-toplevel"), here("rev-parse", "--show-prefix")
    except GitError as error:
        raise _refusal(
            folder, f"is not a git checkout. Run `git init` there, and commit. {error.message}"
        ) from None
    if not (head := here("rev-list", "--ignore-missing", "-1", "HEAD", "--")):
        raise _refusal(folder, "has no commit yet. Commit the files to start from")
    checkout = Checkout(top, prefix, head, [prefix + str(PurePosixPath(link)) for link in links])
    _require_plain_files(checkout, folder)
    for link in links:
        if not (folder / link).exists() or here.paths("ls-files", "--", f":(literal){link}"):
            what = "tracks" if (folder / link).exists() else "has no"
            raise _refusal(folder, f"{what} `{link}`. `link` is for paths that are there, and untracked")
    others = here.paths("ls-files", "--others", "--exclude-standard", "--directory", "--no-empty-directory")
    unlinked = (path for path in others if prefix + path.rstrip("/") not in checkout.links)
    checkout.untracked = [path for path in unlinked if "__pycache__" not in path][:_UNTRACKED_NAMED]
    return checkout


def _require_plain_files(checkout: Checkout, folder: Path) -> None:
    entries = checkout.git.paths("ls-files", "--stage")
    if not any(entry.partition("\t")[2].startswith(checkout.prefix) for entry in entries):
        raise _refusal(folder, f"has no tracked file. Add its files to the repository at {checkout.top}")
    for entry in entries:
        (mode, _, stage), path = entry.partition("\t")[0].split(), entry.partition("\t")[2]
        if mode == "160000":
            raise _refusal(
                folder, f"has the submodule `{path}`, which a try's copy would lack. Commit its files instead"
            )
        if stage != "0":
            raise _refusal(folder, f"has a conflict in `{path}`. Finish the merge, or abort it")
    if filtered := checkout.git.paths("ls-files", "--", ":(attr:filter=lfs)", ":(attr:filter=git-crypt)"):
        raise _refusal(
            folder,
            f"keeps `{filtered[0]}` in Git LFS or git-crypt, so a try's copy would lack its content. "
            "Untrack such files, and name them under `link`",
        )


def _refusal(folder: Path, why: str) -> InputError:
    return InputError(f"`repo`: {folder} {why.rstrip('.')}.", code="BAD_REPOSITORY")
