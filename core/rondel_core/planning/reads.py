"""Which variables each part of a step reads, and whether they exist there."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from rondel_core.flow.model import Flow, ShellStep
from rondel_core.flow.parts import Call, Condition, Judge, Judged, ModelOptions, as_list
from rondel_core.flow.queries import walk
from rondel_core.languages.expressions import expression_reads
from rondel_core.languages.templates import BUILT_IN_NAMES, template_reads
from rondel_core.messages.skeleton import EVERYTHING, ConditionSkeleton
from rondel_core.planning.names import Visible
from rondel_core.planning.plan import Location, Plan, Written

_ENGINE_PARAMS = ("messages", "model", "stream", "n")


class Reads:
    """Finds the variables that each part of a step reads.

    Each method returns their names, and reports unknown names and bad syntax to `plan`.
    """

    def __init__(self, flow: Flow, plan: Plan, assumed: frozenset[str]) -> None:
        self._plan = plan
        self._assumed = assumed
        self._every_name = frozenset(step.id for step, _ in walk(flow))
        self._open = flow.open_scope
        # The flows around the current step, and the location of the flow whose `model` the step inherits. The
        # planner updates both as it enters and leaves a sub-flow.
        self.around: tuple[Flow, ...] = ()
        self.model_at: Location = ()

    def conditions(
        self, conditions: list[Condition], visible: Visible, at: Location
    ) -> tuple[list[ConditionSkeleton], list[str]]:
        """The skeleton of each condition, and the variables that the plain expressions among them read."""
        tests: list[ConditionSkeleton] = []
        check_reads: list[str] = []
        for position, condition in enumerate(conditions):
            here = (*at, "until", position)
            if isinstance(condition, Judged):
                tests.append(self.judge(condition.judge, visible, (*here, "judge")))
            elif isinstance(condition, Call):
                tests.append(ConditionSkeleton("call", self.call(condition, visible, here)))
            else:
                tests.append(ConditionSkeleton("check"))
                check_reads += self.expression(condition, visible, here) if isinstance(condition, str) else []
        return tests, union(check_reads)

    def judge(self, judge: Judge, visible: Visible, at: Location) -> ConditionSkeleton:
        if judge.votes and judge.votes < len(as_list(judge.model)):
            message = (
                "`votes` is less than the number of models, so some would never vote. Raise it, or remove it."
            )
            self._plan.refuse("CONFLICTING_KEYS", message, (*at, "votes"))
        expressions = {"of": judge.of, "request": judge.request}
        reads = union(
            *(
                self.template(getattr(judge, key), visible, (*at, key))
                for key in ("criteria", "instructions", "ask")
            ),
            *(self.expression(source, visible, (*at, key)) for key, source in expressions.items() if source),
            self.model_options(judge, visible, at),
            self.inherited_model([judge], visible),
        )
        return ConditionSkeleton("judge", reads, len(judge.voters()))

    def shell(self, step: ShellStep, visible: Visible, at: Location) -> list[str]:
        if step.timed and (step.as_text or step.json_):
            message = "`timed` adds to a command's whole value, so remove `json` and `as_text`. Read its `stdout` instead."
            self._plan.refuse("CONFLICTING_KEYS", message, (*at, "timed"))
        for name in re.findall(r"\{\{\s*(\w+)", step.shell):
            if name in visible.earlier | visible.also and not step.as_text:
                self._plan.refuse(
                    "UNSAFE_REFERENCE",
                    f"A command is not a template, so that no value can run as code. Pass `{name}` as "
                    f'`env: {{VALUE: "{{{{ {name} }}}}"}}`, and write "$VALUE" in the command.',
                    (*at, "shell"),
                    word=name,
                )
        return union(
            *(self.template(getattr(step, key), visible, (*at, key)) for key in ("env", "stdin", "cwd"))
        )

    def call(self, call: Call, visible: Visible, at: Location) -> list[str]:
        reads = (self.template(value, visible, (*at, "with", name)) for name, value in call.with_.items())
        return union(*reads, [EVERYTHING] if call.context else [])

    def model_options(self, options: ModelOptions, visible: Visible, at: Location) -> list[str]:
        for key in _ENGINE_PARAMS:
            if key in options.params:
                self._plan.refuse(
                    "INVALID_VALUE", f"`params` cannot set `{key}`: Rondel sets it.", (*at, "params", key)
                )
        return union(
            *(self.template(getattr(options, key), visible, (*at, key)) for key in ("model", "fallback"))
        )

    def inherited_model(self, voices: list[ModelOptions], visible: Visible) -> list[str]:
        model = next((flow.model for flow in reversed(self.around) if flow.model), None)
        return (
            []
            if all(voice.model for voice in voices)
            else self.template(model, visible, (*self.model_at, "model"))
        )

    def expression(self, source: str, visible: Visible, at: Location) -> list[str]:
        return self._found_by(expression_reads, "INVALID_EXPRESSION", source, visible, at)

    def template(self, source: Any, visible: Visible, at: Location) -> list[str]:
        return self._found_by(template_reads, "INVALID_TEMPLATE", source, visible.plus(BUILT_IN_NAMES), at)

    def _found_by(
        self, find: Callable[[Any], set[str]], code: str, source: Any, visible: Visible, at: Location
    ) -> list[str]:
        key = next(part for part in reversed(at) if isinstance(part, str))
        try:
            dotted = sorted(find(source))
        except ValueError as error:
            self._plan.refuse(
                code,
                f"`{key}` cannot be read: {str(error).rstrip('.')}{'' if str(error).endswith('?') else '.'}",
                at,
            )
            return []
        if dotted:
            self._plan.written.append(Written(source, find is template_reads, at))
        self._plan.dotted_reads += [(name, at) for name in dotted]
        for name in dotted:
            fault = visible.fault(name, self._every_name)
            if fault and not self._open and self._assumed.isdisjoint(name.split(".")[:2]):
                self._plan.refuse("UNKNOWN_NAME", fault, at, word=name)
        names = union([name.partition(".")[0] for name in dotted])
        self._plan.reads_input |= "input" in names and len(self.around) == 1
        return names


def union(*groups: list[str]) -> list[str]:
    return sorted({name for group in groups for name in group})
