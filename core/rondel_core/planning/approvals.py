"""What each approval is about: the values that the steps after it will use.

The rest of the flow is traced twice from the approval, once for a yes and once for a no. Each trace notes
which of the values that exist at the approval reach each later step, either unchanged or as part of a derived
value. A step that differs between the two traces depends on the answer, and the approval shows the values
that the step uses.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rondel_core.flow.model import (
    ApprovalStep,
    Flow,
    FlowStep,
    ForEachStep,
    IfStep,
    ParallelStep,
    RepeatStep,
    Step,
    TalkStep,
)
from rondel_core.languages.expressions import expression_reads, holds_given
from rondel_core.messages.skeleton import Node
from rondel_core.planning.constant_names import nesting
from rondel_core.planning.names import names_set_by_loop, variables_of
from rondel_core.planning.plan import Plan
from rondel_core.planning.reads import union

_LAST = "previous_result"
_NEVER_SHOWN = {"run", "loops", "iteration", "candidate", "idle", "tries"}
_CONDITIONS = {"when", "if", "until", "score", "minimize", "maximize", "require"}
_RESULT = -1
"""A key in `_Trace.uses` that stands for the output of the run or the item, as if a step used it."""


class _Source(NamedTuple):
    """One of the values that exist at the approval, or the answer itself."""

    name: str
    is_changed: bool = False


_YES, _NO = _Source("a yes"), _Source("a no")
_Sources = frozenset[_Source]


class _Names(dict[str, _Sources]):
    """For each variable, the values at the approval that it was derived from.

    A variable that no step has set since the approval is its own source.
    """

    def sources(self, dotted: str) -> _Sources:
        root, _, rest = dotted.partition(".")
        name = f"{root}.{rest.partition('.')[0]}" if root in ("previous", "best") and rest else root
        return self.get(name, self.get(root, frozenset([_Source(name)])))

    def but(self, names: Iterable[str], sources: _Sources = frozenset()) -> _Names:
        return _Names(self | dict.fromkeys(names, sources))


def plan_approvals(flow: Flow, plan: Plan) -> None:
    """Fills in `about` on each approval's node, and has the node read those variables."""
    lines = list(nesting(flow))
    approvals = {line[-1].variable for line in lines if isinstance(line[-1], ApprovalStep)}
    if not approvals:
        return
    reads = _reads_of_each_step(lines, plan)
    nodes = {id(line[-1]): node for line, node in zip(lines, plan.root.descendants(), strict=True)}
    for line in lines:
        if isinstance(line[-1], ApprovalStep):
            node = nodes[id(line[-1])]
            yes, no = (_Trace(flow, line, nodes, reads, approved=each).uses for each in (True, False))
            affected = [used for step, used in yes.items() if step != _RESULT and used != no.get(step)]
            # Show what the steps that depend on the answer use. If that is nothing, show all that the rest of
            # the flow uses after a yes, or failing that, after a no.
            choices = (_names_in(uses, approvals) for uses in (affected, yes.values(), no.values()))
            node.about = next(filter(None, choices), [])
            if _passes_over_the_edit(line[-1], yes):
                plan.unused_edits.append(node.index)
            node.reads = union(node.reads, [name.partition(".")[0] for name in node.about])


def _passes_over_the_edit(approval: ApprovalStep, uses: dict[int, set[_Source]]) -> bool:
    """Whether the approver's edit would be ignored.

    That is so if, after a yes, some step uses the original text and nothing derived from the answer, which
    holds the edited text.
    """
    original = {_Source(name) for name in expression_reads(approval.edit or "null")}
    return any(
        step != _RESULT and used & original and all(source.name != _YES.name for source in used)
        for step, used in uses.items()
    )


def _names_in(uses: Iterable[set[_Source]], approvals: set[str | None]) -> list[str]:
    names = {source.name for used in uses for source in used}
    return sorted(names - _NEVER_SHOWN - approvals - {_YES.name, _NO.name})


def _reads_of_each_step(lines: list[tuple[Step, ...]], plan: Plan) -> dict[int, set[str]]:
    """The dotted names that each step reads, by the step's `id()`.

    Names that only conditions and scores read are left out, because they only decide which way the flow goes.
    """
    step_at = {at: line[-1] for at, line in zip(plan.locations, lines, strict=True)}
    reads: dict[int, set[str]] = defaultdict(set)
    for name, at in plan.dotted_reads:
        length = next((n for n in range(len(at), 0, -1) if at[:n] in step_at), None)
        if length and _CONDITIONS.isdisjoint(at[length : length + 2]) and at[length:] != ("flow", "output"):
            reads[id(step_at[at[:length]])].add(name)
    for step in step_at.values():
        if isinstance(step, TalkStep) and step.talk.topic is None:
            reads[id(step)].add(_LAST)
    return reads


