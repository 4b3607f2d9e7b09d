"""Changes to a run. They go to the store first, which decides; Temporal hears afterwards."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rondel_client.queries.operations import require_run, require_text
from rondel_core.address import Address
from rondel_core.errors import InputError
from rondel_core.flow.difference import first_difference
from rondel_core.messages.codec import from_data, to_data
from rondel_core.messages.refs import NewValues
from rondel_core.messages.submission import Submission
from rondel_core.text import compact_json, excerpt, printable
from rondel_core.units import parse_duration
from rondel_store import Store
from rondel_store.coordination import leases
from rondel_store.runs import approvals, erasure, forks, progress, runs, steers, values
from rondel_store.runs.approvals import ApprovalRow
from rondel_store.runs.runs import RunRow
from rondel_store.runs.values import Values

if TYPE_CHECKING:  # Building the flow model would add a sixth to the time of `rondel status`.
    from rondel_core.flow.model import Flow

_RUN_ID = re.compile(r"\w[\w.:@+=-]{0,127}")
_LONGEST_TAG = 256


@dataclass(frozen=True)
class NewRun:
    """A checked request for a run."""

    flow: Flow
    submission: Submission
    values: NewValues
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    tags: Mapping[str, str] = field(default_factory=dict)
    original: str | None = None
    reusable: Callable[[Address], bool] | None = None
    """For a fork: the run that it comes from, and which of that run's addresses it may reuse."""
    keeps_failures: bool = False
    notify: Sequence[str] = ()
    parent: str | None = None
    max_wait: float | None = None
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or not _RUN_ID.fullmatch(self.id):
            raise InputError(
                f"`{excerpt(str(self.id))}` cannot be a run id. Use up to 128 letters, digits and `_ . : @ + = -`.",
                code="INVALID_RUN_ID",
            )
        for part in (*self.tags, *self.tags.values()):
            if not isinstance(part, str) or not part.isprintable() or len(part) > _LONGEST_TAG:
                raise InputError(
                    f"A tag's name and value must each be one line of text, up to {_LONGEST_TAG} characters."
                )


def submit(store: Store, new: NewRun, queue: str | None) -> RunRow:
    """Create the run, on `queue` or on one of its own. An equal run under that id is returned instead."""
    stored, stamp = NewValues(new.values), secrets.token_hex(4)
    submission_key = stored.add(to_data(new.submission))
    with store.write() as tx:
        if runs.create(
            tx,
            new.tags,
            id=new.id,
            stamp=stamp,
            flow=printable(new.flow.name),
            flow_hash=new.flow.digest(),
            submission_key=submission_key,
            queue=queue or _own_queue(new.id, stamp),
            own_queue=int(queue is None),
            forked_from=new.original,
            parent=new.parent,
            max_wait=new.max_wait,
            notify=compact_json(sorted(set(new.notify))),
        ):
            values.save(tx, new.id, stored)
            if new.original and new.reusable:
                require_text(require_run(tx, new.original, lock=True))
                if effects := forks.inherit(
                    tx, new.original, new.id, new.reusable, failures=new.keeps_failures
                ):
                    steps = ", ".join(dict.fromkeys(address.path for address in effects[:5]))
                    new.warnings.append(
                        f"The original ran functions, tools, commands or approvals ({steps}). Where the fork reuses "
                        "their results it does not run them again, and it undoes nothing that the original did."
                    )
            progress.set_variables(tx, new.id, new.submission.inputs | new.submission.carried, version=0)
            return require_run(tx, new.id)
    return existing(store, new) or submit(store, new, queue)


def existing(store: Store, new: NewRun) -> RunRow | None:
    """The run that already has this id. Raises if it was asked to do something else."""
    with store.read() as tx:
        if (run := runs.get(tx, new.id)) is None:
            return None
    before, now = submission_of(store, run), new.submission
    parts = {
        "flow": before.flow == now.flow,
        "input": before.input == now.input,
        "variables": before.inputs == now.inputs,
        "file of items": before.files == now.files,
        "limit": before.limit == now.limit,
        "model": before.model == now.model,
        # Left out, it stays as it was. Another one must not be dropped without a word.
        "budget": now.budget in (before.budget, now.flow.get("budget")),
        "original": run.forked_from == new.original,
        "loop's budget": before.loop_budgets == now.loop_budgets,
        "cap": not new.original or before.flow != now.flow or before.plan == now.plan,
    }
    if changed := [name for name, same in parts.items() if not same]:
        how = f" ({change})" if (change := first_difference(before.flow, now.flow)) else ""
        raise InputError(
            f"The run `{run.id}` already exists, and its {' and '.join(changed)} differed{how}. Pick another id, "
            f"or go on with it as it was: `rondel resume {run.id}`.",
            code="RUN_ID_TAKEN",
        )
    if new.max_wait not in (None, run.max_wait):
        set_max_wait(store, run.id, new.max_wait)
    return run


def seconds_to_wait(max_wait: str | float | None) -> float | None:
    try:
        return None if max_wait is None else parse_duration(max_wait)
    except ValueError as error:
        raise InputError(f"`max_wait` {error}.") from None


