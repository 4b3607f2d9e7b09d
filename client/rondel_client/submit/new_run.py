"""A checked request for a run, and storing it."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from rondel_client.queries.lookup import require_run, require_text, submission_of
from rondel_core.address import Address
from rondel_core.billing.budgets import BUDGET
from rondel_core.billing.economy import Asked
from rondel_core.errors import InputError, Remedy
from rondel_core.flow.difference import first_difference
from rondel_core.flow.model import Flow
from rondel_core.functions import Parent
from rondel_core.messages.codec import to_data
from rondel_core.messages.endings import Failure
from rondel_core.messages.refs import NewValues, UnsavedValues
from rondel_core.messages.submission import ReplayMode, Submission
from rondel_core.registry import Program
from rondel_core.text import compact_json, excerpt, printable
from rondel_store import Store, Transaction
from rondel_store.billing import batch_lines
from rondel_store.runs import events, exchanges, family, forks, progress, reuse, runs, values
from rondel_store.runs.family import Resumer
from rondel_store.runs.offers import Offer
from rondel_store.runs.runs import RunRow

_RUN_ID = re.compile(r"\w[\w.:@+=-]{0,127}")


_LONGEST_TAG = 256


@dataclass(frozen=True)
class NewRun:
    """A checked request for a run."""

    flow: Flow
    submission: Submission
    values: UnsavedValues
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    tags: Mapping[str, str] = field(default_factory=dict)
    original: str | None = None
    reusable: Callable[[Address], bool] | None = None
    """For a fork: the run that it comes from, and which of that run's addresses it may reuse."""
    keeps_failures: bool = False
    same_searches: frozenset[str] = frozenset()
    """For a fork: the ids of the `optimize` steps that propose and measure as the original's did."""
    notify: Sequence[str] = ()
    parent: str | None = None
    started_in: Parent | None = None
    """The step of another run inside which this run is started."""
    max_wait: float | None = None
    economy: Asked | None = None
    replay: ReplayMode | None = None
    compacts: bool = False
    program: Program | None = None
    """For a Python flow that was built in this process: that flow with its functions."""
    adoptable: bool = False
    """A shared worker may take the run over once this process is gone."""
    drop_last: int = 0
    """For a fork: how many of the last replies to the user's own code are not offered to it."""
    warnings: list[str] = field(default_factory=list)

    def offers(self, tx: Transaction) -> list[Offer]:
        """The original's answers that this fork is offered. Empty if the run is not a fork."""
        if not (self.original and self.reusable):
            return []
        # The user's own code may have changed, which only running it can show.
        runs_again = self.submission.own_code is not None
        offered = forks.offers_from(
            tx, self.original, self.reusable, self._meets_again, runs_code_again=runs_again
        )
        return exchanges.without_last_replies(offered, self.drop_last) if self.drop_last else offered

    def _meets_again(self, address: Address, failure: Failure) -> bool:
        """Whether the fork inherits this failure of its original, and so does not try the step again.

        With `keeps_failures`, it always does. It also does inside an unchanged `optimize`, unless a budget
        caused the failure, because failed tries are part of how the original found its best.
        """
        return self.keeps_failures or (_is_inside(address, self.same_searches) and failure.code != BUDGET)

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


def _is_inside(address: Address, step_ids: Collection[str]) -> bool:
    return any(step.step_id in step_ids for step, _ in address.steps())


def create(store: Store, new: NewRun, queue: str | None) -> RunRow:
    """Create the run, on `queue` or on one of its own. An equal run under that id is returned instead."""
    stored, stamp = NewValues(), secrets.token_hex(4)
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
            queue=queue or runs.own_queue(new.id, stamp),
            own_queue=int(queue is None),
            forked_from=new.original,
            parent=new.parent,
            parent_run=new.started_in and new.started_in.run_id,
            parent_address=new.started_in and new.started_in.address,
            max_wait=new.max_wait,
            replay=new.replay,
            compacts=int(new.compacts),
            adoptable=int(new.adoptable),
            notify=compact_json(sorted(set(new.notify))),
        ):
            values.save(tx, new.id, new.values)
            values.save(tx, new.id, stored)
            if new.economy:
                runs.set_economy(tx, new.id, new.economy)
            if new.started_in and (resumer := family.resumer_of(tx, new.started_in.run_id)):
                family.set_resumer(tx, new.id, resumer)
            if new.submission.reuse and new.original:
                reuse.pass_on(tx, new.original, new.id)
            elif new.submission.reuse:
                reuse.offer_answers_of(tx, new.submission.reuse, new.id)
                batch_lines.offer(tx, new.submission.reuse, new.id)
            if new.original and new.reusable:
                require_text(require_run(tx, new.original, lock=True))
                forks.inherit(tx, new.original, new.id, offered := new.offers(tx))
                batch_lines.inherit(tx, new.original, new.id, new.reusable)
                inherited = [offer.address for offer in offered if forks.had_effects(offer)]
                # Effects inside an `optimize` need no warning, since the fork gets the files that they
                # produced.
                searches = {node.id for node in new.submission.plan.descendants() if node.kind == "optimize"}
                if new.flow.repo:
                    new.warnings.append(
                        "A fork starts from the files that its original started from. Edits that you have made since, "
                        "even to a tracked program, are not in it. For those, start a new run."
                    )
                elif effects := [address for address in inherited if not _is_inside(address, searches)]:
                    steps = ", ".join(dict.fromkeys(address.path for address in effects[:5]))
                    new.warnings.append(
                        f"The original ran functions, tools, commands or approvals ({steps}). Where the fork reuses "
                        "their results it does not run them again, and it undoes nothing that the original did."
                    )
            progress.set_variables(tx, new.id, new.submission.inputs | new.submission.carried, version=0)
            return require_run(tx, new.id)
    return existing(store, new) or create(store, new, queue)


