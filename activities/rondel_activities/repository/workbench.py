"""Running a function in a copy of a repository, and recording the files that it leaves."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from rondel_activities.builtin.command_value import Ended, failure_of
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault
from rondel_activities.repository.commands import Commands, is_confined
from rondel_activities.repository.rules import forbidden_changes, scripts_of_checks
from rondel_activities.tools.results import ToolResult
from rondel_core.errors import StepError
from rondel_core.flow.model import OptimizeStep
from rondel_core.flow.parts import Repo
from rondel_core.functions import Invocation
from rondel_core.messages.refs import NewValues
from rondel_core.messages.results import FunctionResult
from rondel_core.messages.skeleton import ROOT
from rondel_core.messages.tasks import FunctionTask
from rondel_core.text import printable
from rondel_repositories.checkouts import Checkout
from rondel_repositories.clones import Clone
from rondel_repositories.copies import Copy
from rondel_repositories.git import GitError
from rondel_store.runs.values import Values

FLOWS_COPY = "work"


class SetupError(Fault):
    def __init__(self, ended: Ended) -> None:
        super().__init__(f"`setup` failed. {failure_of(ended).message}", "SETUP_FAILED")
        self.ended = ended


@dataclass
class WorkFiles:
    """A copy, with the files that one call must find there."""

    commands: Commands
    commit: str
    files: str | None = None
    keeps_edits: bool = False
    is_measuring: bool = False
    undoes_forbidden: bool = False
    """In the flow's own copy, a change that breaks a rule is undone. A try that has one is dropped instead."""
    check_scripts: Sequence[str] = ()
    begins_a_sample: bool = False
    """Whether this is the first function of a sample, with no other running beside it.

    The copy is then reset completely, since anything extra in it was left by an interrupted attempt.
    """

    @property
    def copy(self) -> Copy:
        return self.commands.copy

    def provide(self, *, to_change: bool, for_model: bool = False) -> None:
        try:
            self.copy.provide(
                self.commit, self.files, to_change=to_change, afresh=self.begins_a_sample, for_model=for_model
            )
        except (GitError, OSError) as error:
            raise Fault(f"The repository's copy could not be made: {error}", GitError.code) from None

    def set_up(self, key: str, abandoned: Future[None], *, for_model: bool = False) -> None:
        """Run `setup` in the provided copy, unless what it left is up to date. Raises `SetupError`."""

        def run_setup() -> None:
            if (ended := self.commands.run(setup or "", key, abandoned)).code:
                raise SetupError(ended)

        if setup := self.commands.rules.setup:
            self.copy.prepare(setup, run_setup, self.commit, self.files, for_model=for_model)

    def undo_forbidden(self, tree: str | None = None) -> str | None:
        """Undo the changes that `only` or `protect` forbids, and say so. `tree` is the files now, if known."""
        rules, copy, before = self.commands.rules, self.copy, self.files or self.commit
        if not (self.undoes_forbidden and (rules.only or rules.protect or self.check_scripts)):
            return None
        paths, said = forbidden_changes(
            copy.clone, rules, copy.checkout.prefix, before, tree or self.tree_now(), self.check_scripts
        )
        if paths:
            copy.take_from(before, paths)
        return said and f"{said} That change was undone."

    def review_tool_call(self, written: str | None) -> ToolResult | None:
        """What a model must be told of the edits that its call has just made. `written` is a file tool's path."""
        try:
            tree = self.tree_now()
        except StepError as error:
            self.provide(to_change=True, for_model=True)
            why = f"Error: this call was undone, since its files could not be stored. {error.message}"
            return ToolResult(why, failed=True)
        if undone := self.undo_forbidden(tree):
            return ToolResult(f"Error: this call {undone}", failed=True)
        path = PurePosixPath(self.copy.checkout.prefix, written or "")
        if written and any(map(path.is_relative_to, self.copy.ignored_files())):
            return ToolResult(f"Git ignores {written}, so it will not be checked or committed.")
        return None

    def refuse_write(self, path: Path, abandoned: Future[None]) -> None:
        """Stop a Python function that is about to write where it would do harm.

        That is the copy once the function has been given up, since another step may be using it. In a flow with
        `repo` it is also the user's checkout.
        """
        checkout, commands = self.copy.checkout, self.commands
        if abandoned.done() and path.is_relative_to(self.copy.top.resolve()):
            raise PermissionError(f"This function's step has ended, so it can no longer write {path}.")
        if not (self.undoes_forbidden and commands.rules.sandbox):
            return
        allowed = [*commands.private, *checkout.paths_named(commands.rules.writable)]
        is_allowed = "__pycache__" in path.parts or any(
            path.is_relative_to(each.resolve()) for each in allowed
        )
        if path.is_relative_to(checkout.top) and not is_allowed:
            raise PermissionError(
                f"{path} is in your checkout, and this run works in a copy. "
                "Write under rondel.workspace(), or name the path under `writable`."
            )

    def tree_now(self) -> str:
        return self.copy.snapshot(is_last=False)

    def redo(self, before: str, after: str) -> None:
        self.copy.take_from(after, self.copy.clone.changed(before, after))


