"""Names for the tasks and threads of a step's own code, which are the same each time that the code runs.

A *strand* is one asyncio task, or one job of a thread pool. It is named by the strand that started it, by
what it runs, and by how many like it that strand started before. So the third of twenty identical requests
in a `gather` is known for the third, whichever of them is sent first.
"""

from __future__ import annotations

import asyncio
import threading
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any
from weakref import WeakKeyDictionary


@dataclass(eq=False)
class Strand:
    path: tuple[str, ...]
    """The first part names a function's call. Each further part is a strand that the one before it started."""
    is_running: dict[tuple[str, ...], bool] = field(default_factory=dict)
    """For each strand that has been started in this function's call, by its path: whether it still runs."""
    _started: Counter[str] = field(default_factory=Counter)

    @property
    def name(self) -> str:
        return "/".join(self.path)

    def branch(self, work: str) -> Strand:
        """Name a strand that this one starts. `work` is the name of the function that it will run."""
        self._started[work] += 1
        path = (*self.path, f"{zlib.crc32(work.encode()):x}.{self._started[work]}")
        self.is_running[path] = True
        return Strand(path, self.is_running)

    def end(self) -> None:
        self.is_running[self.path] = False

    def runs_beside(self, other: str | None) -> bool:
        """Whether the strand named `other` may still make a call while this one waits.

        It may not if it is this very strand, if it has ended, or if this strand would have had to start it.
        """
        path = tuple(other.split("/")) if other else self.path
        shared = len(commonprefix([path, self.path]))  # noqa: RUF071
        if shared in (0, len(path)):
            return path != self.path
        is_ours_to_start = shared == len(self.path)
        return self.is_running.get(path) or self.is_running.get(path[: shared + 1], not is_ours_to_start)


_of_task: WeakKeyDictionary[asyncio.Task[Any], tuple[Strand, Strand]] = WeakKeyDictionary()
_of_thread = threading.local()


def current_strand(root: Strand) -> Strand:
    """The strand that is running now, within the call whose first strand is `root`."""
    known = getattr(_of_thread, "strands", None)
    with suppress(RuntimeError):  # No event loop runs in this thread.
        task = asyncio.current_task()
        known = (task and _of_task.get(task)) or known
    return known[1] if known and known[0] is root else root


def name_task(task: asyncio.Task[Any], root: Strand, strand: Strand) -> None:
    _of_task[task] = root, strand
    task.add_done_callback(lambda _: strand.end())


@contextmanager
def naming_thread(root: Strand, strand: Strand) -> Iterator[None]:
    _of_thread.strands = root, strand
    try:
        yield
    finally:
        _of_thread.strands = None
        strand.end()
