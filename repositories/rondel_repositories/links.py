"""The paths that a copy borrows from the checkout: those under `link`, submodules, and files in Git LFS.

A borrowed folder may hold symbolic links that lead back into the checkout, as `node_modules` does in a
workspace. Through those a command would run the user's files, and not the copy's. So such a folder is borrowed
as a *shadow*: a folder of links to its entries, in which those that led back lead into the copy.
"""

from __future__ import annotations

import os
from pathlib import Path

from rondel_repositories.checkouts import Checkout
from rondel_repositories.mirroring import mirror, remove


def lend(checkout: Checkout, top: Path, shadows: Path, *, shares: bool) -> None:
    """Put the borrowed paths into the copy at `top`. Unless it `shares` them, it gets copies of its own."""
    for name in checkout.borrowed:
        source, place = Path(checkout.top, name), top / name
        back = {
            Path(path): top / target
            for path, target in checkout.back_links.items()
            if Path(path).is_relative_to(name)
        }
        if not is_inside(place, top):
            continue
        place.parent.mkdir(parents=True, exist_ok=True)
        if not shares:
            _copy(source.resolve(), place, {top / path: target for path, target in back.items()})
        elif name in checkout.submodules:  # Git refuses a symbolic link in the place of a submodule.
            _shadow(checkout, Path(name), place, back)
        elif back and Path(name) not in back:
            if not (shadows / name).exists():
                remove(unfinished := shadows / "unfinished")
                _shadow(checkout, Path(name), unfinished, back)
                (shadows / name).parent.mkdir(parents=True, exist_ok=True)
                unfinished.rename(shadows / name)
            place.symlink_to(shadows / name)
        else:
            place.symlink_to(back.get(Path(name), source))


def take_back(checkout: Checkout, top: Path) -> None:
    """Remove the shared paths from a copy, so that git neither deletes nor writes anything through them."""
    for place in (top / name for name in checkout.borrowed):
        if is_inside(place, top):
            remove(place)


def is_inside(place: Path, top: Path) -> bool:
    """False if a step has replaced a folder above `place` with a link that leads out of the copy."""
    return place.parent.resolve().is_relative_to(top.resolve())


def _shadow(checkout: Checkout, name: Path, folder: Path, back: dict[Path, Path]) -> None:
    folder.mkdir(parents=True)
    on_the_way = {parent for path in back for parent in path.parents}
    for entry in os.scandir(Path(checkout.top, name)):
        if (inner := name / entry.name) in on_the_way:
            _shadow(checkout, inner, folder / entry.name, back)
        elif entry.name != ".git":
            (folder / entry.name).symlink_to(back.get(inner, entry.path))


def _copy(source: Path, place: Path, back: dict[Path, Path]) -> None:
    mirror(source, place)
    remove(place / ".git")
    for link, target in back.items():
        remove(link)
        link.symlink_to(target)
