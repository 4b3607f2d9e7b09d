"""Which names exist where in a flow."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from rondel_core.errors import did_you_mean
from rondel_core.flow.model import FlowStep, ForEachStep, OptimizeStep, PromptStep, RepeatStep, Step
from rondel_core.languages.templates import READ_METHODS
from rondel_core.messages.skeleton import LOOP_UNITS

EVERYWHERE = frozenset({"input", "previous_result", "run", "loops"})
IN_REPEAT = frozenset({"iteration", "previous", "best", "feedback"})
OPTIMIZES_OWN = frozenset({"best", "candidate", "idle", "tries", "draft"})
WITH_CASES = frozenset({"case", "failures"})
IN_FOR_EACH = frozenset({"iteration", "item"})
# The names that a step or an input may not have. `best` and `feedback` are built in too, but they are natural
# ids for steps, so they are allowed.
RESERVED = EVERYWHERE | {"iteration", "previous", "item"}

_LOOP_FIELDS = ("stop_reason", "iterations", "best_iteration")


def same_scope(steps: Iterable[Step]) -> list[Step]:
    """These steps and those inside them whose variables are still there afterwards."""
    found: list[Step] = []
    for step in steps:
        if not isinstance(step, ForEachStep | FlowStep | OptimizeStep) or (
            isinstance(step, ForEachStep) and step.for_each.keeps_variables
        ):
            found += same_scope(step.children())
        found.append(step)
    return found


def variables_of(steps: Iterable[Step]) -> list[str]:
    names: list[str | None] = []
    for step in same_scope(steps):
        names += [step.variable, step.thread if isinstance(step, PromptStep) else None]
        names += [step.repeat.index_as, step.repeat.count_as] if isinstance(step, RepeatStep) else []
    return [name for name in dict.fromkeys(names) if name]


def names_set_by_loop(step: Step) -> frozenset[str]:
    """The built-in names that the steps inside this one can read. Empty unless it is a loop."""
    if isinstance(step, ForEachStep):
        return IN_FOR_EACH | set(
            filter(None, [step.for_each.item_as, step.for_each.index_as, step.for_each.plan and "notes"])
        )
    if isinstance(step, OptimizeStep):
        return OPTIMIZES_OWN | {"iteration"} | (WITH_CASES if step.optimize.cases else frozenset())
    return {"repeat": IN_REPEAT | {"idle"}, "talk": frozenset({"iteration", "text"})}.get(
        step.kind, frozenset()
    )


@dataclass(frozen=True)
class Visible:
    """What an expression or a template can read at one place."""

    earlier: frozenset[str]
    """The variables that are set before this place is first reached."""
    also: frozenset[str] = EVERYWHERE
    """The built-in names, and the variables that an enclosing loop sets after this place.

    The latter have values from the loop's second iteration on.
    """
    loops: frozenset[str] = frozenset()
    body: frozenset[str] = frozenset()
    """The fields of `previous` and `best`."""

    def after(self, steps: list[Step]) -> Visible:
        inside = same_scope(steps)
        loops = {step.id for step in inside if step.kind in LOOP_UNITS}
        return replace(self, earlier=self.earlier | set(variables_of(steps)), loops=self.loops | loops)

    def plus(self, names: Iterable[str]) -> Visible:
        return replace(self, also=self.also | set(names))

    def inside_repeat(self, body: list[Step]) -> Visible:
        names = frozenset(variables_of(body))
        return replace(self.plus(names | IN_REPEAT | {"idle"}), body=names, loops=self.after(body).loops)

    def fault(self, dotted: str, every_name: frozenset[str]) -> str | None:
        """Why this name cannot be read here, or None if it can."""
        name, *fields = dotted.split(".")
        if name not in self.earlier and name not in self.also:
            if name in IN_REPEAT | IN_FOR_EACH:
                return f"`{name}` exists only inside a `{'for_each' if name == 'item' else 'repeat'}`."
            if name in every_name:
                return (
                    f"`{name}` has no value here: that step runs later, beside this one, "
                    "or inside a `for_each`, an `optimize` or another flow."
                )
            hint = did_you_mean(name, self.earlier | self.also) or " Add it under `inputs`, or fix the name."
            return f"No step or input defines `{name}`.{hint}"
        if name in self.earlier or name in self.body or not fields or fields[0] in READ_METHODS:
            return None
        known = {"previous": self.body, "best": self.body, "loops": self.loops, "run": {"id"}}.get(name)
        if known is not None and fields[0] not in known:
            return _no_field(name, fields[0], known)
        if name == "loops" and fields[1:] and fields[1] not in _LOOP_FIELDS:
            return _no_field(f"loops.{fields[0]}", fields[1], _LOOP_FIELDS)
        return None


def _no_field(owner: str, name: str, known: Iterable[str]) -> str:
    choices = ", ".join(sorted(known)[:12]) or "nothing here"
    return f"`{owner}` has no `{name}`.{did_you_mean(name, known) or f' It has: {choices}.'}"
