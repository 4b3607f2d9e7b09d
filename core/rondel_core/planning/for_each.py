"""Checking a `for_each`, and making its skeleton: the outline with no text that the workflow walks."""

from __future__ import annotations

from collections.abc import Callable

from rondel_core.flow.model import ForEach, ForEachStep, Step
from rondel_core.messages.skeleton import LoopSkeleton, Node
from rondel_core.planning.names import IN_FOR_EACH, Visible, variables_of
from rondel_core.planning.plan import Location, Plan
from rondel_core.planning.reads import Reads
from rondel_core.text import is_text_encoding

_SOURCES_OF = {
    "encoding": ("file", "files"),
    **dict.fromkeys(("delimiter", "sheet", "hidden_rows", "summary_rows"), ("file",)),
}


def plan_for_each(
    step: ForEachStep,
    node: Node,
    visible: Visible,
    at: Location,
    plan: Plan,
    reads: Reads,
    sequence: Callable[[list[Step], Visible, Location], list[Node]],
) -> None:
    each = step.for_each
    node.loop = LoopSkeleton(
        concurrency=each.concurrency,
        index_as=each.index_as,
        item_as=each.item_as,
        leaves_item=reads.around[0].open_scope and each.item_as is not None,
        share_variables=each.share_variables,
        merge_variables=each.merge_variables,
        scored=each.score is not None,
    )
    node.loop.opening_reads = plan_source(each, visible, at, plan, reads)
    shared = variables_of(each.steps if each.share_variables else [])
    inside = visible.plus(
        [*IN_FOR_EACH, *filter(None, [each.index_as, each.item_as, each.plan and "notes"]), *shared]
    )
    node.steps = sequence(each.steps, inside, (*at, "steps"))
    if each.score is not None:
        node.loop.check_reads = reads.expression(each.score, inside.after(each.steps), (*at, "score"))


def plan_source(each: ForEach, visible: Visible, at: Location, plan: Plan, reads: Reads) -> list[str]:
    """Check where the items come from. Gives the variables that are read for them while the run is going."""
    _check_keys(each, at, plan)
    for key in ("file", "files", "plan"):
        for name in reads.template(getattr(each, key), visible, (*at, key)):
            if name not in ("input", *reads.around[-1].inputs) and name in visible.earlier | visible.also:
                message = f"`{key}` is read before the run starts, so it can use inputs but not `{name}`."
                plan.refuse("UNKNOWN_NAME", message, (*at, key))
    return [] if each.over is None else reads.expression(each.over, visible, (*at, "over"))


def _check_keys(each: ForEach, at: Location, plan: Plan) -> None:
    if each.share_variables and each.concurrency > 1:
        plan.refuse(
            "CONFLICTING_KEYS", "Items that share variables run one at a time. Remove `concurrency`.", at
        )
    sources = [key for key in ("over", "file", "files", "plan") if getattr(each, key) is not None]
    if len(sources) != 1:
        code = "CONFLICTING_KEYS" if sources else "MISSING_KEY"
        plan.refuse(
            code,
            "`for_each` needs exactly one of `over` (a list), `file`, `files` (a folder) and `plan`."
            if at[-1] == "for_each"
            else f"`{at[-1]}` needs exactly one of `over` (a list), `file` and `files` (a folder).",
            at,
        )
    for key, fitting in _SOURCES_OF.items():
        if getattr(each, key) is not None and set(fitting).isdisjoint(sources):
            plan.refuse("CONFLICTING_KEYS", f"`{key}` is for a `file`. Remove it.", (*at, key))
    if each.encoding and not is_text_encoding(each.encoding):
        message = f"There is no encoding `{each.encoding}`. Use a name such as utf-8, cp1250 or shift_jis."
        plan.refuse("INVALID_VALUE", message, (*at, "encoding"))
