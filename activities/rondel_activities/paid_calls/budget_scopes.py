"""Which budgets a step spends from."""

from __future__ import annotations

from dataclasses import dataclass

from rondel_activities.execution.stored_run import StoredRun
from rondel_core.flow.parts import Budget
from rondel_core.messages.tasks import RecordedTask
from rondel_store.runs.family import Resumer


@dataclass(frozen=True)
class BudgetScope:
    key: str
    """The key of its running total in the store."""
    name: str
    owner: str
    """The path of the loop that has the budget. Empty for a whole run's."""
    budget: Budget
    is_shared: bool = False
    """Other runs spend from it too: it is a parent's budget, or the daily cap."""


def scopes_of(task: RecordedTask, run: StoredRun, resumer: Resumer | None) -> list[BudgetScope]:
    """Every budget but the daily cap: those of the steps that started or resumed the run, its own, and its loops'."""
    own, submission = f"{task.run} {task.stamp}", run.submission
    outer = dict([*submission.parents_budgets, *(resumer.budgets if resumer else ())])
    scopes = [
        BudgetScope(key, "A parent run's budget", "", Budget(**limits), is_shared=True)
        for key, limits in outer.items()
        if not key.startswith(own)
    ]
    if submission.budget:
        scopes.append(BudgetScope(own, "The run's budget", "", Budget(**submission.budget)))
    return scopes + [
        BudgetScope(f"{own} {path}", f"The budget of `{path}`", path, run.budget(index))
        for index, path in task.budgets
    ]
