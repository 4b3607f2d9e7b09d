"""Warnings: a flow that will run, but probably not as its author means."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rondel_core.errors import did_you_mean
from rondel_core.flow.model import (
    ApprovalStep,
    CallStep,
    CodingAgentStep,
    Flow,
    IfStep,
    OptimizeStep,
    PromptStep,
    RepeatStep,
    SetStep,
    ShellStep,
    Step,
    TalkStep,
)
from rondel_core.flow.parts import WRITING_TOOLS
from rondel_core.flow.queries import uses_file_tools, walk
from rondel_core.languages.expressions import expression_reads
from rondel_core.languages.expressions.syntax import names_used_as_boolean_or_number
from rondel_core.languages.schemas import full_schema
from rondel_core.messages.skeleton import Node
from rondel_core.planning.names import variables_of
from rondel_core.planning.optimize import has_own_items
from rondel_core.planning.plan import Finding, Location, Plan

_TESTED_IN_TEMPLATE = re.compile(r"\{%-? *(?:el)?if +(?:not +)?(\w+) *-?%\}")
_WRITES = re.compile(r"\s>>?\s*(?!/dev/|/tmp/)[\w./]|\b(?:sed -i|patch|tee|git (?:commit|apply))\b")
_MEMORY = {"previous", "best", "feedback"}


def warnings_for(flow: Flow, plan: Plan) -> list[Finding]:
    if flow.open_scope:
        return []
    steps = [step for step, _ in walk(flow)]
    found = [*_unread_inputs(flow, plan), *unknown_fields(steps, plan), *_untyped_inputs(flow, steps)]
    for step, node, at in zip(steps, plan.root.descendants(), plan.locations, strict=True):
        found += [*_constant_condition(step, at), *_idle_keys(step, at)]
        if isinstance(step, OptimizeStep) and has_own_items(step.optimize):
            message = (
                "`measure` has its own `for_each` of model calls, so every try pays for every item, and none is held "
                "out. Give the items as `cases`, and keep only one item's steps in `measure`."
            )
            found.append(Finding("USE_CASES", message, (*at, "optimize", "measure")))
        if isinstance(step, ApprovalStep) and step.edit and _ignores_the_edit(step, flow, plan):
            message = f"Nothing reads `{step.id}.text`, so what the approver changes is not used. Read it from there on."
            found.append(Finding("NO_EFFECT", message, (*at, "edit")))
        if (
            isinstance(step, RepeatStep)
            and step.repeat.until
            and step.repeat.cap > 1
            and _is_forgetful(step, node, steps)
        ):
            message = (
                f"Nothing in `{step.label}` reads its last iteration, so each one starts from scratch. "
                "To improve on a draft, have a prompt read the earlier one or its feedback."
            )
            found.append(Finding("BODY_IGNORES_PREVIOUS", message, (*at, "repeat")))
        if isinstance(step, RepeatStep) and step.repeat.objective is not None and not flow.repo:
            inner = [steps[each.index] for each in node.descendants()]
            if (writer := next((each for each in inner if _changes_files(each, plan)), None)) is not None:
                message = (
                    f"`{step.label}` keeps its best iteration, but the files that `{writer.label}` changes stay as "
                    "the last one left them. To keep the best files, give the flow a `repo`, or use `optimize`."
                )
                found.append(Finding("BEST_IS_NOT_THE_FILES", message, (*at, "repeat")))
    return found


def _ignores_the_edit(step: ApprovalStep, flow: Flow, plan: Plan) -> bool:
    reads = [name.split(".") for name, _ in plan.dotted_reads]
    is_read = any(name[-1] in (step.variable, "previous_result") or "text" in name[1:] for name in reads)
    return not is_read and not (flow.output is None and step is flow.steps[-1])


def _changes_files(step: Step, plan: Plan) -> bool:
    """Whether a step probably changes files.

    A command whose value nothing reads is assumed to be run for its side effects.
    """
    if isinstance(step, ShellStep):
        is_read = any(
            {step.variable, "previous_result"} & set(name.split(".")) for name, _ in plan.dotted_reads
        )
        return step.metered or not is_read or bool(_WRITES.search(step.shell))
    return any(name in WRITING_TOOLS for user in step.tool_users() for name in user.tools)


def _constant_condition(step: Step, at: Location) -> Iterator[Finding]:
    until = step.conditions()
    changing = {"iteration", "previous_result", "loops", "text", *_MEMORY, *variables_of([step])}
    changing |= {"idle", *variables_of(step.children())}
    reads = {
        name.partition(".")[0] for each in until if isinstance(each, str) for name in expression_reads(each)
    }
    if until and all(isinstance(each, str) for each in until) and changing.isdisjoint(reads):
        message = f"`until` reads nothing that `{step.label}` changes, so it holds at once or never."
        yield Finding("CONSTANT_CONDITION", message, (*at, step.kind, "until"))


def _is_forgetful(loop: RepeatStep, node: Node, steps: list[Step]) -> bool:
    """Whether the body asks a model, and nothing carries over from one iteration to the next."""
    unset, asks, has_value = set(node.loop.body_names) - {loop.repeat.index_as}, False, False
    for inner in node.descendants():
        step = steps[inner.index]
        reads = {*inner.reads, *inner.loop.opening_reads, *(inner.when or ()), *(inner.attach_reads or ())}
        has_effects = isinstance(step, ShellStep | CallStep | CodingAgentStep | ApprovalStep) or any(
            user.tools for user in step.tool_users()
        )
        if has_effects or reads & (_MEMORY | unset) or ("previous_result" in reads and not has_value):
            return False
        asks |= isinstance(step, PromptStep | TalkStep)
        has_value |= not step.aside
        unset.discard(step.variable or "")
    return asks


def _idle_keys(step: Step, at: Location) -> Iterator[Finding]:
    idle: dict[str, str] = {}
    if isinstance(step, SetStep):
        idle = dict.fromkeys(
            step.model_fields_set & {"retries", "timeout"}, "a `set` gives the same value at once every time"
        )
    if isinstance(step, PromptStep) and "max_tool_rounds" in step.model_fields_set and not step.tools:
        idle["max_tool_rounds"] = "the step has no `tools`"
    if isinstance(step, PromptStep) and step.compact and not (step.tools or step.thread or step.earlier):
        idle["compact"] = "with no `tools`, `thread` or `earlier`, the step has no older messages"
    if isinstance(step, PromptStep) and step.workspace and not (step.attach or uses_file_tools(step)):
        idle["workspace"] = "the step has no file tools and no `attach`"
    if (
        isinstance(step, RepeatStep)
        and step.repeat.min_gain
        and not (step.repeat.patience and step.repeat.objective)
    ):
        yield Finding(
            "NO_EFFECT",
            "`min_gain` has no effect without `patience` and `score`.",
            (*at, "repeat", "min_gain"),
        )
    for key, reason in sorted(idle.items()):
        yield Finding("NO_EFFECT", f"`{key}` has no effect here: {reason}.", (*at, key))


def _unread_inputs(flow: Flow, plan: Plan) -> Iterator[Finding]:
    read = {name.partition(".")[0] for name, _ in plan.dotted_reads}
    for name in flow.inputs:
        if name not in read:
            yield Finding("NO_EFFECT", f"Nothing reads the input `{name}`.", ("inputs", name))


def names_tested_for_truth(flow: Flow, steps: list[Step]) -> set[str]:
    """The variables that the flow uses as booleans or numbers, which goes wrong for text such as "false"."""
    used: set[str] = set()
    for step in steps:
        tests = (step.when, step.if_ if isinstance(step, IfStep) else None, *step.conditions())
        for test in tests:
            used |= (
                names_used_as_boolean_or_number(test, is_condition=True) if isinstance(test, str) else set()
            )
        if isinstance(step, SetStep):
            used |= names_used_as_boolean_or_number(step.set, is_condition=False)
        if isinstance(step, PromptStep):
            used |= set(_TESTED_IN_TEMPLATE.findall(f"{step.prompt}{step.system}")) - set(flow.optional)
    return used


def _untyped_inputs(flow: Flow, steps: list[Step]) -> Iterator[Finding]:
    """Warn of inputs that are used as booleans or numbers, but have no declared type.

    Without a type, `--var publish=false` gives the text "false", which counts as true.
    """
    used = names_tested_for_truth(flow, steps)
    required = [name for name, default in flow.inputs.items() if default is None]
    for key, names in (("inputs", required), ("optional", flow.optional)):
        for name in names:
            if name in used and name not in flow.types:
                message = (
                    f'`{name}` has no type, so `--var` gives it text, and the text "false" is true. '
                    f"Declare it, as in `types: {{{name}: boolean}}`."
                )
                yield Finding("UNTYPED_INPUT", message, (key, name))


def unknown_fields(steps: list[Step], plan: Plan, *, only_short_forms: bool = False) -> Iterator[Finding]:
    """Find reads of fields that a step's `schema` does not have.

    A misspelt field is `undefined`, so a loop whose `until` tests it would run to its cap.
    """
    writers = [step.variable for step in steps]
    fields = {
        step.variable: full_schema(step.schema_).get("properties", {})
        for step in steps
        if isinstance(step, PromptStep)
        and step.schema_
        and writers.count(step.variable) == 1
        and not (only_short_forms and "properties" in step.schema_)
    }
    for dotted, at in plan.dotted_reads:
        name, field = [*dotted.removeprefix("previous.").removeprefix("best.").split("."), ""][:2]
        if field and fields.get(name) and field not in (*fields[name], "items", "keys", "values", "get"):
            message = f"The schema of `{name}` has no `{field}`.{did_you_mean(field, fields[name])}"
            yield Finding("UNKNOWN_FIELD", message, at, dotted)
