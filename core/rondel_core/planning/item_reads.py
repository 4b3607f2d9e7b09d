"""What the steps of a `for_each` read of each item, and those of an `optimize` of each case."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rondel_core.errors import InputError
from rondel_core.flow.model import FlowStep, ForEachStep, IfStep, Step
from rondel_core.languages.field_reads import (
    Context,
    FieldRead,
    condition_reads,
    expression_tree,
    field_reads,
    given,
    path_of,
)
from rondel_core.languages.template_syntax import template_tree
from rondel_core.languages.templates import is_lone_value, templates_in
from rondel_core.planning.names import variables_of
from rondel_core.planning.plan import Location, Plan, Written

Line = Sequence[Step]
Test = tuple[str, bool]
"""A condition's expression, and whether it must be true or false for a step to run."""


@dataclass(frozen=True)
class ItemRead:
    field: FieldRead
    step: int
    at: Location
    tests: tuple[Test, ...]
    """The `when` and `if` conditions between the loop and the read, where the item's names are in scope."""


def item_reads(plan: Plan, lines: Sequence[Line], loop: int) -> list[ItemRead]:
    """Every read of the item or its fields inside a `for_each`.

    `lines` is the flow's `nesting`, and `loop` is the index of the `for_each` in it.
    """
    depth, found = len(lines[loop]), list[ItemRead]()
    indexes = {at: index for index, at in enumerate(plan.locations)}
    inside = (*plan.locations[loop], lines[loop][-1].kind)
    for written in plan.written:
        at = written.at
        if at[: len(inside)] == inside and at[len(inside)] in (
            "steps",
            "score",
            "measure",
            "require",
            "minimize",
            "maximize",
        ):
            index = next(indexes[at[:end]] for end in range(len(at), 0, -1) if at[:end] in indexes)
            keys = at[len(plan.locations[index]) :]
            try:
                context, tests = _context_of(lines[index][depth - 1 :], keys)
                reads = _reads_in(written, keys, context)
                found += [ItemRead(read, index, at, tests) for read in reads]
            except RecursionError:
                raise InputError(
                    f"A template in `{lines[index][-1].label}` is nested too deeply. Split it over several steps.",
                    code="LIMIT_EXCEEDED",
                ) from None
    return found


def item_names(loop: Step) -> list[str]:
    """The variables that hold the item of a `for_each`, or the case of an `optimize`."""
    return ["item", loop.for_each.item_as or "item"] if isinstance(loop, ForEachStep) else ["case"]


def tests_around(line: Line) -> list[Test]:
    """The `when` and `if` conditions that decide whether the last step of `line` runs."""
    return [test for step, inner in zip(line, [*line[1:], None], strict=True) for test in _tests(step, inner)]


def _tests(step: Step, inner: Step | None) -> Iterator[Test]:
    if step.when is not None:
        yield step.when, True
    if isinstance(step, IfStep) and inner is not None:
        yield step.if_, any(each is inner for each in step.then)


def _context_of(line: Line, keys: Location) -> tuple[Context, tuple[Test, ...]]:
    """The context of one template or expression inside a `for_each`, and the conditions on the way to it.

    `line` is the steps from the loop down to one step, and `keys` is the location within that step.
    """
    names = set(item_names(line[0])) - set(variables_of(line[0].children()))
    context, tests = Context(dict.fromkeys(names, ())), list[Test]()
    for step, inner in zip(line[1:], [*line[2:], None], strict=False):
        for source, holds in () if inner is None and keys == ("when",) else _tests(step, inner):
            branch = given(expression_tree(source), holds, context)
            if context.names.keys() == names:
                tests.append((source, holds))
                branch = replace(branch, conditional=context.conditional)
            context = branch
        if inner is not None or keys == ("for_each", "score") or keys[0] == "flow":
            context = _inside(step, context)
    return context, tuple(tests)


def _inside(step: Step, context: Context) -> Context:
    """The context for the steps inside `step`.

    An inner `for_each` hides the outer `item`. A sub-flow sees the item only through the inputs passed to it.
    """
    if isinstance(step, ForEachStep):
        return context.without_names(("item", step.for_each.item_as, step.for_each.index_as))
    if isinstance(step, FlowStep):
        passed = {
            name: path_of(template_tree(value)[-1], context)
            for name, value in step.with_.items()
            if is_lone_value(value) and name not in variables_of(step.children())
        }
        return replace(context, names={name: path for name, path in passed.items() if path is not None})
    return context


def _reads_in(written: Written, keys: Location, context: Context) -> Iterator[FieldRead]:
    if written.is_template:
        for template in templates_in(written.source):
            yield from field_reads(template_tree(template), context)
    elif keys in (("when",), ("if",)):
        yield from condition_reads(expression_tree(written.source), context)
    else:
        yield from field_reads(expression_tree(written.source), context)
