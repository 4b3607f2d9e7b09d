"""Finding which earlier loops each loop mends.

When a loop passes, the unmet checks of the loops that it mends no longer count against the run. A loop mends
the loops named in its `mends`, and those whose outcome decides whether it runs.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rondel_core.errors import did_you_mean
from rondel_core.flow.model import Flow, FlowStep, IfStep, ParallelStep, RepeatStep, Step
from rondel_core.languages.expressions import expression_reads
from rondel_core.languages.expressions.syntax import names_used_as_boolean_or_number
from rondel_core.messages.skeleton import LOOP_UNITS, Node
from rondel_core.planning.constant_names import nesting
from rondel_core.planning.names import variables_of
from rondel_core.planning.plan import Plan

Line = Sequence[Step]


def plan_mending(flow: Flow, plan: Plan) -> None:
    """Fills in each node's `mends`, and refuses a `mends` that could never take effect."""
    lines = list(nesting(flow))
    nodes = {id(line[-1]): node for line, node in zip(lines, plan.root.descendants(), strict=True)}
    for line in (each for each in lines if each[-1].kind in LOOP_UNITS):
        loop, earlier = line[-1], list(_earlier_loops(flow, line))
        node, tests = nodes[id(loop)], _tests_of_whether_it_runs(line)
        at = (*plan.locations[node.index], loop.kind, "mends")
        for name in loop.mended_ids():
            if all(each.id != name for each in earlier):
                plan.refuse("UNKNOWN_NAME", _no_such_loop(name, earlier), at)
        if loop.mended_ids() and not any(each.is_check for each in (node, *node.descendants())):
            message = f"`{loop.id}` has no check to pass, so it can mend nothing. Give it an `until`."
            plan.refuse("CONFLICTING_KEYS", message, at)
        mended: list[Node] = []
        for other in earlier:
            if other.id in loop.mended_ids() or _runs_because_of(other, tests):
                mended += [nodes[id(other)], *nodes[id(other)].descendants()]
        node.mends = sorted({each.index for each in mended})


def _earlier_loops(flow: Flow, line: Line) -> Iterator[Step]:
    """The loops and sub-flows that end before the last step of `line` starts, in the same item and flow."""
    for depth in reversed(range(len(line))):
        step, around = line[depth], line[depth - 1] if depth else None
        if isinstance(around, IfStep):
            siblings = around.then if any(each is step for each in around.then) else around.else_
        else:
            siblings = flow.steps if around is None else around.children()
        if not isinstance(around, ParallelStep):
            position = next(n for n, each in enumerate(siblings) if each is step)
            yield from _loops_among(siblings[:position])
        if around and not _shares_scope_with_parent(around):
            return


def _loops_among(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        if step.kind in LOOP_UNITS or isinstance(step, FlowStep):
            yield step
        if _shares_scope_with_parent(step):
            yield from _loops_among(step.children())


def _shares_scope_with_parent(step: Step) -> bool:
    """Whether the loops inside `step` share their variables and verdict with the steps around `step`."""
    return isinstance(step, IfStep | ParallelStep) or (
        isinstance(step, RepeatStep) and not step.repeat.collect
    )


def _tests_of_whether_it_runs(line: Line) -> list[str]:
    tests = [line[-1].when, *(step.if_ for step in line[:-1] if isinstance(step, IfStep))]
    return [test for test in tests if test]


def _runs_because_of(earlier: Step, tests: list[str]) -> bool:
    """Whether the conditions in `tests` depend on the outcome of the earlier loop's check.

    They do if they read the loop's stop reason, or a variable that the loop both sets and checks. Sharing an
    outside variable with the check, such as a threshold, is not enough.
    """
    read = {name for test in tests for name in expression_reads(test)}
    if earlier.kind != "for_each" and f"loops.{earlier.id}.stop_reason" in read:
        return True
    checks = [each for each in earlier.conditions() if isinstance(each, str)]
    checked = {name for each in checks for name in expression_reads(each)}
    own = set(variables_of(earlier.children())) if isinstance(earlier, RepeatStep) else set()
    # `when: draft` only asks whether there is a draft, which says nothing of `until: draft.length < 20`.
    only_present = _tested_alone(tests) - _tested_alone(checks)
    return bool(_roots(checked) & own & _roots(read - only_present))


def _tested_alone(tests: list[str]) -> set[str]:
    return {name for test in tests for name in names_used_as_boolean_or_number(test, is_condition=True)}


def _roots(dotted: Iterable[str]) -> set[str]:
    return {name.partition(".")[0] for name in dotted}


def _no_such_loop(name: str, earlier: list[Step]) -> str:
    ids = [each.id for each in earlier]
    hint = did_you_mean(name, ids) or (f" Choose from: {', '.join(ids[:12])}." if ids else "")
    return f"`mends`: no loop `{name}` ends before this one starts, in the same item and the same flow.{hint}"
