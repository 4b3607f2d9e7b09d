"""Checking what a flow means and turning it into its skeleton, in one pass."""

from __future__ import annotations

import re

from rondel_core import limits
from rondel_core.errors import InputError, did_you_mean
from rondel_core.flow.input_types import typed_input
from rondel_core.flow.model import (
    ApprovalStep,
    CallStep,
    CodingAgentStep,
    Flow,
    FlowStep,
    ForEachStep,
    IfStep,
    JudgeStep,
    OptimizeStep,
    ParallelStep,
    PromptStep,
    RepeatStep,
    SetStep,
    ShellStep,
    Step,
    TalkStep,
)
from rondel_core.flow.parts import Marker
from rondel_core.flow.queries import compact_of, servers_of
from rondel_core.languages.expressions.syntax import KEYWORDS
from rondel_core.languages.schemas import full_schema
from rondel_core.messages.skeleton import EVERYTHING, ROOT, LoopSkeleton, Node
from rondel_core.messages.tasks import REASONS
from rondel_core.planning.approvals import plan_approvals
from rondel_core.planning.constant_names import item_paths, late_paths, nesting
from rondel_core.planning.for_each import plan_for_each
from rondel_core.planning.mending import plan_mending
from rondel_core.planning.names import RESERVED, Visible, variables_of
from rondel_core.planning.optimize import plan_optimize
from rondel_core.planning.plan import Location, Plan
from rondel_core.planning.reads import Reads, union
from rondel_core.planning.repository import plan_repository
from rondel_core.planning.tools import check_compact, check_tools
from rondel_core.planning.waiting import why_in_order

_NOT_VARIABLES = frozenset({"previous_result", "loops"})


def plan_flow(flow: Flow, assumed: frozenset[str] = frozenset()) -> Plan:
    """Check a flow and build its skeleton. Mistakes are collected in the plan's `errors`.

    The names in `assumed` are taken as defined, so that one broken step does not cause further errors.
    """
    plan = Plan(Node(ROOT, flow.name, "flow"))
    _Planner(flow, plan, assumed).flow_body(flow, plan.root, ())
    plan_repository(flow, plan)
    if not plan.errors:
        for node, line in zip(plan.root.descendants(), nesting(flow), strict=True):
            node.loop.has_free_items = node.kind in ("for_each", "optimize") and not why_in_order(line[-1])
            node.attach_reads = node.attach_reads if late_paths(flow, line) else None
            if item_paths(line):
                node.reads = union(node.reads, ["item"])
        plan_mending(flow, plan)
        plan_approvals(flow, plan)
    if _width(plan.root) > limits.STEPS_AT_ONCE:
        plan.refuse(
            "LIMIT_EXCEEDED",
            f"The flow could run {_width(plan.root):,} steps at once, over the limit of "
            f"{limits.STEPS_AT_ONCE:,}. Lower a `concurrency`: nested ones multiply.",
            ("steps",),
        )
    return plan


def _width(node: Node) -> int:
    widths = [_width(child) for child in node.steps + node.otherwise]
    return sum(widths) if node.kind == "parallel" else max(widths, default=1) * node.loop.concurrency


