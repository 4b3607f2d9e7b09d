"""Checking an `optimize` step, and making its skeleton."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Literal

from rondel_core.flow.model import (
    Flow,
    JudgeStep,
    Optimize,
    OptimizeStep,
    PromptStep,
    SetStep,
    Step,
    as_for_each,
)
from rondel_core.flow.parts import Repo
from rondel_core.flow.queries import calls_a_model, deciding_field, functions_of, with_inner_steps
from rondel_core.languages.expressions.library import CALLBACK_METHODS, LIST_METHODS
from rondel_core.messages.skeleton import EVERYTHING, LoopSkeleton, Node, OptimizeSkeleton
from rondel_core.planning.for_each import plan_source
from rondel_core.planning.names import OPTIMIZES_OWN, WITH_CASES, Visible, variables_of
from rondel_core.planning.plan import Finding, Location, Plan
from rondel_core.planning.reads import Reads, union
from rondel_core.planning.repository import runs_edits_at_once, wrong_paths

_FIELDS_OF_BEST = frozenset({"value", "score"})
_SOME_ROWS_OF = re.compile(r"([\w.]+?)(?:$|\.(?:filter|slice|concat)\()")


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
    plan.errors += _wrong_with_cases(loop, at)
    # With cases, each step of `measure` has a value for each case, so `best` holds none of them.
    kept = set() if loop.cases else set(measured)
    inside = replace(visible.plus({"iteration", "best"}), body=visible.body | _FIELDS_OF_BEST | kept)
    proposing = inside.plus({"candidate", "idle", "tries", *(["failures"] if loop.cases else [])})
    measuring = inside.plus({"draft", *(["case"] if loop.cases else [])})
    node.steps = [
        *plan_steps(loop.propose, proposing, (*at, "propose")),
        *plan_steps(loop.measure, measuring, (*at, "measure")),
        *plan_steps(loop.confirm, inside.plus({"draft", *kept}), (*at, "confirm")),
    ]
    scoring = [
        reads.expression(source, measuring.after(loop.measure), (*at, key))
        for key in ("require", "minimize", "maximize")
        if (source := getattr(loop, key)) is not None
    ]
    deciding = {each.variable: field for each in loop.measure if (field := deciding_field(each))}
    for name, place in plan.dotted_reads:
        if place == (*at, "require") and name in deciding:
            message = f"`require`: `{name}` is true however that step went. Write `{name}.{deciding[name]}`."
            plan.refuse("INVALID_EXPRESSION", message, place)
    opening = [] if loop.start is None else reads.expression(loop.start, visible, (*at, "start"))
    for key, source in loop.case_sources.items():
        opening += plan_source(as_for_each(source), visible, (*at, key), plan, reads)
    plan.errors += _held_out_cases_in_sight(loop, reads.around[-1], plan, at)
    plan.errors += _unheard_judges(loop, plan, (*at, "confirm"))
    conditions, check_reads = reads.conditions(loop.until, inside.plus({"idle", *kept}), at)
    samples = loop.samples or usual_samples(loop)
    is_share = isinstance(loop.min_gain, str)
    node.loop = LoopSkeleton(
        cap=loop.max_iterations,
        conditions=conditions,
        check_reads=check_reads,
        scored=loop.objective is not None,
        minimizes=loop.minimize is not None,
        body_names=measured,
        concurrency=loop.candidates * loop.concurrency,
        opening_reads=union(opening, reads.template(loop.repo, visible, (*at, "repo"))),
        patience=loop.patience,
        min_gain=float(str(loop.min_gain).rstrip("%")) / (100 if is_share else 1),
        optimize=OptimizeSkeleton(
            proposing=len(loop.propose),
            in_repository=loop.start is None,
            on_flows_files=loop.repo is None and loop.start is None,
            candidates=loop.candidates,
            samples=samples,
            gain_is_share=is_share,
            score_reads=union(*scoring),
            has_require=loop.require is not None,
            confirming=len(loop.confirm),
            measures_with=measures_with(loop),
            rechecks_best=samples != 1,
            probes=loop.probe and loop.start is None,
            has_cases=loop.cases is not None,
            case_fields=_case_fields(node, plan, at),
            cases_at_once=loop.concurrency,
            has_own_items=has_own_items(loop),
        ),
    )


def _case_fields(node: Node, plan: Plan, at: Location) -> list[str]:
    reads = [name.split(".") for name, place in plan.dotted_reads if place[: len(at)] == at]
    is_all_seen = any(EVERYTHING in each.reads + each.tool_reads for each in node.descendants())
    return (
        [] if is_all_seen or ["case"] in reads else sorted({read[1] for read in reads if read[0] == "case"})
    )


def measures_with(loop: Optimize) -> Literal["expressions", "commands", "models"]:
    steps = list(with_inner_steps(loop.measure))
    if any(map(calls_a_model, steps)):
        return "models"
    runs_something = (step.kind in ("shell", "call", "approval") or functions_of(step) for step in steps)
    return "commands" if any(runs_something) else "expressions"


def has_own_items(loop: Optimize) -> bool:
    batches = (step for step in with_inner_steps(loop.measure) if step.kind == "for_each")
    return not loop.cases and any(map(calls_a_model, with_inner_steps(batches)))


def usual_samples(loop: Optimize) -> int | None:
    """The number of samples if `samples` is not set, or None if it follows from the noise."""
    if loop.objective is None or measures_with(loop) == "expressions":
        return 1
    return 2 if has_own_items(loop) else None


def _wrong_with_cases(loop: Optimize, at: Location) -> Iterator[Finding]:
    if loop.cases is None:
        for key in (
            each
            for each in ("held_out", "concurrency")
            if getattr(loop, each) != Optimize.model_fields[each].default
        ):
            yield Finding("CONFLICTING_KEYS", f"`{key}` is for `cases`. Add them, or remove it.", (*at, key))
    elif loop.objective is None:
        yield Finding(
            "MISSING_KEY", "With `cases`, give each case a score, with `maximize` or `minimize`.", at
        )
    elif loop.samples:
        message = "With `cases`, a try is measured on as many of them as it takes. Remove `samples`."
        yield Finding("CONFLICTING_KEYS", message, (*at, "samples"))


def _held_out_cases_in_sight(loop: Optimize, flow: Flow, plan: Plan, at: Location) -> Iterator[Finding]:
    """Find where `propose` reads the variable that the held-out cases come from."""
    if not (loop.cases and loop.held_out):
        return
    key, inside = "held_out" if "held_out" in loop.case_sources else "cases", (*at, "propose")
    sources = {_without_methods(name) for name, place in plan.dotted_reads if place == (*at, key, "over")}
    sources |= _with_the_same_rows(sources, flow)
    for name, place in plan.dotted_reads:
        read = _without_methods(name)
        if place[: len(inside)] == inside and any(
            f"{one}.".startswith(f"{other}.")
            for source in sources
            for one, other in ((read, source), (source, read))
        ):
            message = (
                f"`propose` reads `{read}`, which has the held-out cases in it. Read `failures` instead."
            )
            yield Finding("HELD_OUT_IN_SIGHT", message, place, read)


def _with_the_same_rows(sources: set[str], flow: Flow) -> set[str]:
    """The variables that `set` steps copied these sources from, or to."""
    copies = [
        (step.variable, found[1])
        for step in with_inner_steps(flow.steps)
        if isinstance(step, SetStep) and step.variable and (found := _SOME_ROWS_OF.match(step.set.strip()))
    ]
    origins, made = set(sources), set(sources)
    for copy, original in copies:
        made |= {copy} if original in made else set()
    for copy, original in reversed(copies):
        origins |= {original} if copy in origins else set()
    return origins | made


def _unheard_judges(loop: Optimize, plan: Plan, at: Location) -> Iterator[Finding]:
    read = {name.partition(".")[0] for name, place in plan.dotted_reads if place[: len(at)] == at}
    for position, step in enumerate(loop.confirm[:-1]):
        if isinstance(step, JudgeStep) and read.isdisjoint([step.variable, "previous_result"]):
            message = (
                "Only the last step of `confirm` decides, so this judge's no would not count. "
                f"Put it last, or end with a `set` that reads `{step.variable}.passed`."
            )
            yield Finding("INVALID_VALUE", message, (*at, position))


def _without_methods(dotted: str) -> str:
    name, *fields = dotted.split(".")
    return ".".join([name, *takewhile(lambda field: field not in LIST_METHODS | CALLBACK_METHODS, fields)])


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
    if loop.confirm and isinstance(last := loop.confirm[-1], PromptStep) and not (last.json_ or last.schema_):
        message = "The last step of `confirm` decides, and a reply is neither true nor false. End with a `judge` or a `set`."
        yield Finding("INVALID_VALUE", message, (*at, "confirm"))
    for key in ("propose", "measure", "confirm"):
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
        (*at, "confirm"): variables_of(loop.confirm),
    }
    for place, names in taken.items():
        own = OPTIMIZES_OWN | (_FIELDS_OF_BEST if place[-1] == "measure" else frozenset())
        own |= WITH_CASES if loop.cases else frozenset()
        for name in sorted(own.intersection(names)):
            what = "an input or an earlier step" if place == at else f"a step of `{place[-1]}`"
            message = f"`optimize` has its own `{name}`, so {what} cannot have that name. Rename it."
            yield Finding("RESERVED_NAME", message, place, name)
