"""Running a user's function on a try's files, and recording the files that it leaves."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from rondel_activities.failures import Fault
from rondel_core.errors import StepError
from rondel_core.messages.refs import NewValues
from rondel_core.messages.results import FunctionResult
from rondel_core.messages.tasks import FunctionTask
from rondel_repositories.checkouts import Checkout
from rondel_repositories.clones import Clone
from rondel_repositories.copies import Copy
from rondel_repositories.git import GitError
from rondel_store.runs.values import Values


@dataclass(frozen=True)
class TryFiles:
    copy: Copy
    commit: str
    files: str | None
    is_proposing: bool
    begins_a_sample: bool
    """Whether this is the first function of a sample, with no other running beside it.

    The copy is then reset completely, since anything extra in it was left by an interrupted attempt.
    """


def files_for(task: FunctionTask, stored: Values, home: Path) -> TryFiles | None:
    if (bench := task.workbench) is None or bench.checkout is None:
        return None
    name = "measure" if bench.candidate is None else f"try{bench.candidate}"
    clone = Clone(home, task.run, task.stamp, bench.loop)
    checkout = Checkout(**stored.resolve(bench.checkout))
    commit, files = stored.resolve(bench.commit), stored.resolve(bench.files)
    copy, is_proposing = Copy(clone, checkout, name, bench.owner), bench.candidate is not None
    return TryFiles(copy, commit, files, is_proposing, not (is_proposing or bench.slowest or task.width > 1))


def on_workbench(
    work: Callable[[], tuple[FunctionResult, str]],
    files: TryFiles | None,
    new: NewValues,
    abandoned: Future[None],
    *,
    only_reads: bool,
) -> tuple[FunctionResult, str]:
    """Run `work` in the try's copy, and record how long it took and which files it left.

    The copy is first reset to the files of the last recorded result. That undoes changes made by an
    interrupted attempt or a failed step, which no result records.
    """
    began, is_editing = time.monotonic(), bool(files and files.is_proposing and not only_reads)
    try:
        if files:
            files.copy.provide(files.commit, files.files, to_change=is_editing, afresh=files.begins_a_sample)
    except (GitError, OSError) as error:
        raise Fault(f"The try's copy could not be made: {error}", GitError.code) from None
    result, summary = work()
    result.seconds = max(0.01, round(time.monotonic() - began, 2))
    if files and is_editing and not abandoned.done():
        # An abandoned call takes no snapshot, because another try may already be using the copy.
        try:
            result.files = new.add(files.copy.snapshot())
        except (StepError, GitError, OSError) as error:
            raise Fault(f"Its files could not be stored. {error}", "BAD_TRY", "never") from None
    return result, summary