class _Planner:
    def __init__(self, flow: Flow, plan: Plan, assumed: frozenset[str]) -> None:
        self._plan = plan
        self._assumed = assumed
        self._open = flow.open_scope
        self._reads = Reads(flow, plan, assumed)

    def flow_body(self, flow: Flow, node: Node, at: Location) -> None:
        for name in flow.inputs:
            self._check_name(name, "input", (*at, "inputs", name))
        self._check_types(flow, at)
        outer = self._reads.around, self._reads.model_at
        self._reads.around = (*self._reads.around, flow)
        if flow.model:
            self._reads.model_at = at
        visible = Visible(frozenset([*flow.inputs, *flow.optional]))
        if flow.repo and node.index == ROOT:
            node.reads = self._reads.template(flow.repo.path, visible, ("repo",))
        node.steps = self._sequence(flow.steps, visible, (*at, "steps"))
        if flow.output is not None:
            node.output = self._reads.expression(flow.output, visible.after(flow.steps), (*at, "output"))
        self._reads.around, self._reads.model_at = outer

    def _check_types(self, flow: Flow, at: Location) -> None:
        known = [*flow.inputs, *flow.optional]
        for name, written in flow.types.items():
            if name not in known:
                hint = did_you_mean(name, known) or " Add it under `inputs`."
                self._plan.refuse(
                    "UNKNOWN_NAME", f"`types`: there is no input `{name}`.{hint}", (*at, "types", name)
                )
            try:
                full_schema(written)
                if flow.inputs.get(name) is not None:
                    typed_input(name, written, flow.inputs[name])
            except ValueError as error:
                self._plan.refuse("INVALID_SCHEMA", f"The type of `{name}` {error}.", (*at, "types", name))
            except InputError as error:
                self._plan.refuse(
                    error.code, f"The default does not fit: {error.message}", (*at, "inputs", name)
                )

    def _sequence(
        self, steps: list[Step], visible: Visible, at: Location, together: bool = False
    ) -> list[Node]:
        nodes: list[Node] = []
        taken: set[str] = set()
        for position, step in enumerate(steps):
            names = {step.id, *(variables_of([step]) if together and not self._open else ())}
            for name in sorted(names & taken):
                self._plan.refuse(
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
        node = Node(len(self._plan.locations), step.id, step.kind)
        self._plan.locations.append(at)
        node.timeout, node.retries, node.on_error = step.timeout, step.retries, step.on_error
        node.introduces = [name for name in variables_of([step]) if name not in visible.earlier]
        node.name, node.variable, node.aside, node.listed = step.name, step.variable, step.aside, step.listed
        if budget := step.own_budget():
            node.budgeted, node.seconds = True, budget.time
        node.guarded = step.guard is not None
        if self._open:
            node.introduces, node.tool_reads = [], ([EVERYTHING] if step.kind in ("prompt", "talk") else [])
        elif step.save_as:
            self._check_name(step.save_as, "variable", (*at, "save_as"), reserved=_NOT_VARIABLES)
        for user in step.tool_users():
            check_tools(user, at, self._plan)
            node.tool_reads = union(
                node.tool_reads, self._reads.template(user.workspace, visible, (*at, "workspace"))
            )
        if step.when is not None:
            node.when = self._reads.expression(step.when, visible, (*at, "when"))
        match step:
            case PromptStep():
                self._prompt(step, node, visible, at)
            case RepeatStep():
                self._repeat(step, node, visible, (*at, "repeat"))
            case OptimizeStep():
                plan_optimize(step, node, visible, (*at, "optimize"), self._plan, self._reads, self._sequence)
            case TalkStep():
                self._talk(step, node, visible, (*at, "talk"))
            case ForEachStep():
                plan_for_each(step, node, visible, (*at, "for_each"), self._plan, self._reads, self._sequence)
            case JudgeStep(judge=judge):
                node.judge = self._reads.judge(judge, visible, (*at, "judge"))
                node.reads, node.loop.keep = node.judge.reads, judge.of and judge.of.strip()
                if judge.of is None and judge.ask is None:
                    node.reads = union(node.reads, ["previous_result"])
            case ParallelStep():
                node.steps = self._sequence(step.parallel, visible, (*at, "parallel"), together=True)
                node.loop = LoopSkeleton(
                    collect=step.collect,
                    fail_fast=step.fail_fast,
                    partial=step.partial,
                    branches_at_once=step.concurrency,
                )
            case CallStep():
                node.reads = self._reads.call(step, visible, at)
            case ShellStep():
                node.reads = self._reads.shell(step, visible, at)
            case CodingAgentStep(coding_agent=agent):
                texts = {"prompt": agent.prompt, "model": agent.model}
                node.reads = union(
                    *(
                        self._reads.template(text, visible, (*at, step.kind, key))
                        for key, text in texts.items()
                    )
                )
            case ApprovalStep():
                node.reads = self._reads.template(step.approval, visible, (*at, "approval"))
                node.is_required = step.required
                if step.edit is not None:
                    node.reads = union(node.reads, self._reads.expression(step.edit, visible, (*at, "edit")))
            case IfStep():
                self._branch(step, node, visible, at)
            case SetStep():
                node.reads = self._reads.expression(step.set, visible, (*at, "set"))
                node.handles_null = re.search(r"\?[?.]|\bnull\b|\|\||\bor\b", step.set) is not None
            case FlowStep():
                self._sub_flow(step, node, visible, at)
        node.lists_tools = bool(servers_of(step))
        if compact := compact_of(step):
            check_compact(step, at, self._plan)
            node.reads = union(node.reads, self._reads.template(compact.model, visible, (*at, "compact")))
        return node

    def _prompt(self, step: PromptStep, node: Node, visible: Visible, at: Location) -> None:
        if not step.prompt.strip():
            self._plan.refuse(
                "INVALID_VALUE", "`prompt` is empty. Write what to ask the model.", (*at, "prompt")
            )
        node.reads = union(
            self._reads.template(step.prompt, visible, (*at, "prompt")),
            self._reads.template(step.system, visible, (*at, "system")),
            self._reads.model_options(step, visible, at),
            self._reads.inherited_model([step], visible),
            [step.thread] if step.thread else [],
            [REASONS] if self._open else [],
            self._reads.expression(step.earlier, visible, (*at, "earlier")) if step.earlier else [],
        )
        if step.attach:
            node.attach_reads = union(
                self._reads.template(step.attach, visible, (*at, "attach")), node.tool_reads
            )
        if step.schema_ is not None:
            try:
                full_schema(step.schema_)
            except ValueError as error:
                self._plan.refuse("INVALID_SCHEMA", f"`schema` {error}.", (*at, "schema"))

    def _repeat(self, step: RepeatStep, node: Node, visible: Visible, at: Location) -> None:
        repeat = step.repeat
        if repeat.times and (repeat.until or repeat.max_iterations):
            self._plan.refuse(
                "CONFLICTING_KEYS",
                "`times` is a fixed count. For a loop that may stop early, use `max_iterations` with `until`.",
                (*at, "times"),
            )
        names = variables_of(repeat.steps)
        if repeat.keep is not None and repeat.keep not in names and repeat.keep not in self._assumed:
            hint = did_you_mean(repeat.keep, names) or f" Choose from: {', '.join(names[:12])}."
            self._plan.refuse(
                "UNKNOWN_NAME", f"`keep`: this loop has no step `{repeat.keep}`.{hint}", (*at, "keep")
            )
        inside = visible.inside_repeat(repeat.steps).plus(filter(None, [repeat.index_as]))
        node.steps = self._sequence(repeat.steps, inside, (*at, "steps"))
        conditions, reads = self._reads.conditions(repeat.until, inside, at)
        if repeat.score is not None and repeat.minimize is not None:
            self._plan.refuse("CONFLICTING_KEYS", "Use one of `score` and `minimize`.", (*at, "minimize"))
        if repeat.objective is not None:
            key = "minimize" if repeat.score is None else "score"
            reads = union(reads, self._reads.expression(repeat.objective, inside, (*at, key)))
        # A Python `repeat` has no template in which its author could pass on `feedback`, so the engine passes
        # it on. An agent's internal loop, which has no `index_as`, is left out: it writes each next message
        # itself.
        tells_reasons = self._open and repeat.index_as is not None
        for condition in conditions:
            if tells_reasons and condition.kind == "judge":
                condition.reads = union(condition.reads, ["input"])
        node.loop = LoopSkeleton(
            cap=repeat.cap,
            tells_reasons=tells_reasons,
            conditions=conditions,
            scored=repeat.objective is not None,
            minimizes=repeat.minimize is not None,
            check_reads=reads,
            body_names=names,
            keep=repeat.keep,
            collect=repeat.collect,
            index_as=repeat.index_as,
            count_as=repeat.count_as,
            patience=repeat.patience,
            min_gain=repeat.min_gain,
        )
        is_own = "idle" in visible.earlier or "idle" in names
        node.loop.tells_idle = not is_own and any(
            name == "idle" and place[: len(at)] == at for name, place in self._plan.dotted_reads
        )

    def _talk(self, step: TalkStep, node: Node, visible: Visible, at: Location) -> None:
        talk = step.talk
        inside = visible.plus({"iteration"})
        node.reads = union(
            self._reads.template(talk.instructions, inside, (*at, "instructions")),
            self._reads.model_options(talk, inside, at),
            [] if talk.model else self._reads.inherited_model(list(talk.parties), inside),
        )
        names = [party.name for party in talk.parties]
        for position, party in enumerate(talk.parties):
            here = (*at, "parties", position)
            if party.name in names[:position]:
                self._plan.refuse(
                    "DUPLICATE_PARTY", f"Two parties are named `{party.name}`. Rename one.", (*here, "name")
                )
            own = self._reads.template(party.instructions, inside, (*here, "instructions"))
            node.reads = union(node.reads, own, self._reads.model_options(party, inside, here))
        opening = self._reads.template(talk.topic, visible, (*at, "topic"))
        if talk.topic is None:
            opening = ["input", "previous_result"]
            self._plan.reads_input |= node.index == 0
        conditions, reads = self._reads.conditions(talk.until, inside.plus({"text"}), at)
        node.loop = LoopSkeleton(
            cap=talk.max_rounds,
            conditions=conditions,
            check_reads=reads,
            by_all="all" in (talk.by, *(each.by for each in talk.until if isinstance(each, Marker))),
            selects=talk.select is not None,
            parties=names,
            opening_reads=union(opening, [REASONS]) if self._open else opening,
        )

    def _branch(self, step: IfStep, node: Node, visible: Visible, at: Location) -> None:
        if not step.children():
            self._plan.refuse("MISSING_KEY", "`if` needs steps under `then` or `else`.", at)
        node.reads = self._reads.expression(step.if_, visible, (*at, "if"))
        node.steps = self._sequence(step.then, visible, (*at, "then"))
        node.otherwise = self._sequence(step.else_, visible, (*at, "else"))

    def _sub_flow(self, step: FlowStep, node: Node, visible: Visible, at: Location) -> None:
        inputs = step.flow.inputs
        for name, value in step.with_.items():
            if name != "input" and name not in inputs and name not in step.flow.optional:
                message = f"The flow `{step.flow.name}` has no input `{name}`.{did_you_mean(name, inputs)}"
                self._plan.refuse("UNKNOWN_NAME", message, (*at, "with", name))
            node.reads = union(node.reads, self._reads.template(value, visible, (*at, "with", name)))
        for name, default in inputs.items():
            if default is None and name not in step.with_:
                self._plan.refuse(
                    "MISSING_INPUT", f"The flow `{step.flow.name}` needs `{name}`. Give it under `with`.", at
                )
        self.flow_body(step.flow, node, (*at, "flow"))

    def _check_name(self, name: str, what: str, at: Location, reserved: frozenset[str] = RESERVED) -> None:
        if name in reserved or name in KEYWORDS:
            self._plan.refuse(
                "RESERVED_NAME",
                f"`{name}` is a built-in name, so it cannot be this {what}. Pick another.",
                at,
            )
        elif not name.replace("-", "_").isidentifier():
            self._plan.refuse(
                "INVALID_NAME",
                f"The {what} `{name}` must be letters, digits and `_`, and not start with a digit.",
                at,
            )
