"""Reasons to refuse to start a valid flow with the given inputs.

In each case the run would cost money, and give a wrong result without any error.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from rondel_core.flow.model import ApprovalStep, Flow, Step
from rondel_core.flow.queries import deciding_field, walk
from rondel_core.languages.expressions.syntax import expression_reads, names_used_as_boolean_or_number
from rondel_core.languages.field_reads import Context, FieldRead, expression_tree, field_reads
from rondel_core.languages.template_syntax import template_tree
from rondel_core.languages.templates import is_lone_value, templates_in
from rondel_core.planning.plan import Finding, Plan, Written
from rondel_core.planning.warnings import names_tested_for_truth, unknown_fields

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
        if isinstance(step, ApprovalStep) and node.index in plan.unused_edits:
            message = f"A later step would use the text as it was before the approver changed it. Have it read `{step.id}.text`."
            yield Finding("NO_EFFECT", message, (*at, "edit"))
    yield from _tests_that_always_hold(steps, plan)
    if input is None:
        own = (each for each in plan.written if "flow" not in each.at)
        reads = [(each, read) for each in own for read in _reads_of_input(each)]
        # Find the prompts in which the missing input would leave a gap. A prompt that is only the input is
        # left out, because it is then empty and fails before any model call.
        blanks = [
            each
            for each, _ in reads
            if each.at[-1] in ("prompt", "system") and not is_lone_value(each.source)
        ]
        if blanks and not any(read.optional for _, read in reads):
            message = (
                "The flow reads `input`, but none was given. Give one, or write `input or 'a default'` there."
            )
            yield Finding("MISSING_INPUT", message, blanks[0].at, "input")


def _tests_that_always_hold(steps: list[Step], plan: Plan) -> Iterator[Finding]:
    """Find conditions that test the whole value of a command, an approval or a judge, and not its yes or no.

    The whole value is an object, so it is true even after a failure or a no.
    """
    writers = Counter(step.variable for step in steps)
    fields = {
        step.variable: field
        for step in steps
        if writers[step.variable] == 1 and (field := deciding_field(step))
    }
    for written in plan.written:
        if not written.is_template and (written.at[-1] in ("when", "if") or "until" in written.at[-2:]):
            fields_read = expression_reads(written.source)
            for name in sorted(
                names_used_as_boolean_or_number(written.source, is_condition=True) & fields.keys()
            ):
                # In `tests && tests.ok`, the first only asks whether the step has run.
                if not any(each.startswith(f"{name}.") for each in fields_read):
                    message = f"`{name}` is true however that step went. Write `{name}.{fields[name]}`."
                    yield Finding("INVALID_EXPRESSION", message, written.at, name)


def _reads_of_input(written: Written) -> Iterator[FieldRead]:
    trees = (
        map(template_tree, templates_in(written.source))
        if written.is_template
        else [expression_tree(written.source)]
    )
    for tree in trees:
        yield from field_reads(tree, Context({"input": ()}), tested=written.at[-1] in ("when", "if"))
