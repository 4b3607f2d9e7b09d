"""Running a stage: a piece of the work that Rondel does around the user's steps. Also the stages that open a clone."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from rondel_activities.execution import claiming
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.in_flight import RetryAfter, Work
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault
from rondel_activities.repository.commands import is_sandboxed
from rondel_activities.repository.workbench import rules_of
from rondel_core.flow.parts import Repo
from rondel_core.messages.refs import NewValues, Ref
from rondel_core.messages.results import FunctionResult, NoResult
from rondel_core.messages.tasks import StageTask
from rondel_core.optimizing.paths import configures_tests
from rondel_core.text import excerpt, printable
from rondel_repositories.checkouts import Checkout, read_checkout
from rondel_repositories.clones import Clone
from rondel_store.db.transaction import Transaction
from rondel_store.runs import events, runs
from rondel_store.runs.values import Values

_FILES_LISTED = 50
_NOT_CONFINED = (
    "This system's sandbox does not work here, so commands in the repository's copy are not confined: they can "
    "read and write whatever you can. Linked paths are copied, and not shared."
)


class Stages:
    """One public method for each stage. Each returns its results as references."""

    def __init__(self, context: WorkerContext, task: StageTask, run: StoredRun, stored: Values) -> None:
        self._context, self._task, self._run = context, task, run
        self._names, self._given = run.variables(stored, task.names), stored.resolve(task.given)
        self._clone = Clone(context.settings.home, task.run, task.stamp, self._loop_of_clone())
        self._originals = list(self._clones_of_originals(stored.tx)) if task.stage == "open" else []
        self.new = NewValues()
        self.events: list[tuple[str, str, dict[str, Any]]] = []
        """The type, the path and the data of each event to add."""
        self.warnings: list[str] = []
        self.abandoned: Future[None] = Future()

    @staticmethod
    def request_of(task: StageTask, run: StoredRun) -> Any:
        """All that decides the stage's result. A fork reuses its original's result if this is equal."""
        raise NotImplementedError

    def _loop_of_clone(self) -> str:
        return self._task.loop

    @property
    def _rules(self) -> Repo:
        return rules_of(self._run, self._task.node)

    @property
    def _checkout(self) -> Checkout:
        return Checkout(**self._given["checkout"])

    def open(self) -> dict[str, Ref]:
        checkout, rules = self._checkout, self._rules
        if not self._clone.git_dir.is_dir():
            if (original := next((each for each in self._originals if each.git_dir.is_dir()), None)) is None:
                message = "The original's private clone is gone, so this fork has no files to go on from. Start a new run."
                raise Fault(message, "GIT_FAILED", "never")
            self._clone.inherit(original)
        notes = [left_out(checkout)] + [
            f"`{key}`: no tracked file fits `{pattern}`."
            for key in ("only", "protect")
            for pattern in getattr(rules, key)
            if checkout.fits_no_file(pattern)
        ]
        sandboxed = is_sandboxed(rules)
        self.warnings += [_NOT_CONFINED] if rules.sandbox and not sandboxed else []
        opened = {"repo": checkout.top, "start_commit": checkout.start, "sandboxed": sandboxed}
        self.events.append(
            ("repository_opened", self._task.loop, opened | {"notes": list(filter(None, notes))})
        )
        return {}

    def _take_start(self) -> Checkout:
        rules = self._rules
        checkout = read_checkout(self._run.folder(rules.path, self._names), rules.link, rules.writable)
        checkout.find_back_links()
        checkout.start = self._clone.take_start(checkout)
        return checkout

    def _changes_up_to(self, checkout: Checkout, commit: str) -> dict[str, Any]:
        files = [printable(path) for path in self._clone.changed(checkout.start, commit)]
        return {
            "start_commit": checkout.start,
            "had_uncommitted_edits": checkout.start != checkout.head,
            "files_changed": len(files),
            "files": files[:_FILES_LISTED],
            "test_settings": [path for path in files if configures_tests(path)][:_FILES_LISTED],
            "clone": str(self._clone.git_dir),
        }

    def _move_flows_branch(self, checkout: Checkout, commit: str) -> str:
        branch = self._clone.publish(checkout, commit)
        commits = int(self._clone.git("rev-list", "--count", f"{checkout.start}..{commit}"))
        moved = self._changes_up_to(checkout, commit) | {"branch": branch, "commits": commits}
        self.events.append(("branch_moved", "", moved))
        return branch

    def _clones_of_originals(self, tx: Transaction) -> Iterator[Clone]:
        row = runs.get(tx, self._task.run)
        while row and row.forked_from and (row := runs.get(tx, row.forked_from)):
            yield Clone(self._context.settings.home, row.id, row.stamp, self._loop_of_clone())


async def run_stage(
    context: WorkerContext, kind: type[Stages], task: StageTask, work: Work
) -> FunctionResult | NoResult | RetryAfter:
    run, label = await context.run_of(task), await context.name_step(task)
    request_key = NewValues().add(kind.request_of(task, run))
    if known := await context.writer.write(
        task.run, lambda tx: claiming.known_result(tx, context, task, request_key)
    ):
        return known
    try:
        stages = await context.read(task, lambda _, stored: kind(context, task, run, stored))
        do: Callable[[], dict[str, Ref]] = getattr(stages, task.stage)
        try:
            async with work.within(math.inf):
                result = FunctionResult(variables=await asyncio.to_thread(do))
        finally:
            stages.abandoned.cancel()
    except Exception as error:
        if work.cut_by:
            return RetryAfter("CALL_CLOSED", claiming.SOON)
        return await claiming.fail_unclaimed(context, task, label, error)

    def conclude(tx: Transaction) -> FunctionResult | NoResult:
        if halt := context.admit(tx, task):
            return halt
        if (ended := claiming.record(tx, task, result, stages.new, request_key)) is result:
            for event, path, data in stages.events:
                events.add(tx, task.run, event, label, path, **data)
            for warning in stages.warnings:
                events.warn(tx, task.run, label, task.path, warning)
        return ended

    return await context.writer.write(task.run, conclude)


def commit_message(subject: str, summary: str, name: str) -> str:
    return "\n\n".join(dict.fromkeys(filter(None, (excerpt(subject, 72) or name, summary, name)))) + "\n"


def left_out(checkout: Checkout) -> str:
    if not checkout.untracked:
        return ""
    names = printable(", ".join(checkout.untracked))
    return f"Untracked files are left out: {names}. If the steps need them, use `git add` or `link`."