def existing(store: Store, new: NewRun) -> RunRow | None:
    """The run that already has this id. Raises if it was asked to do something else."""
    with store.read() as tx:
        if (run := runs.get(tx, new.id)) is None:
            return None
    before, now = submission_of(store, run), new.submission
    parts = {
        "flow": before.flow == now.flow,
        "input": (before.input, before.piped) == (now.input, now.piped),
        "folder": now.own_code != "program" or before.folder == now.folder,
        "variables": before.inputs == now.inputs,
        "file of items": before.files == now.files,
        "attached files": (before.attached, before.attached_by_item) == (now.attached, now.attached_by_item),
        "run to reuse": now.reuse in (None, before.reuse),
        "limit": before.limit == now.limit,
        "model": before.model == now.model,
        # If no budget is given, the run keeps its own. A different budget is refused, not silently ignored.
        "budget": now.budget in (before.budget, now.flow.get("budget")),
        "original": run.forked_from == new.original,
        "choice of what to do again": before.redone in (None, now.redone),
        "loop's budget": before.loop_budgets == now.loop_budgets,
        "cap": not new.original or before.flow != now.flow or before.plan == now.plan,
    }
    if changed := [name for name, same in parts.items() if not same]:
        how = f" ({change})" if (change := first_difference(before.flow, now.flow)) else ""
        raise InputError(
            f"The run `{run.id}` already exists, and its {' and '.join(changed)} differed{how}.",
            remedy=Remedy("Pick another id, or go on with it as it was: {}.", "resume", run.id),
            code="RUN_ID_TAKEN",
        )
    if new.max_wait and new.max_wait != run.max_wait:
        with store.write() as tx:
            runs.set_max_wait(tx, run.id, new.max_wait)
    # The same `07:00` given again at eight must not mean tomorrow.
    if new.economy and new.economy.given != run.economy_given:
        with store.write() as tx:
            runs.set_economy(tx, run.id, new.economy)
    if run.status in ("running", "failed") and (new.started_in or run.resumed_in):
        with store.write() as tx:
            return _asked_for_again(tx, require_run(tx, run.id, lock=True), new.started_in)
    return run


def _asked_for_again(tx: Transaction, run: RunRow, step: Parent | None) -> RunRow:
    """Handle a second start of an unfinished run, and return its updated row.

    For a live run, record which step is resuming it. A failed child begins a new epoch if its parent asks for
    it, and that parent has since been resumed, or it was the parent's step that ran out of time.
    """
    is_failed_child = run.status == "failed" and step is not None and run.parent_run == step.run_id
    if not run.ended:
        note_who_resumes(tx, run, step)
    elif is_failed_child and (
        family.PARENT_TIMED_OUT in str(run.failure)
        or events.has_ended_since(tx, str(run.parent_run), run.ended_at or 0)
    ):
        runs.begin_epoch(tx, require_text(run), run.queue, own=bool(run.own_queue))
    return require_run(tx, run.id)


def note_who_resumes(tx: Transaction, run: RunRow, step: Parent | None) -> None:
    """Record that `step` resumes the run, so that the run's new calls count against the step's budgets too.

    A step of the run's own parent needs no record, and gives the run the parent's. None clears the record.
    """
    if step is None:
        family.set_resumer(tx, run.id, None)
    elif step.run_id == run.parent_run:
        family.set_resumer(tx, run.id, family.resumer_of(tx, step.run_id))
    elif step.run_id != run.id:
        family.set_resumer(tx, run.id, Resumer(step.run_id, step.address, step.budgets))


@dataclass(frozen=True)
class ChildRun:
    flow: str
    workflow_id: str
    queue: str
    start: str | None
    """The workflow's encoded input. None if the run has ended, or is not the calling workflow's to start."""


def require_replies_to_drop(wanted: int, found: int) -> None:
    if wanted < 1:
        raise InputError("`drop_last` is a number of replies, from 1.")
    if not found:
        raise InputError(
            "`drop_last` is for replies that were given to your own code and would be replayed. This run has none."
        )