def rules_of(run: StoredRun, node: int) -> Repo:
    """The rules of the flow's `repo`, or of the `optimize` at `node`."""
    step = None if node == ROOT else run.step(node)
    rules = step.optimize.rules(run.flow.repo) if isinstance(step, OptimizeStep) else run.flow.repo
    assert rules is not None
    return rules


def commands_in(
    context: WorkerContext,
    run: StoredRun,
    rules: Repo,
    clone: Clone,
    checkout: Checkout,
    name: str,
    owner: str = "",
) -> Commands:
    copy = Copy(clone, checkout, name, owner, shares_links=is_confined(rules))
    store = [Path(context.store.driver.place + ending) for ending in ("", "-wal", "-shm")]
    held_out = run.submission.held_out_files if name.startswith("try") else ()
    dotenvs = [Path(folder, ".env") for folder in (run.submission.folder or "", Path.cwd())]
    return Commands(
        copy,
        rules,
        context.settings,
        [
            context.settings.home,
            *(each for each in (*store, *dotenvs, *map(Path, held_out)) if each.is_file()),
        ],
    )


def files_for(task: FunctionTask, run: StoredRun, stored: Values, context: WorkerContext) -> WorkFiles | None:
    if (bench := task.workbench) is None or bench.checkout is None:
        return None
    is_flows, is_measuring = bench.node == ROOT, bench.candidate is None
    name = (
        FLOWS_COPY if is_flows else f"measure{bench.lane or ''}" if is_measuring else f"try{bench.candidate}"
    )
    clone, checkout = (
        Clone(context.settings.home, task.run, task.stamp, bench.loop),
        Checkout(**stored.resolve(bench.checkout)),
    )
    return WorkFiles(
        commands_in(context, run, rules_of(run, bench.node), clone, checkout, name, bench.owner),
        stored.resolve(bench.commit),
        stored.resolve(bench.files),
        keeps_edits=not (is_measuring or (task.role == "step" and run.node(task.node).only_checks)),
        is_measuring=is_measuring,
        undoes_forbidden=is_flows,
        check_scripts=scripts_of_checks(run) if is_flows else (),
        begins_a_sample=is_measuring and not (bench.slowest or task.width > 1),
    )


@dataclass(frozen=True)
class Use:
    """How a call uses its copy."""

    may_write: bool
    needs_setup: bool
    is_a_models: bool
    """A model decides what the call does."""
    is_the_whole_run: bool


def on_workbench(
    work: Callable[[], tuple[FunctionResult, str]],
    files: WorkFiles | None,
    use: Use,
    new: NewValues,
    invocation: Invocation,
    when_setup_fails: Callable[[SetupError], FunctionResult],
) -> tuple[FunctionResult, str]:
    """Run `work` in the copy, and record how long it took and which files it left.

    The copy is first reset to the files of the last recorded result. That undoes changes made by an
    interrupted attempt or a failed step, which no result records.
    """
    began = time.monotonic()
    if files:
        invocation.write_guard = partial(files.refuse_write, abandoned=invocation.abandoned)
        # What one step of `measure` builds is there for the next.
        is_dirtied = use.may_write and not files.is_measuring
        files.provide(to_change=is_dirtied, for_model=use.is_a_models)
        try:
            if use.needs_setup:
                files.set_up(invocation.key, invocation.abandoned, for_model=use.is_a_models)
        except SetupError as error:
            if not use.is_a_models:
                return when_setup_fails(error), "`setup` failed"
            files.provide(to_change=is_dirtied, for_model=True)  # The model may be about to mend the cause.
        invocation.files = files if files.keeps_edits and use.may_write else None
    result, summary = work()
    result.seconds = max(0.01, round(time.monotonic() - began, 2))
    # An abandoned call takes no snapshot, because another call may already be using the copy.
    if files and invocation.files and not invocation.abandoned.done():
        try:
            if undone := files.undo_forbidden():
                invocation.warnings.append(f"A step {undone}")
            result.files = new.add(files.copy.snapshot())
            if use.is_the_whole_run and (ignored := files.copy.ignored_files()):
                invocation.warnings.append(
                    f"Git ignores {printable(', '.join(ignored[:5]))}, so what was written there is not on the branch, and "
                    "goes with the copy. To keep such files, write them to a path under `writable`."
                )
        except (StepError, GitError, OSError) as error:
            raise Fault(f"Its files could not be stored. {error}", "BAD_TRY", "never") from None
    return result, summary
