"""Taking over the runs that a process submitted to work on by itself, once that process is gone."""

from __future__ import annotations

from collections.abc import Callable

from rondel_client.queries.operations import Queries
from rondel_client.submit.readiness import missing_function
from rondel_core.config.settings import Settings
from rondel_store import Store
from rondel_store.coordination import leases
from rondel_store.runs import runs
from rondel_store.runs.runs import RunRow

_SECONDS_TO_BEGIN = 5
"""How long a process has to start serving a run that it has submitted."""


def adopt_orphans(store: Store, settings: Settings, can_serve: Callable[[str, bool], bool]) -> list[RunRow]:
    """Move to a shared queue each such run whose functions this process has. Returns their new rows.

    `can_serve` is asked about a queue, and is told whether the run needs to touch files.
    """
    with store.read() as tx:
        submitted = runs.adoptable(tx, tx.now - _SECONDS_TO_BEGIN)
        orphans = [run for run in submitted if not leases.is_served(tx, run.queue)]
    adopted = []
    for seen in orphans:
        flow, submission = Queries(store).submitted(seen.id)
        queue = settings.queue_for(submission.host)
        if not can_serve(queue, bool(submission.host)) or missing_function(seen.id, flow, submission):
            continue
        with store.write() as tx:
            if runs.get(tx, seen.id, lock=True) == seen and not leases.is_served(tx, seen.queue):
                runs.begin_epoch(tx, seen, queue, own=False)
                adopted.append(runs.get(tx, seen.id))
    return [run for run in adopted if run]
