"""The runs that a step's own code starts."""

from __future__ import annotations

from collections import Counter

from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault
from rondel_activities.paid_calls.budget_scopes import BudgetScope, scopes_of
from rondel_core.billing.budgets import BUDGET
from rondel_core.flow.parts import Budget
from rondel_core.functions import Parent
from rondel_core.messages.endings import Failure
from rondel_core.messages.refs import word
from rondel_core.messages.tasks import FunctionTask
from rondel_core.text import counted
from rondel_store.billing import spending
from rondel_store.db.transaction import Transaction
from rondel_store.runs import events, family, runs


class ChildRuns:
    def __init__(self, task: FunctionTask, run: StoredRun) -> None:
        self._task, self._run = task, run
        self._started: Counter[str] = Counter()
        self._calls_at_first: int | None = None
        """How many replies the step's children had paid for when this pass started its first."""

    def __len__(self) -> int:
        return self._started.total()

    def parent_for(self, tx: Transaction, digest: str) -> Parent:
        """Describe the step as the parent of a child run.

        The description is the same after a crash. So a child with no id of its own gets the same id again,
        and continues instead of starting anew.
        """
        task = self._task
        if not self._started:
            self._calls_at_first = family.answered_calls_below(tx, task.run, task.address)
        self._started[digest] += 1
        place = f"{task.address} {digest} {self._started[digest]}"
        budgets = [(scope.key, scope.budget.model_dump(exclude_none=True)) for scope in self._scopes(tx)]
        return Parent(task.run, task.stamp, task.address, budgets, place)

    def have_paid_in_this_pass(self, tx: Transaction) -> bool:
        before, task = self._calls_at_first, self._task
        return before is not None and family.answered_calls_below(tx, task.run, task.address) > before

    def budget_fault(self, tx: Transaction) -> Fault | None:
        """Give a budget fault if a child run was stopped by one of this step's budgets.

        Such a child did less than was asked of it, so the step has not succeeded.
        """
        task = self._task
        spent = family.budgets_that_stopped_children(tx, task.run, task.address)
        # The child may have met the cap of an earlier day than today, which is not among the step's scopes.
        days = [
            BudgetScope(key, "The daily cap", "", Budget(), is_shared=True)
            for key in spent
            if spending.is_a_day(key)
        ]
        for scope in (each for each in (*self._scopes(tx), *days) if each.key in spent):
            if scope.is_shared:
                family.note_stopped_by(tx, task.run, scope.key)
            message = f"{scope.name} ran out in the run `{spent[scope.key]}`, which this step started."
            return Fault(message, BUDGET, "never", scope.owner)
        return None

    def note_end(self, tx: Transaction, *, ran_out_of_time: bool) -> None:
        task = self._task
        if ran_out_of_time:
            # They fail, and are not cancelled, so that they can go on if the step is tried again.
            late = Failure(family.PARENT_TIMED_OUT, word("The step that it worked for ran out of time."))
            for child in family.working_for_step(tx, task.run, task.address):
                runs.end(tx, child, "failed", early=True, failure=late)
        if short := family.children_that_fell_short(tx, task.run, task.address):
            label = self._run.step(task.node).label
            message = (
                f"`{label}` started {counted(len(short), 'run')} that did not pass, such as `{short[0]}`."
            )
            events.warn(tx, task.run, label, task.path, message)

    def _scopes(self, tx: Transaction) -> list[BudgetScope]:
        return scopes_of(self._task, self._run, family.resumer_of(tx, self._task.run))
