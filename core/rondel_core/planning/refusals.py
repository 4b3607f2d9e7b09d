"""Why a valid flow may not start with these values: it would be paid for, and give a wrong result in silence."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from rondel_core.flow.model import ApprovalStep, Flow
from rondel_core.flow.queries import walk
from rondel_core.languages.field_reads import Context, FieldRead, expression_tree, field_reads
from rondel_core.languages.template_syntax import template_tree
from rondel_core.languages.templates import templates_in
from rondel_core.planning.plan import Finding, Plan, Written
from rondel_core.planning.warnings import ignores_the_edit, names_tested_for_truth, unknown_fields

_MEANT_AS_FALSE = ("false", "no", "off", "0")


def refusals_at_start(flow: Flow, plan: Plan, variables: Mapping[str, Any], input: Any) -> Iterator[Finding]:
    if flow.open_scope:
        return
    steps = [step for step, _ in walk(flow)]
    for found in unknown_fields(steps, plan, only_short_forms=True):
        yield replace(found, message=f"{found.message} Fix the name, or add the field to the schema.")
    for name in sorted(names_tested_for_truth(flow, steps) & variables.keys() - flow.types.keys()):
        if isinstance(value := variables[name], str) and value.strip().lower() in _MEANT_AS_FALSE:
            message = (
                f'`{name}` was given as the text "{value}", and any text is true in a condition. '
                f"Declare its type, as in `types: {{{name}: boolean}}`."
            )
            yield Finding("WRONG_TYPE", message, ("inputs" if name in flow.inputs else "optional", name))
    for step, node, at in zip(steps, plan.root.descendants(), plan.locations, strict=True):
        if isinstance(step, ApprovalStep) and step.edit and node.about and ignores_the_edit(step, flow, plan):
            message = f"Later steps would use the text as it was before the approver changed it. Have them read `{step.id}.text`."
            yield Finding("NO_EFFECT", message, (*at, "edit"))
    if input is None:
        own = (each for each in plan.written if "flow" not in each.at)
        reads = [(each, read) for each in own for read in _reads_of_input(each)]
        if reads and not any(read.optional for _, read in reads):
            message = (
                "The flow reads `input`, but none was given. Give one, or write `input or 'a default'` there."
            )
            yield Finding("MISSING_INPUT", message, reads[0][0].at, "input")


def _reads_of_input(written: Written) -> Iterator[FieldRead]:
    trees = (
        map(template_tree, templates_in(written.source))
        if written.is_template
        else [expression_tree(written.source)]
    )
    for tree in trees:
        yield from field_reads(tree, Context({"input": ()}), tested=written.at[-1] in ("when", "if"))