def set_max_wait(store: Store, run_id: str, max_wait: str | float | None) -> None:
    """None leaves it as it is. It applies from each call's next failure."""
    if (seconds := seconds_to_wait(max_wait)) is not None:
        with store.write() as tx:
            runs.set_max_wait(tx, require_run(tx, run_id, lock=True).id, seconds)


def submission_of(store: Store, run: RunRow) -> Submission:
    with store.read() as tx:
        return from_data(Submission, Values(tx, run.id).resolve(require_text(run).submission_key))


def take_over(store: Store, seen: RunRow, queue: str | None = None) -> RunRow:
    """Move a failed run, or one with no worker, to `queue` or to one of its own."""
    with store.write() as tx:
        run = require_run(tx, seen.id, lock=True)
        target = queue or _own_queue(run.id, run.stamp)
        stranded = not run.ended and run.queue != target and not leases.is_served(tx, run.queue)
        if run.epoch == seen.epoch and (stranded or run.status == seen.status == "failed"):
            runs.begin_epoch(tx, run, target, own=queue is None)
        return require_run(tx, seen.id)


def cancel(store: Store, run_id: str) -> RunRow:
    """From this commit on, no request can be sent for the run. A run that has ended stays as it is."""
    with store.write() as tx:
        runs.end(tx, require_run(tx, run_id, lock=True).id, "cancelled", early=True)
        return require_run(tx, run_id)


def set_paused(store: Store, run_id: str, paused: bool) -> None:
    """Calls in flight finish. From this commit on, no other is sent."""
    with store.write() as tx:
        run = require_run(tx, run_id, lock=True)
        runs.set_paused(tx, (_require_live(run) if paused else run).id, paused)


def steer(store: Store, run_id: str, text: str) -> None:
    if not text.strip():
        raise InputError("The steer is empty. Write what the next turn should be told.")
    new = NewValues()
    with store.write() as tx:
        run = require_run(tx, run_id, lock=True)
        steers.add(
            tx, (require_text(run) if run.status == "failed" else _require_live(run)).id, new.add(text)
        )
        values.save(tx, run_id, new)


def delete(store: Store, run_ids: Iterable[str]) -> None:
    for run_id in run_ids:
        with store.write() as tx:
            if not require_run(tx, run_id, lock=True).ended:
                raise InputError(f"The run `{run_id}` has not ended. Cancel it first.", code="RUN_NOT_ENDED")
            erasure.erase(tx, run_id)
    store.scrub()


def prune(store: Store, older_than: str | float, *, dry_run: bool = False) -> list[str]:
    if isinstance(older_than, str) and not older_than.strip()[-1:].isalpha():
        raise InputError(f"Give `older_than` a unit, such as {older_than}d or {older_than}h.")
    try:
        seconds = parse_duration(older_than)
    except ValueError as error:
        raise InputError(f"`older_than` {error}.") from None
    with store.read() as tx:
        old = erasure.ended_before(tx, tx.now - seconds)
    if not dry_run:
        delete(store, old)
        store.shrink()
    return old


def _require_live(run: RunRow) -> RunRow:
    if run.ended:
        raise InputError(
            f"The run `{run.id}` has ended. `rondel fork {run.id}` goes on from it.", code="RUN_ENDED"
        )
    return run


def answer(
    store: Store, run_id: str, approved: bool, request: str | None, comment: str | None, by: str | None
) -> ApprovalRow:
    """Answer a pending approval, and give it. The same answer to the same request twice is one answer."""
    with store.write() as tx:
        run, asked = require_run(tx, run_id, lock=True), approvals.of_run(tx, run_id)
        pending = [] if run.ended else approvals.pending(tx, run_id)
        fitting = [each for each in asked if each.id == request] if request else pending
        if not (request or pending) and asked and asked[-1].answer:
            raise InputError(
                f"The run `{run_id}` has no pending approval. {_too_late(asked[-1])}", code="NO_SUCH_APPROVAL"
            )
        if len(fitting) != 1:
            choices = "".join(f"\n  {each.id}: {excerpt(each.question['text'])}" for each in pending)
            raise InputError(
                f"Say which approval, with the option `request`. These are pending:{choices}"
                if pending
                else f"The run `{run_id}` has no pending approval.",
                code="NO_SUCH_APPROVAL",
            )
        if fitting[0] in pending:
            approvals.answer(tx, fitting[0], approved=approved, comment=comment, by=by)
        elif not _is_same_answer(fitting[0].answer, approved, comment):
            raise InputError(_too_late(fitting[0]), code="ALREADY_ANSWERED")
        return fitting[0]


def _is_same_answer(given: dict[str, Any] | None, approved: bool, comment: str | None) -> bool:
    if given is None or given["timed_out"]:
        return False
    return (given["approved"], given["comment"] or None) == (approved, comment or None)


def _too_late(approval: ApprovalRow) -> str:
    given, what = approval.answer, "is no longer pending"
    if given and not given["timed_out"]:
        what = f"was already {'approved' if given['approved'] else 'rejected'} by {given['by'] or 'someone'}"
        what += f' ("{excerpt(given["comment"])}")' if given["comment"] else ""
    return f"This answer came too late, and was not taken: the approval {approval.id} {what}."


def _own_queue(run_id: str, stamp: str) -> str:
    return f"rondel-run.{run_id}.{stamp}"
