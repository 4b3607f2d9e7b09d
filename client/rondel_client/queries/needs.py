"""What needs a person: runs that cannot go on by themselves, and those that ended short of their goal."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import chain

from rondel_client.models import Need, moment
from rondel_client.queries.lookup import error_of
from rondel_client.queries.repository import changes_of_items
from rondel_client.queries.status import pending_approvals, waiting_state
from rondel_core.address import Address
from rondel_core.text import counted, excerpt
from rondel_store import Transaction
from rondel_store.coordination import leases
from rondel_store.runs import events, runs
from rondel_store.runs.runs import Filter, RunRow
from rondel_store.runs.values import Values

_SECONDS_LISTED = 7 * 86400
_OF_A_KEY = ("AUTHENTICATION_FAILED", "NO_API_KEY", "QUOTA_EXHAUSTED")


def needs_of(tx: Transaction) -> list[Need]:
    """First the runs that are waiting, and then those that ended in the last week."""
    live, going = leases.live_workers(tx), runs.newest(tx, Filter("running"))
    waiting = [need for run in going for need in _of_waiting(tx, run, live)]
    # Resuming a parent resumes its children too.
    stranded, parent_of = (
        {need.run for need in waiting if need.kind == "worker"},
        {run.id: run.parent_run for run in going},
    )
    waiting = [need for need in waiting if not (need.kind == "worker" and parent_of[need.run] in stranded)]
    ended = runs.fallen_short(tx, tx.now - _SECONDS_LISTED)
    # What stopped a run comes first, and its mending may be all that its tasks need.
    others = (next(chain(_of_ending(tx, run), _of_tasks(tx, run)), None) for run in (*going, *ended))
    return [*waiting, *filter(None, others)]


def _about(run: RunRow) -> partial[Need]:
    since = moment(run.ended_at or run.created_at)
    return partial(Need, run=run.id, flow=run.flow, has_ended=run.ended, since=since)


def _of_waiting(tx: Transaction, run: RunRow, live_workers: set[str]) -> Iterator[Need]:
    if pending := pending_approvals(tx, run):
        more = f" (and {counted(len(pending) - 1, 'other question')})" if pending[1:] else ""
        question = excerpt(pending[0].question["text"], 200) + more
        yield _about(run)(kind="approval", explanation=question, since=moment(pending[0].requested_at))
        return
    waiting_for, reason = waiting_state(tx, run, live_workers, [])
    if waiting_for == "worker":
        yield _about(run)(kind="worker", explanation=reason)


def _of_ending(tx: Transaction, run: RunRow) -> Iterator[Need]:
    if run.stop_reason == "budget":
        reason = events.last_data(tx, run.id, "budget_spent").get("reason", "Its budget ran out.")
        yield _about(run)(kind="budget", explanation=reason)
    elif error := error_of(Values(tx, run.id), run.failure):
        kind = "key" if error.code in _OF_A_KEY else "failure"
        yield _about(run)(kind=kind, explanation=excerpt(error.message, 300))
    elif run.ended and (child := runs.failed_child(tx, run.id)):
        error = error_of(None if child.deleted else Values(tx, child.id), child.failure)
        why = excerpt(error.message, 300) if error else ""
        yield _about(run)(
            kind="child",
            explanation=f"It went on without `{child.id}`, a run that it started. That failed: {why}",
        )


def _of_tasks(tx: Transaction, run: RunRow) -> Iterator[Need]:
    if stuck := [each for each in changes_of_items(tx, run.id) if not each.passed]:
        loop, _ = list(Address(stuck[0].path).loops())[-1]
        of_loop = [each for each in stuck if Address(each.path).is_within(loop)]
        explanation = f"{counted(len(stuck), 'task')} did not pass, and left nothing on the branch."
        yield _about(run)(kind="stuck", explanation=explanation, loop=loop, stuck=of_loop)
