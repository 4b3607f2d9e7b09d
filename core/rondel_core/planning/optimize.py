"""Checking an `optimize` step, and making its skeleton."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from rondel_core.flow.model import Optimize, OptimizeStep, ShellStep, Step
from rondel_core.flow.parts import Repo
from rondel_core.flow.queries import with_inner_steps
from rondel_core.messages.skeleton import LoopSkeleton, Node, OptimizeSkeleton
from rondel_core.planning.names import OPTIMIZES_OWN, Visible, variables_of
from rondel_core.planning.plan import Finding, Location, Plan
from rondel_core.planning.reads import Reads, union
from rondel_core.planning.repository import runs_edits_at_once, wrong_paths

_FIELDS_OF_BEST = frozenset({"value", "score"})


def plan_optimize(
    step: OptimizeStep,
    node: Node,
    visible: Visible,
    at: Location,
    plan: Plan,
    reads: Reads,
    plan_steps: Callable[[list[Step], Visible, Location], list[Node]],
) -> None:
    loop, measured = step.optimize, variables_of(step.optimize.measure)
    clashes = () if reads.around[0].open_scope else _clashes(loop, visible, at)
    plan.errors += [*_wrong_keys(loop, at), *_wrong_paths(loop, at), *_wrong_steps(loop, at), *clashes]
    inside = replace(visible.plus({"iteration", "best"}), body=visible.body | _FIELDS_OF_BEST | set(measured))
    measuring = inside.plus({"draft"})
    node.steps = [
        *plan_steps(loop.propose, inside.plus({"candidate", "idle", "tries"}), (*at, "propose")),
        *plan_steps(loop.measure, measuring, (*at, "measure")),
    ]
    scoring = [
        reads.expression(source, measuring.after(loop.measure), (*at, key))
        for key in ("require", "minimize", "maximize")
        if (source := getattr(loop, key)) is not None
    ]
    commands = {
        each.variable
        for each in loop.measure
        if isinstance(each, ShellStep) and not (each.as_text or each.json_)
    }
    for name, place in plan.dotted_reads:
        if place == (*at, "require") and name in commands:
            message = f"`require`: a command's whole value is true even when it fails. Write `{name}.ok`."
            plan.refuse("INVALID_EXPRESSION", message, place)
    opening = [] if loop.start is None else reads.expression(loop.start, visible, (*at, "start"))
    conditions, check_reads = reads.conditions(loop.until, inside.plus({"idle", *measured}), at)
    is_share = isinstance(loop.min_gain, str)
    node.loop = LoopSkeleton(
        cap=loop.max_iterations,
        conditions=conditions,
        check_reads=check_reads,
        scored=loop.objective is not None,
        minimizes=loop.minimize is not None,
        body_names=measured,
        concurrency=loop.candidates,
        opening_reads=union(opening, reads.template(loop.repo, visible, (*at, "repo"))),
        patience=loop.patience,
        min_gain=float(str(loop.min_gain).rstrip("%")) / (100 if is_share else 1),
        optimize=OptimizeSkeleton(
            proposing=len(loop.propose),
            in_repository=loop.start is None,
            on_flows_files=loop.repo is None and loop.start is None,
            candidates=loop.candidates,
            samples=loop.samples,
            gain_is_share=is_share,
            score_reads=union(*scoring),
            has_require=loop.require is not None,
        ),
    )


def _wrong_keys(loop: Optimize, at: Location) -> Iterator[Finding]:
    if loop.repo is not None and loop.start is not None:
        message = "`optimize` needs exactly one of `repo` (a git repository) and `start` (a text)."
        yield Finding("CONFLICTING_KEYS", message, at)
    if loop.minimize is not None and loop.maximize is not None:
        yield Finding("CONFLICTING_KEYS", "Use one of `minimize` and `maximize`.", (*at, "maximize"))
    if loop.objective is None and loop.require is None:
        yield Finding("MISSING_KEY", "Say what is better, with `minimize`, `maximize` or `require`.", at)
    for key in ("until", "min_gain") if loop.objective is None else ():
        if getattr(loop, key):
            message = (
                f"`{key}` needs `minimize` or `maximize`. Without one, the loop ends once `require` holds."
            )
            yield Finding("CONFLICTING_KEYS", message, (*at, key))


def _wrong_paths(loop: Optimize, at: Location) -> Iterator[Finding]:
    for key in sorted(loop.model_fields_set & Repo.model_fields.keys()) if loop.repo is None else ():
        if getattr(loop, key) == Repo.model_fields[key].default:
            continue
        if loop.start is not None:
            yield Finding("CONFLICTING_KEYS", f"`{key}` is for a `repo`. Remove it.", (*at, key))
        elif key not in ("only", "protect"):
            yield Finding(
                "CONFLICTING_KEYS",
                f"This loop works on the flow's files, so put `{key}` in the flow's `repo`.",
                (*at, key),
            )
    yield from wrong_paths(loop.rules(None), at)


def _wrong_steps(loop: Optimize, at: Location) -> Iterator[Finding]:
    for key in ("propose", "measure"):
        for step in with_inner_steps(getattr(loop, key)):
            if isinstance(step, OptimizeStep):
                message = f"`{step.id}` is an `optimize` inside another. Put them one after the other."
                yield Finding("INVALID_VALUE", message, (*at, key))
    for step in with_inner_steps(loop.propose if loop.start is None else []):
        if runs_edits_at_once(step):
            message = (
                f"`{step.id}` could change one try's files from several steps at once. "
                "Run them in order, and use `candidates` for several tries at once."
            )
            yield Finding("CONFLICTING_KEYS", message, (*at, "propose"))


def _clashes(loop: Optimize, visible: Visible, at: Location) -> Iterator[Finding]:
    taken = {
        at: visible.earlier,
        (*at, "propose"): variables_of(loop.propose),
        (*at, "measure"): variables_of(loop.measure),
    }
    for place, names in taken.items():
        own = OPTIMIZES_OWN | (_FIELDS_OF_BEST if place[-1] == "measure" else frozenset())
        for name in sorted(own.intersection(names)):
            what = "an input or an earlier step" if place == at else f"a step of `{place[-1]}`"
            message = f"`optimize` has its own `{name}`, so {what} cannot have that name. Rename it."
            yield Finding("RESERVED_NAME", message, place, name)
