"""The operations that read runs. None of them needs a worker or a Temporal server."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any, Unpack

from rondel_client.models import (
    Call,
    CaseChanges,
    Comparison,
    Cost,
    Diff,
    Event,
    Item,
    Iteration,
    LoopStats,
    LoopStatus,
    Need,
    RunStatus,
    RunSummary,
    Spread,
    Try,
    Turn,
    moment,
)
from rondel_client.queries import billing, timeline
from rondel_client.queries.approvals import ApprovalDetail, approval_detail
from rondel_client.queries.batches import ItemOrder, ItemPage, items_so_far, spread_of
from rondel_client.queries.cases import case_changes
from rondel_client.queries.drafts import diff_of, iterations_of, loop_with_drafts
from rondel_client.queries.filters import RunFilter, store_filter
from rondel_client.queries.lookup import require_run, require_text, submission_of
from rondel_client.queries.needs import needs_of
from rondel_client.queries.repository import diff_of_item
from rondel_client.queries.stats import stats_of
from rondel_client.queries.status import MOST_ROWS, is_waiting, loops_inside, output_of, status_of, summary_of
from rondel_client.queries.tries import diff_of_tries, tries_of
from rondel_client.queries.turns import turn_of
from rondel_core.errors import InputError, RunNotFoundError
from rondel_core.messages.conversation import Entry
from rondel_core.messages.submission import Submission
from rondel_store import Store
from rondel_store.billing import batches as provider_batches
from rondel_store.billing import ledger
from rondel_store.billing.bills import Selection
from rondel_store.coordination import leases
from rondel_store.runs import approvals, erasure, events, family, notices, progress, runs, transcript
from rondel_store.runs.runs import RunRow
from rondel_store.runs.values import Values

if TYPE_CHECKING:
    from rondel_core.flow.model import Flow

_ROWS_IN_A_LISTING = 20
_SHORTEST_PREFIX = 4


class Queries:
    def __init__(self, store: Store) -> None:
        self._store = store

    def row(self, run_id: str) -> RunRow:
        with self._store.read() as tx:
            return require_run(tx, run_id)

    def has_ended(self, run_id: str) -> bool:
        return self.row(run_id).ended

    def submission(self, run_id: str) -> Submission:
        return submission_of(self._store, self.row(run_id))

    def submitted(self, run_id: str) -> tuple[Flow, Submission]:
        # Imported here, because building the flow model would add a sixth to the time of `rondel status`.
        from rondel_core.flow.model import Flow

        submission = self.submission(run_id)
        return Flow.model_validate(submission.flow), submission

    def ended_before(self, seconds_ago: float) -> list[str]:
        with self._store.read() as tx:
            return erasure.ended_before(tx, tx.now - seconds_ago)

    def turn_before_approval(self, run_id: str, request: str) -> int:
        with self._store.read() as tx:
            return next(each.after_turn for each in approvals.of_run(tx, run_id) if each.id == request)

    def id_from_prefix(self, prefix: str, *, to_change: bool = False) -> str:
        with self._store.read() as tx:
            found = runs.ids_starting(tx, prefix, 6) if prefix and prefix.isprintable() else []
            if not found or prefix in found:
                return require_run(tx, prefix).id
        if len(found) > 1:
            raise InputError(
                f"`{prefix}` fits several runs ({', '.join(found)}). Type more of the id.",
                code="AMBIGUOUS_RUN",
            )
        if to_change and not _is_plainly_short_for(found[0], prefix):
            raise RunNotFoundError(
                f"There is no run `{prefix}`. If you mean `{found[0]}`, type more of it, since this changes the run."
            )
        return found[0]

    def status(
        self, run_id: str, *, restored: bool = False, hidden: bool = False, brief: bool = False
    ) -> RunStatus:
        with self._store.read() as tx:
            return status_of(tx, require_run(tx, run_id), restored=restored, hidden=hidden, brief=brief)

    def output(self, run_id: str) -> Any:
        with self._store.read() as tx:
            return output_of(tx, require_run(tx, run_id))

    def step_outputs(self, run_id: str) -> list[dict[str, Any]]:
        with self._store.read() as tx:
            values = Values(tx, run_id)
            return [
                {
                    "name": row.name,
                    "path": str(row.path),
                    "status": row.status,
                    "output": values.restored(row.value_ref),
                }
                for row in progress.latest_steps(tx, run_id, MOST_ROWS)
            ]

    def exchanges(self, run_id: str, after: int) -> list[tuple[Turn, list[Entry]]]:
        """Return each model turn after number `after`, with its request's new messages and then its reply.

        Turns of judges and of summaries are left out. The run's first turn comes with its reply alone,
        because its request is the caller's own input.
        """
        found: list[tuple[Turn, list[Entry]]] = []
        with self._store.read() as tx:
            values, first = Values(tx, run_id), transcript.first_answer(tx, run_id)
            for row in transcript.after(tx, run_id, after):
                if (
                    row.model
                    and not row.address.part.startswith("until")
                    and row.note not in transcript.NO_ANSWER
                ):
                    sent = (
                        ()
                        if row.n == first
                        else values.conversation(values.resolve(row.request_key)["thread"])
                    )
                    new = [
                        each
                        for each in takewhile(lambda each: each.role != "assistant", reversed(sent))
                        if each.is_said
                    ]
                    turn = turn_of(row, values)
                    found.append((turn, [*reversed(new), Entry("assistant", turn.text)]))
        return found

    def step_tokens(self, run_id: str, from_iteration: int | None, after_turn: int = 0) -> tuple[int, int]:
        with self._store.read() as tx:
            return ledger.tokens_of_steps(tx, run_id, from_iteration, after_turn)

    def notifications_owed(self, run_id: str) -> int:
        with self._store.read() as tx:
            return notices.owed(tx, run_id)

    def with_open_batches(self, run_id: str) -> list[str]:
        """Those of a run and its descendants that have ended, with a batch that is not yet billed and removed."""
        with self._store.read() as tx:
            if not (having := {batch.run_id for batch in provider_batches.unended(tx)}):
                return []
            return sorted(runs.ended_among(tx, having & {run_id, *family.descendants(tx, run_id)}))

    def was_resumed_by(self, run_id: str, request_id: str | None) -> bool:
        with self._store.read() as tx:
            return request_id is not None and any(
                each.data.get("request") == request_id for each in events.of_type(tx, run_id, "run_resumed")
            )

    def is_blocked(self, run_id: str) -> bool:
        with self._store.read() as tx:
            return approvals.is_blocked(tx, run_id)

    def stopped_by_loop_budget(self, run_id: str) -> bool:
        with self._store.read() as tx:
            return bool(events.last_data(tx, run_id, "budget_spent").get("loop"))

    def stopped_by_parents_budget(self, run_id: str) -> bool:
        with self._store.read() as tx:
            return family.was_stopped_by_a_parent(tx, run_id)

    def runs(
        self, *, limit: int | None = None, before: str | None = None, **only: Unpack[RunFilter]
    ) -> list[RunSummary]:
        """List the runs that fit the filter, newest first. `before` is the last id of the previous page."""
        status, chosen = only.get("status"), store_filter(only)
        with self._store.read() as tx:
            live, last = leases.live_workers(tx), None if before is None else require_run(tx, before)
            rows: Iterable[RunRow] = runs.newest(
                tx, chosen, None if chosen.status == "running" else limit, last
            )
            if chosen.status == "running":
                rows = (row for row in rows if is_waiting(tx, row, live) == (status == "waiting"))
            return [summary_of(tx, row, live, _ROWS_IN_A_LISTING) for row in islice(rows, limit)]

    def resumable(self, failed: bool, only: RunFilter) -> list[str]:
        """Return the ids of the runs that fit the filter and can be resumed.

        These are the runs that wait for a worker. With `failed`, or a filter on that status, failed runs are
        included too, unless their text was deleted.
        """
        store_filter(only)
        statuses = [each for each in ("waiting", "failed") if only.get("status") in (None, each)]
        found = (run for status in statuses for run in self.runs(**(only | RunFilter(status=status))))
        failed = failed or only.get("status") == "failed"
        return [
            run.id
            for run in found
            if run.waiting_for == "worker" or (failed and run.status == "failed" and not run.deleted)
        ]

    def iterations(self, run_id: str, loop: str | None = None) -> list[Iteration]:
        with self._store.read() as tx:
            return iterations_of(tx, require_run(tx, run_id).id, loop)

    def transcript(
        self,
        run_id: str,
        after: int = 0,
        limit: int | None = None,
        *,
        last: int | None = None,
        prompts: bool = False,
    ) -> list[Turn]:
        with self._store.read() as tx:
            after = max(after, transcript.count(tx, run_id) - last) if last else after
            values = Values(tx, run_id)
            rows = [] if require_run(tx, run_id).deleted else transcript.after(tx, run_id, after, limit)
            return [turn_of(row, values, prompts) for row in rows]

    def timeline(self, run_id: str, window: timeline.Window) -> list[timeline.TimelineEntry]:
        with self._store.read() as tx:
            return timeline.entries_of(tx, require_text(require_run(tx, run_id)), window)

    def attachment(self, run_id: str, turn: int, position: int) -> tuple[str, bytes]:
        with self._store.read() as tx:
            return timeline.attachment_of(tx, require_text(require_run(tx, run_id)).id, turn, position)

    def approval(self, run_id: str, request: str) -> ApprovalDetail:
        with self._store.read() as tx:
            return approval_detail(tx, require_text(require_run(tx, run_id)).id, request)

    def loops_inside(self, run_id: str, path: str) -> list[LoopStatus]:
        with self._store.read() as tx:
            return loops_inside(tx, require_run(tx, run_id).id, path)

    def tries(self, run_id: str, loop: str | None = None) -> list[Try]:
        with self._store.read() as tx:
            return tries_of(tx, require_text(require_run(tx, run_id)).id, loop)

    def diff(
        self,
        run_id: str,
        first: int | str | None,
        second: int | str | None,
        loop: str | None = None,
        item: int | None = None,
    ) -> Diff:
        with self._store.read() as tx:
            if item is not None and first is second is None:
                return diff_of_item(tx, require_text(require_run(tx, run_id)).id, item, loop)
            if first is None or second is None or item is not None:
                raise InputError("Name two iterations or tries to compare, or else one `item`.")
            meant = loop_with_drafts(tx, require_text(require_run(tx, run_id)).id, loop)
            return (diff_of_tries if meant.kind == "optimize" else diff_of)(
                tx, run_id, meant.path, first, second
            )

    def cost(
        self,
        run_id: str | None = None,
        *,
        by: str | None = None,
        listed: billing.Listing | None = None,
        **only: Unpack[RunFilter],
    ) -> Cost:
        with self.reading_cost(run_id, by, listed, only) as (bill, calls):
            return bill.model_copy(update={"calls": list(calls)})

    @contextmanager
    def reading_cost(
        self, run_id: str | None, by: str | None, listed: billing.Listing | None, only: RunFilter
    ) -> Iterator[tuple[Cost, Iterator[Call]]]:
        """For a bill of any size: its totals, and apart from them its calls, both of the same moment."""
        chosen = store_filter(only)
        ids = {run.id for run in self.runs(status=only["status"])} if chosen.status == "running" else None
        with self._store.read() as tx:
            selection = Selection(run_id and require_run(tx, run_id).id, chosen, ids)
            bill, calls = billing.cost(tx, selection, by, listed or billing.Listing())
            with closing(calls):
                yield bill, calls

    def items(
        self,
        run_id: str,
        *,
        failed: bool = False,
        loop: str | None = None,
        after: int = 0,
        limit: int | None = None,
        order: ItemOrder = "index",
        before: int = 0,
    ) -> list[Item]:
        if after < 0 or (limit is not None and limit < 1):
            raise InputError("`after` is 0 or more, and `limit` 1 or more.")
        with self._store.read() as tx:
            return items_so_far(
                tx, require_text(require_run(tx, run_id)), loop, ItemPage(after, limit, failed, order, before)
            )

    def spread(self, run_id: str, loop: str | None = None) -> Spread:
        with self._store.read() as tx:
            return spread_of(tx, require_run(tx, run_id).id, loop)

    def cases(self, run_id: str, loop: str | None = None, of_try: str | None = None) -> CaseChanges:
        with self._store.read() as tx:
            return case_changes(tx, require_text(require_run(tx, run_id)).id, loop, of_try)

    def needs(self) -> list[Need]:
        with self._store.read() as tx:
            return needs_of(tx)

    def compare(
        self, first: str, second: str, *, key: str | None = None, loop: str | None = None
    ) -> Comparison:
        from rondel_client.queries.comparison import compare

        with self._store.read() as tx:
            return compare(
                tx, require_text(require_run(tx, first)), require_text(require_run(tx, second)), key, loop
            )

    def stats(self, **only: Unpack[RunFilter]) -> list[LoopStats]:
        with self._store.read() as tx:
            return stats_of(tx, store_filter(only))

    def events(self, run_id: str, after: int, limit: int = 500) -> tuple[list[Event], bool]:
        """Return up to `limit` events after number `after`, and whether they are the last.

        They are the last if the run has ended and has no more events to read.
        """
        with self._store.read() as tx:
            run, rows = require_run(tx, run_id), events.after(tx, run_id, after, limit)
        return [Event.model_validate(vars(row) | {"at": moment(row.at)}) for row in rows], run.ended and len(
            rows
        ) < limit

    def latest_event(self, run_id: str) -> int:
        with self._store.read() as tx:
            return events.latest(tx, run_id)

    def event_before_open_calls(self, run_id: str) -> int:
        with self._store.read() as tx:
            return events.before_open_calls(tx, require_run(tx, run_id).id)

    def program_output(self, run_id: str) -> bytes | None:
        """All that the program of an `exec` printed to standard output. None if that was not kept."""
        with self._store.read() as tx:
            key = events.last_data(tx, run_id, "program_ended").get("stdout_key")
            return base64.b64decode(Values(tx, run_id).resolve(key)) if key else None

    def has_a_worker(self, run: RunRow) -> bool:
        with self._store.read() as tx:
            return leases.has_a_worker(tx, run)

    def is_served(self, queue: str) -> bool:
        with self._store.read() as tx:
            return leases.is_served(tx, queue)


def _is_plainly_short_for(run_id: str, prefix: str) -> bool:
    """Return whether `prefix` is surely meant as short for `run_id`, so that the run may be changed.

    A prefix as short as `d4` may begin a generated id by chance. And `job-1` is more likely another run's
    name than short for `job-12`.
    """
    is_generated = re.fullmatch("[0-9a-f]{12,16}", run_id) is not None
    return len(prefix) >= _SHORTEST_PREFIX and (is_generated or run_id[len(prefix)].isalpha())
