"""A user's checkout. Rondel only reads it, except to write the branch that holds a result."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path, PurePosixPath

from rondel_core.errors import InputError
from rondel_core.home_paths import expand_home
from rondel_repositories.git import Git, GitError, pathspecs

_UNTRACKED_NAMED = 20
_BUILD_FOLDERS = ("build", "_build", "dist", ".next")
_OF_A_BUILD = ("CMakeCache.txt", "build.ninja", ".rustc_info.json")
_A_FILTER = re.compile(rb"^[^#\n]*\sfilter=(\S+)", re.MULTILINE)
_HARMLESS_FILTERS = (b"lfs", b"nbstripout", b"nbdime", b"jupyter", b"strip-notebook-output")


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

    submodules: list[str] = field(default_factory=list)
    large_files: list[str] = field(default_factory=list)
    """The files in Git LFS, whose commits hold only pointers."""
    back_links: dict[str, str] = field(default_factory=dict)
    """The symbolic links in borrowed folders that lead back into the checkout, each with where it leads."""
    git_folder: str = ""

    @property
    def borrowed(self) -> list[str]:
        """The paths that a copy takes from the checkout as they are, and that no commit of Rondel's changes."""
        return [*self.links, *self.submodules, *self.large_files]

    def paths_named(self, written: Sequence[str]) -> list[Path]:
        """Paths as a flow writes them: absolute, under `~`, or relative to the folder to work in."""
        return [Path(self.top, self.prefix) / expand_home(each) for each in written]

    def fits_no_file(self, pattern: str) -> bool:
        return not self.git.paths("ls-files", "--", *pathspecs([pattern], self.prefix))

    def tracked_file(self, written: str) -> str:
        """A file's path from `top`. Raises `InputError` unless git tracks the file."""
        file = self.paths_named([written])[0].resolve()
        if not (file.is_file() and file.is_relative_to(self.top)):
            raise InputError(
                f"There is no file {written} in the repository at {Path(self.top, self.prefix)}.",
                code="FILE_NOT_FOUND",
            )
        if not self.git.paths("ls-files", "--", f":(literal){(path := str(file.relative_to(self.top)))}"):
            raise InputError(
                f"Git does not track {written}, so it cannot be ticked. Run `git add {shlex.quote(written)}`.",
                code="BAD_PLAN",
            )
        return path

    def find_back_links(self) -> None:
        """Fill in `back_links`. This walks every borrowed folder, so it is done once for a run."""
        top = Path(self.top)
        borrowed = [
            (top / name).resolve()
            for name in (*self.links, *self.submodules)
            if not (top / name).is_symlink()
        ]
        for name in (*self.links, *self.submodules):
            for link in _symbolic_links(top / name):
                target = Path(os.path.realpath(link))
                if target.is_relative_to(top) and not any(map(target.is_relative_to, borrowed)):
                    self.back_links[str(link.relative_to(top))] = str(target.relative_to(top))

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


def read_checkout(folder: Path, links: Sequence[str], writable: Sequence[str] = ()) -> Checkout:
    """Describe the git checkout that holds `folder`. Raises `InputError` if Rondel cannot work on it."""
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
    checkout = Checkout(top, prefix, head, [prefix + str(PurePosixPath(link)).lstrip("/") for link in links])
    checkout.git_folder = here("rev-parse", "--path-format=absolute", "--git-common-dir")
    _read_tracked_files(checkout, folder)
    for link in (each.lstrip("/") for each in links):
        if Path(link).name in _BUILD_FOLDERS or any((folder / link / name).exists() for name in _OF_A_BUILD):
            raise _refusal(
                folder,
                f"has a build in `{link}`, which was made from your checkout and would be run in place of the "
                "changed code. Take it out of `link`, configure the build in `setup`, and build in the check",
            )
        if not (folder / link).exists() or here.paths("ls-files", "--", f":(literal){link}"):
            what = "tracks" if (folder / link).exists() else "has no"
            raise _refusal(folder, f"{what} `{link}`. `link` is for paths that are there, and untracked")
    for missing in (path for path in checkout.paths_named(writable) if not path.exists()):
        raise InputError(
            f"`writable`: there is no {missing}. Create it first, or name the folder that will hold it.",
            code="BAD_REPOSITORY",
        )
    others = here.paths("ls-files", "--others", "--exclude-standard", "--directory", "--no-empty-directory")
    unlinked = (path for path in others if prefix + path.rstrip("/") not in checkout.links)
    checkout.untracked = [path for path in unlinked if "__pycache__" not in path][:_UNTRACKED_NAMED]
    return checkout


def _read_tracked_files(checkout: Checkout, folder: Path) -> None:
    """Note the submodules and the files in Git LFS, and refuse what a copy could not hold."""
    top, entries = (
        Path(checkout.top),
        [each.partition("\t") for each in checkout.git.paths("ls-files", "--stage")],
    )
    if not any(path.startswith(checkout.prefix) for _, _, path in entries):
        raise _refusal(folder, f"has no tracked file. Add its files to the repository at {checkout.top}")
    attributes = [Path(checkout.git_folder, "info", "attributes")]
    for about, _, path in entries:
        mode, _, stage = about.split()
        if stage != "0":
            raise _refusal(folder, f"has a conflict in `{path}`. Finish the merge, or abort it")
        if mode == "160000" and (top / path / ".git").exists():
            checkout.submodules.append(path)
        elif PurePosixPath(path).name == ".gitattributes":
            attributes.append(top / path)
    filters = {name for file in attributes if file.is_file() for name in _A_FILTER.findall(file.read_bytes())}
    for name in sorted(filters.difference(_HARMLESS_FILTERS)):
        raise _refusal(
            folder,
            f"passes some files through the filter `{os.fsdecode(name)}`, which Rondel does not run. If it encrypts "
            "them, a copy could not read them, and a secret could be committed as plain text. Work on a clone without it",
        )
    if b"lfs" in filters:
        listed = checkout.git.paths("ls-files", "--", ":(attr:filter=lfs)")
        checkout.large_files = [path for path in listed if (top / path).is_file()]


def _symbolic_links(path: Path) -> Iterator[Path]:
    if path.is_symlink():
        yield path
    elif path.is_dir():
        with suppress(PermissionError):
            for entry in os.scandir(path):
                if entry.is_symlink() or entry.is_dir():
                    yield from _symbolic_links(Path(entry.path))


def _refusal(folder: Path, why: str) -> InputError:
    return InputError(f"`repo`: {folder} {why.rstrip('.')}.", code="BAD_REPOSITORY")


def installed_packages(folder: Path) -> list[str]:
    """The ignored folders below `folder` that hold installed packages, such as `.venv` and each `node_modules`."""
    with suppress(GitError):
        untracked = Git(folder, is_users=True).paths("ls-files", "--others", "--directory")
        return [
            path.rstrip("/")
            for path in untracked
            if PurePosixPath(path).name == "node_modules" or (folder / path / "pyvenv.cfg").is_file()
        ]
    return []