class _Trace:
    """Follows every path from an approval to the end of the flow for one answer, noting what each step uses.

    Where a method takes or returns None instead of `_Names`, no path reaches that point.
    """

    def __init__(
        self,
        flow: Flow,
        line: Sequence[Step],
        nodes: dict[int, Node],
        reads: dict[int, set[str]],
        *,
        approved: bool,
    ) -> None:
        approval = line[-1]
        assert isinstance(approval, ApprovalStep)
        self._approval, self._approved = approval, approved
        self._nodes, self._reads = nodes, reads
        self.uses: dict[int, set[_Source]] = defaultdict(set)
        if approval.required and not approved:
            return
        names: _Names | None = self._set(approval, _Names(), frozenset([_YES if approved else _NO]))
        for depth in reversed(range(len(line))):
            around = line[depth - 1] if depth else None
            names = self._sequence(_steps_after(line[depth], around or flow), names)
            if names is None:
                return
            if around is None or isinstance(around, FlowStep):
                output = (around.flow if around else flow).output
                value = _sources_of(expression_reads(output) if output else [_LAST], names)
            else:
                value = names.sources(_LAST)
            if around is None or around.kind in ("for_each", "optimize"):
                # Stop here, because the steps after the loop do not depend on the answer for one item.
                self.uses[_RESULT] |= value
                return
            names = self._leave(around, names, value, outer=line[: depth - 1], flow=flow)

    def _leave(
        self, step: Step, names: _Names, value: _Sources, outer: Sequence[Step], flow: Flow
    ) -> _Names | None:
        """The variables' sources after the end of `step`, which contains the approval."""
        if isinstance(step, FlowStep):
            # The approval cannot see the variables of the flow around its own.
            inside = next((each.flow for each in reversed(outer) if isinstance(each, FlowStep)), flow)
            hidden = {*inside.inputs, *inside.optional, *variables_of(inside.steps), "input"}
            return self._set(step, _Names().but(hidden | {"item", "previous", "best", "feedback"}), value)
        if not isinstance(step, RepeatStep):
            return self._set(step, names, value)
        keep, body = step.repeat.keep, variables_of(step.repeat.steps)
        ended = self._set(step, names, names.sources(keep) if keep else value)
        tests = [self._decide(each, names) if isinstance(each, str) else None for each in step.repeat.until]
        if tests and all(tests):
            return ended
        carried = {f"{past}.{name}": names.sources(name) for past in ("previous", "best") for name in body}
        again = _Names(names.but(["previous", "best"], _sources_of(body, names)) | carried)
        later = self._sequence(step.repeat.steps, again.but(["feedback"], value))
        return _either(ended, later and self._set(step, later, later.sources(keep or _LAST)))

    def _sequence(self, steps: Iterable[Step], names: _Names | None) -> _Names | None:
        for step in steps:
            if names is None:
                break
            runs = step.when is None or self._decide(step.when, names)
            skipped = None if runs else names.but(self._nodes[id(step)].introduces)
            names = _either(self._step(step, names) if runs is not False else None, skipped)
        return names

    def _step(self, step: Step, names: _Names) -> _Names | None:
        if step is self._approval:
            # This path ends here: the approval is asked again, and shows its own values then.
            return None
        used = _sources_of(self._reads[id(step)], names)
        self.uses[id(step)] |= used
        if isinstance(step, IfStep):
            taken = self._decide(step.if_, names)
            names = names.but(self._nodes[id(step)].introduces)
            inside = _either(
                self._sequence(step.then, names) if taken is not False else None,
                self._sequence(step.else_, names) if not taken else None,
            )
        elif step.children() and not isinstance(step, FlowStep):
            inside = self._sequence(step.children(), names.but(names_set_by_loop(step), _changed(used)))
        else:
            return self._set(step, names, _changed(used))
        if inside is None:
            return None
        made = _sources_of([_LAST, *variables_of(step.children())], inside)
        shares = isinstance(step, IfStep | ParallelStep | RepeatStep) or (
            isinstance(step, ForEachStep) and step.for_each.keeps_variables
        )
        own = {name: inside[name] for name in variables_of(step.children()) if shares and name in inside}
        return self._set(step, _Names(names | own), inside.sources(_LAST) if step.kind == "if" else made)

    def _set(self, step: Step, names: _Names, value: _Sources) -> _Names:
        return names.but(filter(None, [step.variable, None if step.aside else _LAST]), value)

    def _decide(self, test: str, names: _Names) -> bool | None:
        """The result of a condition if the approval's answer alone decides it, and otherwise None."""
        answer = frozenset([_YES if self._approved else _NO])
        ours = (name for name in expression_reads(test) if names.sources(name) == answer)
        return holds_given(test, {name: self._approved for name in ours if name.endswith(".approved")})


def _steps_after(step: Step, around: Step | Flow) -> list[Step]:
    if isinstance(around, ParallelStep):
        return []
    groups = [around.steps] if isinstance(around, Flow) else [around.children()]
    if isinstance(around, IfStep):
        groups = [around.then, around.else_]
    return next(group[n + 1 :] for group in groups for n, each in enumerate(group) if each is step)


def _sources_of(dotted: Iterable[str], names: _Names) -> _Sources:
    return frozenset(source for name in dotted for source in names.sources(name))


def _changed(sources: _Sources) -> _Sources:
    return frozenset(_Source(source.name, is_changed=True) for source in sources)


def _either(first: _Names | None, second: _Names | None) -> _Names | None:
    if first is None or second is None:
        return second if first is None else first
    return _Names({name: first.sources(name) | second.sources(name) for name in {*first, *second}})
