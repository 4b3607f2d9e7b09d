"""Removing the files that runs on this host no longer need. A result's branch is the user's, and stays."""

from __future__ import annotations

from pathlib import Path

from rondel_repositories.clones import folder_of_run, remove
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
            remove(label.parent)
        elif run.ended and run.status != "failed":
            remove_copies(home, run)


def remove_copies(home: Path, run: runs.RunRow) -> None:
    for copies in folder_of_run(home, run.id, run.stamp).glob("*/copies"):
        remove(copies)
