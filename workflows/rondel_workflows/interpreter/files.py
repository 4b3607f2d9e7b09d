"""Going back to earlier files. With a repository, the files are part of a run's state, like its variables.

Files are put back only where the flow goes on past a failure. A retry needs them as the failure left them.
"""

from __future__ import annotations

from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import FilesMark, Frame


def files_now(place: Place) -> FilesMark | None:
    bench = place.workbench
    return FilesMark(bench.commit, bench.files) if bench and bench.checkout else None


def note_files_before(frame: Frame, place: Place) -> None:
    frame.files_before = frame.files_before or files_now(place)


def go_back_to(mark: FilesMark | None, place: Place) -> None:
    """What has been committed since the mark was made stays."""
    if mark and (bench := place.workbench):
        bench.files = mark.files if mark.commit == bench.commit else None


def leave_unfinished_work(frame: Frame | None, place: Place) -> None:
    """After an early end: drop the files of an open item, or of an iteration after the one that is kept."""
    while frame:
        if frame.repeat and frame.repeat.kept_files:
            return go_back_to(frame.repeat.kept_files, place)
        item = next(iter(frame.open.values()), None)
        if item and frame.batch:
            return go_back_to(item.files_before, place)
        frame = item or frame.child
    return None
