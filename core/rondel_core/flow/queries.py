"""Queries on a flow: its steps in order, their model settings, and the functions and servers they need."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from rondel_core.flow.mcp_names import mcp_name, mcp_names
from rondel_core.flow.model import (
    CallStep,
    CodingAgentStep,
    Flow,
    FlowStep,
    ForEachStep,
    OptimizeStep,
    PromptStep,
    ShellStep,
    Step,
    TalkStep,
)
from rondel_core.flow.parts import FILE_TOOLS, SEARCH_TOOL, WRITING_TOOLS, Call, Compact, Judged, ModelOptions


def walk(flow: Flow) -> Iterator[tuple[Step, tuple[Flow, ...]]]:
    """Every step in file order, with the flows around it, outermost first.

    A step's position in this order is how the workflow names it to an activity.
    """

    def visit(step: Step, around: tuple[Flow, ...]) -> Iterator[tuple[Step, tuple[Flow, ...]]]:
        yield step, around
        for child in step.children():
            yield from visit(child, (*around, step.flow) if isinstance(step, FlowStep) else around)

    for step in flow.steps:
        yield from visit(step, (flow,))


def speakers(step: Step, around: tuple[Flow, ...]) -> dict[tuple[str, int], ModelOptions]:
    """The model settings of each prompt, party, judge and summariser in a step, by role and position.

    Settings inherited from the step or from the flows around it are filled in.
    """
    inherited = ModelOptions(model=next((flow.model for flow in reversed(around) if flow.model), None))
    voices = {("step", 0): _merged(inherited, step)} if isinstance(step, PromptStep) else {}
    for position, party in enumerate(step.talk.parties if isinstance(step, TalkStep) else ()):
        assert isinstance(step, TalkStep)
        voices["step", position] = _merged(inherited, step.talk, party)
    for position, condition in enumerate(step.conditions()):
        if isinstance(condition, Judged):
            for vote, voter in enumerate(condition.judge.voters()):
                voices[f"judge{vote}", position] = _merged(inherited, voter)
    if (compact := compact_of(step)) and compact.model:
        voices["summary", 0] = ModelOptions(model=compact.model)
    return voices


def compact_of(step: Step) -> Compact | None:
    return (
        step.compact
        if isinstance(step, PromptStep)
        else step.talk.compact
        if isinstance(step, TalkStep)
        else None
    )


def servers_of(step: Step) -> list[str]:
    return list(dict.fromkeys(name.server for user in step.tool_users() for name in mcp_names(user)))


def functions_of(step: Step) -> list[str]:
    """The names of the user's functions that this step needs."""
    has_workspace = uses_file_tools(step)
    return [
        name
        for name in _names_called(step)
        if name not in FILE_TOOLS and not (name == SEARCH_TOOL and has_workspace)
    ]


def _names_called(step: Step) -> list[str]:
    names = [step.guard, *(each.call for each in (step, *step.conditions()) if isinstance(each, Call))]
    for name in (name for user in step.tool_users() for name in user.tools):
        names.append(on_server.function if (on_server := mcp_name(name)) else name)
    if isinstance(step, PromptStep | TalkStep):
        names.append(step.parser if isinstance(step, PromptStep) else step.talk.select)
    return [name for name in names if name]


def uses_file_tools(step: Step) -> bool:
    return any(name in FILE_TOOLS for name in _names_called(step)) or any(
        SEARCH_TOOL in user.tools and user.workspace for user in step.tool_users()
    )


def is_for_repository(step: Step) -> bool:
    return isinstance(step, OptimizeStep) and step.optimize.start is None


def has_a_repository(flow: Flow) -> bool:
    return flow.repo is not None or any(is_for_repository(step) for step, _ in walk(flow))


def plans_of(flow: Flow) -> dict[int, str]:
    """The template of each plan's path, by the position of its loop."""
    steps = enumerate(step for step, _ in walk(flow))
    return {
        n: step.for_each.plan for n, step in steps if isinstance(step, ForEachStep) and step.for_each.plan
    }


def with_inner_steps(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from with_inner_steps(step.children())


def deciding_field(step: Step) -> str | None:
    """If the step's value is an object that holds a yes or a no: the name of that field."""
    if isinstance(step, ShellStep):
        return None if step.as_text or step.json_ else "ok"
    return {"approval": "approved", "judge": "passed"}.get(step.kind)


def calls_a_model(step: Step) -> bool:
    """Whether the step itself does, as far as the flow shows."""
    is_a_program = isinstance(step, CodingAgentStep) or (isinstance(step, ShellStep) and step.metered)
    return is_a_program or bool(speakers(step, ()))


def may_change_files(step: Step) -> bool:
    return isinstance(step, ShellStep | CallStep | CodingAgentStep) or any(
        name in WRITING_TOOLS or name not in (*FILE_TOOLS, SEARCH_TOOL)
        for user in step.tool_users()
        for name in user.tools
    )


def _merged(*layers: ModelOptions) -> ModelOptions:
    chosen: dict[str, Any] = {
        "params": {key: value for layer in layers for key, value in layer.params.items()}
    }
    for layer in layers:
        for name in ("model", "temperature", "max_tokens", "fallback", "reasoning", "cache"):
            if (value := getattr(layer, name)) not in (None, []):
                chosen[name] = value
    return ModelOptions(**chosen)


def limits_tokens_or_time(flow: Flow) -> bool:
    """Whether a budget in the flow has one of the limits that no option of a run or a fork can raise."""
    budgets = (flow.budget, *(step.own_budget() for step, _ in walk(flow)))
    return any(each and (each.tokens or each.time) for each in budgets)
