"""Checking what a flow does with its `repo`, and noting in the skeleton which steps change files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePosixPath

from rondel_core.flow.model import (
    CodingAgentStep,
    Flow,
    FlowStep,
    ForEachStep,
    OptimizeStep,
    ParallelStep,
    PromptStep,
    RepeatStep,
    ShellStep,
    Step,
)
from rondel_core.flow.parts import Repo
from rondel_core.flow.queries import is_for_repository, may_change_files, with_inner_steps
from rondel_core.messages.skeleton import Node, PlanSkeleton
from rondel_core.planning.constant_names import nesting
from rondel_core.planning.names import variables_of
from rondel_core.planning.plan import Finding, Location, Plan

_GIVE_A_REPO = "Add `repo: .` to the flow, or run it with --repo."


def wrong_paths(rules: Repo, at: Location) -> Iterator[Finding]:
    for key in ("only", "protect", "link"):
        for path in getattr(rules, key):
            parts = PurePosixPath(path.lstrip("/") if key != "link" else path).parts
            if not parts or {"..", ".git", "/"} & set(parts) or path.startswith(("!", "~")) or "{{" in path:
                message = (
                    f"`{key}` takes plain paths inside the repository, such as `src/**`, but has `{path}`."
                )
                yield Finding("INVALID_VALUE", message, (*at, key))


def changes_files(step: Step) -> bool:
    """Whether the step, or one inside it, may change the files of the copy that it runs in."""
    if isinstance(step, OptimizeStep):
        return step.optimize.repo is None and step.optimize.start is None
    return may_change_files(step) or any(map(changes_files, step.children()))


def runs_edits_at_once(step: Step) -> bool:
    if isinstance(step, ParallelStep):
        return len(step.parallel) > 1 and step.concurrency != 1 and changes_files(step)
    return isinstance(step, ForEachStep) and step.for_each.concurrency > 1 and changes_files(step)


def plan_repository(flow: Flow, plan: Plan) -> None:
    plan.root.has_repo = flow.repo is not None
    plan.errors += wrong_paths(flow.repo, ("repo",)) if flow.repo else ()
    for node, line, at in zip(plan.root.descendants(), nesting(flow), plan.locations, strict=True):
        step, is_in_optimize = line[-1], any(isinstance(each, OptimizeStep) for each in line[:-1])
        has_a_copy = flow.repo is not None or any(map(is_for_repository, line[:-1]))
        plan.errors += _misplaced(flow, line, at, has_a_copy=has_a_copy)
        if flow.repo and not is_in_optimize and runs_edits_at_once(step):
            fix = "Remove `concurrency`." if isinstance(step, ForEachStep) else "Put them in order."
            plan.refuse(
                "CONFLICTING_KEYS",
                f"`{step.id}` could change the files from several steps at once. {fix}",
                at,
            )
        if isinstance(step, RepeatStep) and has_a_copy:
            _mark_checks(step, node)
        if isinstance(step, ForEachStep) and flow.repo and not is_in_optimize:
            node.loop.changes_files = changes_files(step) or step.for_each.plan is not None
    for node, line in zip(plan.root.descendants(), nesting(flow), strict=True):
        if isinstance(step := line[-1], ForEachStep) and step.for_each.plan is not None:
            node.loop.plan = _plan_skeleton(step, node)


def _misplaced(flow: Flow, line: tuple[Step, ...], at: Location, *, has_a_copy: bool) -> Iterator[Finding]:
    match step := line[-1]:
        case FlowStep() if step.flow.repo:
            yield Finding("CONFLICTING_KEYS", "Only the outermost flow can have `repo`. Move it there.", at)
        case CodingAgentStep() if not has_a_copy:
            yield Finding(
                "MISSING_KEY", f"A coding agent works in a copy of a repository. {_GIVE_A_REPO}", at
            )
        case ForEachStep() if step.for_each.plan is not None:
            if flow.repo is None:
                yield Finding("MISSING_KEY", f"A plan's tasks are ticked in a repository. {_GIVE_A_REPO}", at)
            elif any(each.kind in ("for_each", "repeat", "optimize") for each in line[:-1]):
                yield Finding(
                    "CONFLICTING_KEYS", "A `for_each` over a plan cannot be inside another loop.", at
                )
            elif not changes_files(step):
                message = "No step of this loop can change a file, so no task could pass. Give a prompt the tool `edit_file`."
                yield Finding("MISSING_KEY", message, at)
        case OptimizeStep() if (
            step.optimize.repo is None and step.optimize.start is None and flow.repo is None
        ):
            message = "`optimize` needs exactly one of `repo` (a git repository) and `start` (a text), "
            message += "unless the flow has `repo`."
            yield Finding("MISSING_KEY", message, (*at, "optimize"))


def _mark_checks(loop: RepeatStep, node: Node) -> None:
    """Mark the commands that the loop's check reads, if some other step of the loop makes the changes."""
    read = {*node.loop.check_reads, *(name for each in node.loop.conditions for name in each.reads)}
    checks = [
        (step, inner)
        for step, inner in zip(loop.repeat.steps, node.steps, strict=True)
        if isinstance(step, ShellStep) and step.variable in read and not step.metered
    ]
    has_an_editor = any(
        changes_files(step) for step in loop.repeat.steps if all(step is not each for each, _ in checks)
    )
    for _, inner in checks:
        inner.only_checks = has_an_editor


def _plan_skeleton(step: ForEachStep, node: Node) -> PlanSkeleton:
    speakers = (
        each for each in with_inner_steps(step.children()) if isinstance(each, PromptStep | CodingAgentStep)
    )
    found = PlanSkeleton(next((each.variable for each in speakers if may_change_files(each)), None))
    made_here = set(variables_of(step.children()))
    for position, inner in enumerate(node.steps):
        checks = [each for each in inner.steps if each.only_checks]
        reads = {name for each in checks for name in (*each.reads, *(each.when or ()))}
        needs = reads | set(inner.loop.check_reads) - {each.variable for each in checks}
        is_plain = inner.loop.conditions and all(each.kind == "check" for each in inner.loop.conditions)
        if (
            checks
            and is_plain
            and needs.isdisjoint({*made_here, "previous", "previous_result", "best", "feedback"})
        ):
            found.check, found.check_varies = position, bool(needs - {"input", "run"})
    return found
