"""Checking what a flow means and turning it into its skeleton, in one pass."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from rondel_core import limits
from rondel_core.errors import did_you_mean
from rondel_core.expressions import expression_reads
from rondel_core.expressions.syntax import KEYWORDS
from rondel_core.flow import (
    ApprovalStep,
    Call,
    CallStep,
    Condition,
    Flow,
    FlowStep,
    ForEachStep,
    IfStep,
    Judged,
    Marker,
    ModelOptions,
    ParallelStep,
    PromptStep,
    RepeatStep,
    SetStep,
    ShellStep,
    Step,
    TalkStep,
)
from rondel_core.flow_queries import budget_of, tool_users, walk
from rondel_core.names import IN_FOR_EACH, RESERVED, Visible, variables_of
from rondel_core.plan import EVERYTHING, ROOT, Kind, Loop, Node, Test
from rondel_core.schemas import full_schema
from rondel_core.templates import BUILT_IN_NAMES, READ_METHODS, template_reads

Location = tuple[str | int, ...]

_NOT_VARIABLES = frozenset({"previous_result", "loops"})
_ENGINE_PARAMS = ("messages", "model", "stream", "n")


@dataclass(frozen=True)
class Finding:
    """A problem at a place in the flow model. The reader of a file turns the place into a line."""

    code: str
    message: str
    at: Location
    word: str | None = None
    """Text to look for, to pick the line inside a long template."""


@dataclass
class Planned:
    root: Node
    errors: list[Finding] = field(default_factory=list)
    dotted_reads: list[tuple[str, Location]] = field(default_factory=list)
    reads_input: bool = False
    locations: list[Location] = field(default_factory=list)
    """Where each step is, by its index."""
    item_fields: dict[int, set[str]] = field(default_factory=dict)
    """The fields of `item` that each `for_each` reads, by its index."""


def plan_flow(flow: Flow, assumed: frozenset[str] = frozenset()) -> Planned:
    """`assumed` names are taken as defined, so that one broken step does not cause more errors."""
    planned = Planned(Node(ROOT, flow.name, "flow"))
    _Planner(flow, planned, assumed).flow_body(flow, planned.root, ())
    if _width(planned.root) > limits.STEPS_AT_ONCE:
        planned.errors.append(
            Finding(
                "LIMIT_EXCEEDED",
                f"The flow could run {_width(planned.root):,} steps at once, over the limit of "
                f"{limits.STEPS_AT_ONCE:,}. Lower a `concurrency`: nested ones multiply.",
                ("steps",),
            )
        )
    return planned


def _width(node: Node) -> int:
    widths = [_width(child) for child in node.steps + node.otherwise]
    return sum(widths) if node.kind == "parallel" else max(widths, default=1) * node.loop.concurrency


class _Planner:
    def __init__(self, flow: Flow, planned: Planned, assumed: frozenset[str]) -> None:
        self._planned = planned
        self._assumed = assumed
        self._every_name = frozenset(step.id for step, _ in walk(flow))
        self._open = flow.open_scope
        self._around: tuple[Flow, ...] = ()
        self._model_at: Location = ()
        self._item_fields: set[str] = set()

    def flow_body(self, flow: Flow, node: Node, at: Location) -> None:
        for name in flow.inputs:
            self._check_name(name, "input", (*at, "inputs", name))
        outer = self._around, self._model_at
        self._around = (*self._around, flow)
        if flow.model:
            self._model_at = at
        visible = Visible(frozenset([*flow.inputs, *flow.optional]))
        node.steps = self._sequence(flow.steps, visible, (*at, "steps"))
        if flow.output is not None:
            node.output = self._expression(flow.output, visible.after(flow.steps), (*at, "output"))
        self._around, self._model_at = outer

    def _sequence(
        self, steps: list[Step], visible: Visible, at: Location, together: bool = False
    ) -> list[Node]:
        nodes: list[Node] = []
        taken: set[str] = set()
        for position, step in enumerate(steps):
            names = {step.id, *(variables_of([step]) if together and not self._open else ())}
            for name in sorted(names & taken):
                self._error(
                    "DUPLICATE_STEP_ID",
                    f"Two steps here have the id `{name}`. Rename one.",
                    (*at, position, "id"),
                )
            taken |= names
            nodes.append(self._step(step, visible, (*at, position)))
            if not together:
                visible = visible.after([step])
        return nodes

    def _step(self, step: Step, visible: Visible, at: Location) -> Node:
        self._check_name(step.id, "step id", (*at, "id"))
        node = Node(len(self._planned.locations), step.id, cast(Kind, step.kind))
        self._planned.locations.append(at)
        node.timeout, node.retries, node.on_error = step.timeout, step.retries, step.on_error
        node.introduces = [name for name in variables_of([step]) if name not in visible.earlier]
        node.name, node.variable, node.aside, node.listed = step.name, step.variable, step.aside, step.listed
        if budget := budget_of(step):
            node.budgeted, node.seconds = True, budget.time
        node.guarded = step.guard is not None
        if self._open:
            node.introduces, node.tool_reads = [], [EVERYTHING] * (step.kind in ("prompt", "talk"))
        elif step.save_as:
            self._check_name(step.save_as, "variable", (*at, "save_as"), reserved=_NOT_VARIABLES)
        for user in tool_users(step):
            node.tool_reads = _union(
                node.tool_reads, self._template(user.workspace, visible, (*at, "workspace"))
            )
        if step.when is not None:
            node.when = self._expression(step.when, visible, (*at, "when"))
        match step:
            case PromptStep():
                self._prompt(step, node, visible, at)
            case RepeatStep():
                self._repeat(step, node, visible, (*at, "repeat"))
            case TalkStep():
                self._talk(step, node, visible, (*at, "talk"))
            case ForEachStep():
                self._for_each(step, node, visible, (*at, "for_each"))
            case ParallelStep():
                node.steps = self._sequence(step.parallel, visible, (*at, "parallel"), together=True)
                node.loop = Loop(collect=step.collect, fail_fast=step.fail_fast)
            case CallStep():
                node.reads = self._call(step, visible, at)
            case ShellStep():
                node.reads = self._shell(step, visible, at)
            case ApprovalStep():
                node.reads = self._template(step.approval, visible, (*at, "approval"))
            case IfStep():
                self._branch(step, node, visible, at)
            case SetStep():
                node.reads = self._expression(step.set, visible, (*at, "set"))
            case FlowStep():
                self._sub_flow(step, node, visible, at)
        return node

    def _prompt(self, step: PromptStep, node: Node, visible: Visible, at: Location) -> None:
        if not step.prompt.strip():
            self._error("INVALID_VALUE", "`prompt` is empty. Write what to ask the model.", (*at, "prompt"))
        node.reads = _union(
            self._template(step.prompt, visible, (*at, "prompt")),
            self._template(step.system, visible, (*at, "system")),
            self._model_options(step, visible, at),
            self._inherited_model([step], visible),
            [step.thread] if step.thread else [],
        )
        if step.schema_ is not None:
            try:
                full_schema(step.schema_)
            except ValueError as error:
                self._error("INVALID_SCHEMA", f"`schema` {error}.", (*at, "schema"))

    def _repeat(self, step: RepeatStep, node: Node, visible: Visible, at: Location) -> None:
        repeat = step.repeat
        if repeat.times and (repeat.until or repeat.max_iterations):
            self._error(
                "CONFLICTING_KEYS",
                "`times` is a fixed count. For a loop that may stop early, use `max_iterations` with `until`.",
                (*at, "times"),
            )
        names = variables_of(repeat.steps)
        if repeat.keep is not None and repeat.keep not in names and repeat.keep not in self._assumed:
            hint = did_you_mean(repeat.keep, names) or f" Choose from: {', '.join(names[:12])}."
            self._error(
                "UNKNOWN_NAME", f"`keep`: this loop has no step `{repeat.keep}`.{hint}", (*at, "keep")
            )
        inside = visible.inside_repeat(repeat.steps).plus(filter(None, [repeat.index_as]))
        node.steps = self._sequence(repeat.steps, inside, (*at, "steps"))
        conditions, reads = self._conditions(repeat.until, inside, at)
        if repeat.score is not None:
            reads = _union(reads, self._expression(repeat.score, inside, (*at, "score")))
        node.loop = Loop(
            cap=repeat.cap,
            conditions=conditions,
            scored=repeat.score is not None,
            check_reads=reads,
            body_names=names,
            keep=repeat.keep,
            collect=repeat.collect,
            index_as=repeat.index_as,
            count_as=repeat.count_as,
            patience=repeat.patience,
            min_gain=repeat.min_gain,
        )

    def _talk(self, step: TalkStep, node: Node, visible: Visible, at: Location) -> None:
        talk = step.talk
        inside = visible.plus({"iteration"})
        node.reads = _union(
            self._template(talk.instructions, inside, (*at, "instructions")),
            self._model_options(talk, inside, at),
            [] if talk.model else self._inherited_model(list(talk.parties), inside),
        )
        names = [party.name for party in talk.parties]
        for position, party in enumerate(talk.parties):
            here = (*at, "parties", position)
            if party.name in names[:position]:
                self._error(
                    "DUPLICATE_PARTY", f"Two parties are named `{party.name}`. Rename one.", (*here, "name")
                )
            own = self._template(party.instructions, inside, (*here, "instructions"))
            node.reads = _union(node.reads, own, self._model_options(party, inside, here))
        opening = self._template(talk.topic, visible, (*at, "topic"))
        if talk.topic is None:
            opening = ["input", "previous_result"]
            self._planned.reads_input |= node.index == 0
        conditions, reads = self._conditions(talk.until, inside.plus({"text"}), at)
        node.loop = Loop(
            cap=talk.max_rounds,
            conditions=conditions,
            check_reads=reads,
            by_all="all" in (talk.by, *(each.by for each in talk.until if isinstance(each, Marker))),
            selects=talk.select is not None,
            parties=names,
            opening_reads=opening,
        )

    def _for_each(self, step: ForEachStep, node: Node, visible: Visible, at: Location) -> None:
        each = step.for_each
        node.loop = Loop(
            concurrency=each.concurrency,
            index_as=each.index_as,
            item_as=each.item_as,
            share_variables=each.share_variables,
        )
        if each.share_variables and each.concurrency > 1:
            self._error(
                "CONFLICTING_KEYS", "Items that share variables run one at a time. Remove `concurrency`.", at
            )
        if (each.over is None) == (each.file is None):
            code = "MISSING_KEY" if each.over is None else "CONFLICTING_KEYS"
            self._error(code, "`for_each` needs exactly one of `over` (a list) and `file`.", at)
        if each.over is not None:
            node.loop.opening_reads = self._expression(each.over, visible, (*at, "over"))
        for name in self._template(each.file, visible, (*at, "file")):
            if (
                name != "input"
                and name not in self._around[-1].inputs
                and name in visible.earlier | visible.also
            ):
                self._error(
                    "UNKNOWN_NAME",
                    f"`file` is read before the run starts, so it can use inputs but not `{name}`.",
                    (*at, "file"),
                )
        outer, self._item_fields = self._item_fields, self._planned.item_fields.setdefault(node.index, set())
        node.steps = self._sequence(
            each.steps,
            visible.plus(
                [
                    *IN_FOR_EACH,
                    *filter(None, [each.index_as, each.item_as]),
                    *variables_of(each.steps if each.share_variables else []),
                ]
            ),
            (*at, "steps"),
        )
        self._item_fields = outer

    def _branch(self, step: IfStep, node: Node, visible: Visible, at: Location) -> None:
        if not step.children():
            self._error("MISSING_KEY", "`if` needs steps under `then` or `else`.", at)
        node.reads = self._expression(step.if_, visible, (*at, "if"))
        node.steps = self._sequence(step.then, visible, (*at, "then"))
        node.otherwise = self._sequence(step.else_, visible, (*at, "else"))

    def _sub_flow(self, step: FlowStep, node: Node, visible: Visible, at: Location) -> None:
        inputs = step.flow.inputs
        for name, value in step.with_.items():
            if name != "input" and name not in inputs and name not in step.flow.optional:
                message = f"The flow `{step.flow.name}` has no input `{name}`.{did_you_mean(name, inputs)}"
                self._error("UNKNOWN_NAME", message, (*at, "with", name))
            node.reads = _union(node.reads, self._template(value, visible, (*at, "with", name)))
        for name, default in inputs.items():
            if default is None and name not in step.with_:
                self._error(
                    "MISSING_INPUT", f"The flow `{step.flow.name}` needs `{name}`. Give it under `with`.", at
                )
        self.flow_body(step.flow, node, (*at, "flow"))

    def _conditions(
        self, conditions: list[Condition], visible: Visible, at: Location
    ) -> tuple[list[Test], list[str]]:
        """Each condition's test, and all that the expressions among them read."""
        tests: list[Test] = []
        check_reads: list[str] = []
        for position, condition in enumerate(conditions):
            here = (*at, "until", position)
            if isinstance(condition, Judged):
                tests.append(Test("judge", self._judge(condition, visible, (*here, "judge"))))
            elif isinstance(condition, Call):
                tests.append(Test("call", self._call(condition, visible, here)))
            else:
                tests.append(Test("check"))
                check_reads += (
                    self._expression(condition, visible, here) if isinstance(condition, str) else []
                )
        return tests, _union(check_reads)

    def _judge(self, condition: Judged, visible: Visible, at: Location) -> list[str]:
        judge = condition.judge
        expressions = {"of": judge.of, "request": judge.request}
        return _union(
            *(
                self._template(getattr(judge, key), visible, (*at, key))
                for key in ("criteria", "instructions", "ask")
            ),
            *(self._expression(source, visible, (*at, key)) for key, source in expressions.items() if source),
            self._model_options(judge, visible, at),
            self._inherited_model([judge], visible),
        )

    def _shell(self, step: ShellStep, visible: Visible, at: Location) -> list[str]:
        for name in re.findall(r"\{\{\s*(\w+)", step.shell):
            if name in visible.earlier | visible.also and not step.as_text:
                self._error(
                    "UNSAFE_REFERENCE",
                    f"A command is not a template, so that no value can run as code. Pass `{name}` as "
                    f'`env: {{VALUE: "{{{{ {name} }}}}"}}`, and write "$VALUE" in the command.',
                    (*at, "shell"),
                    word=name,
                )
        return _union(
            *(self._template(getattr(step, key), visible, (*at, key)) for key in ("env", "stdin", "cwd"))
        )

    def _call(self, call: Call, visible: Visible, at: Location) -> list[str]:
        reads = (self._template(value, visible, (*at, "with", name)) for name, value in call.with_.items())
        return _union(*reads, [EVERYTHING] if call.context else [])

    def _model_options(self, options: ModelOptions, visible: Visible, at: Location) -> list[str]:
        for key in _ENGINE_PARAMS:
            if key in options.params:
                self._error(
                    "INVALID_VALUE", f"`params` cannot set `{key}`: Rondel sets it.", (*at, "params", key)
                )
        return _union(
            *(self._template(getattr(options, key), visible, (*at, key)) for key in ("model", "fallback"))
        )

    def _inherited_model(self, voices: list[ModelOptions], visible: Visible) -> list[str]:
        model = next((flow.model for flow in reversed(self._around) if flow.model), None)
        return (
            []
            if all(voice.model for voice in voices)
            else self._template(model, visible, (*self._model_at, "model"))
        )

    def _expression(self, source: str, visible: Visible, at: Location) -> list[str]:
        return self._reads(expression_reads, "INVALID_EXPRESSION", source, visible, at)

    def _template(self, source: Any, visible: Visible, at: Location) -> list[str]:
        return self._reads(template_reads, "INVALID_TEMPLATE", source, visible.plus(BUILT_IN_NAMES), at)

    def _reads(
        self, find: Callable[[Any], set[str]], code: str, source: Any, visible: Visible, at: Location
    ) -> list[str]:
        key = next(part for part in reversed(at) if isinstance(part, str))
        try:
            dotted = sorted(find(source))
        except ValueError as error:
            self._error(
                code,
                f"`{key}` cannot be read: {str(error).rstrip('.')}{'' if str(error).endswith('?') else '.'}",
                at,
            )
            return []
        self._item_fields |= {name.split(".")[1] for name in dotted if name.startswith("item.")} - set(
            READ_METHODS
        )
        self._planned.dotted_reads += [(name, at) for name in dotted]
        for name in dotted:
            fault = visible.fault(name, self._every_name)
            if fault and not self._open and self._assumed.isdisjoint(name.split(".")[:2]):
                self._error("UNKNOWN_NAME", fault, at, word=name)
        names = _union([name.partition(".")[0] for name in dotted])
        self._planned.reads_input |= "input" in names and len(self._around) == 1
        return names

    def _check_name(self, name: str, what: str, at: Location, reserved: frozenset[str] = RESERVED) -> None:
        if name in reserved or name in KEYWORDS:
            self._error(
                "RESERVED_NAME",
                f"`{name}` is a built-in name, so it cannot be this {what}. Pick another.",
                at,
            )
        elif not name.replace("-", "_").isidentifier():
            self._error(
                "INVALID_NAME",
                f"The {what} `{name}` must be letters, digits and `_`, and not start with a digit.",
                at,
            )

    def _error(self, code: str, message: str, at: Location, word: str | None = None) -> None:
        finding = Finding(code, message, at, word)
        if finding not in self._planned.errors:
            self._planned.errors.append(finding)


def _union(*groups: list[str]) -> list[str]:
    return sorted({name for group in groups for name in group})
