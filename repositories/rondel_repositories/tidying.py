"""Removing the files that runs on this host no longer need. A result's branch is the user's, and stays."""

from __future__ import annotations

from pathlib import Path

from rondel_repositories.clones import Clone, folder_of_run
from rondel_repositories.mirroring import remove
from rondel_store.db.store import Store
from rondel_store.runs import runs


def tidy(store: Store, home: Path) -> None:
    """Remove the clones of deleted runs, and the copies of ended runs.

    A failed run keeps its copies, since it may be resumed.
    """
    for label in home.glob("repositories/*/run"):
        with store.read() as tx:
            run = runs.get(tx, label.read_text())
        if run is None or folder_of_run(home, run.id, run.stamp) != label.parent:
            continue  # The folder belongs to a run of another store.
        if run.deleted:
            _hand_to_forks(store, home, run, run.id)
            remove(label.parent)
        elif run.ended and run.status != "failed":
            remove_copies(home, run)


def _hand_to_forks(store: Store, home: Path, owner: runs.RunRow, original: str) -> None:
    """Copy a run's clones to those of its forks that have not yet got so far as to take them."""
    with store.read() as tx:
        forks = runs.forks_of(tx, original)
    for fork in forks:
        if fork.deleted:
            _hand_to_forks(store, home, owner, fork.id)
            continue
        for found in folder_of_run(home, owner.id, owner.stamp).glob("*/clone.git"):
            theirs, ours = (
                Clone(home, each.id, each.stamp, name=found.parent.name) for each in (owner, fork)
            )
            ours.inherit(theirs)


def remove_copies(home: Path, run: runs.RunRow) -> None:
    for copies in folder_of_run(home, run.id, run.stamp).glob("*/copies"):
        remove(copies)
