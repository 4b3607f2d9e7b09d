"""The pieces that an `AgentFlow` is made of."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Union

from rondel._python.agents import Agent
from rondel_client.submit import user_code


@dataclass
class WorkflowContext:
    """What a function step, a condition or a selector is given."""

    input: Any = ""
    previous_result: Any = None
    variables: dict[str, Any] = field(default_factory=dict)
    """Changes made here are stored, as are those in a returned `StepResult`."""
    current_step: str = ""
    run_id: str = ""
    idempotency_key: str = ""
    """The same if a crash makes this call run again."""


@dataclass
class StepResult:
    output: Any = ""
    stop_workflow: bool = False
    """End the run after this step."""
    variables: dict[str, Any] = field(default_factory=dict)

    @property
    def raw(self) -> Any:
        return self.output


Handler = Callable[[WorkflowContext], Any]
Guardrail = Callable[[StepResult], Any]
Until = Union[Handler, str, Mapping[str, Any], Sequence[Handler | str | Mapping[str, Any]]]  # noqa: UP007
Step = Union[
    Handler,
    Agent,
    "FlowSettings",
    "Task",
    "Discussion",
    "RepeatPattern",
    "LoopPattern",
    "ParallelPattern",
    "RoutePattern",
    "WhenPattern",
]
Steps = Union[Step, Sequence[Step]]  # noqa: UP007


class FlowSettings:
    """What a flow is made of. The compiler reads this, and `AgentFlow` adds the ways to run it."""

    def __init__(
        self,
        steps: Sequence[Steps] = (),
        *,
        agents: Sequence[Agent] | None = None,
        variables: Mapping[str, Any] | None = None,
        name: str = "flow",
        llm: str | None = None,
        budget: Mapping[str, Any] | None = None,
        max_wait: str | float | None = None,
        verbose: bool = True,
    ) -> None:
        self.agents = list(agents or ())
        self.steps: list[Steps] = list(steps or self.agents)
        self.variables = dict(variables or {})
        self.name = name
        self.llm = llm
        self.budget = dict(budget) if budget else None
        self.max_wait = max_wait
        self.verbose = verbose
        self._module = user_code.enclosing_module()


@dataclass
class Task:
    """A step with a policy. `action` is a prompt with `{{variable}}`s, for `agent` or the default model."""

    name: str | None = None
    _: KW_ONLY
    action: str | None = None
    agent: Agent | None = None
    handler: Handler | None = None
    max_retries: int = 3
    """Further attempts after an error or a guardrail's no."""
    guardrails: Guardrail | Sequence[Guardrail] | None = None
    """Each returns `(ok, feedback)`. The next attempt sees the variable `validation_feedback`."""
    output_file: str | os.PathLike[str] | None = None
    output_variable: str | None = None


@dataclass
class Discussion:
    """Agents take turns in one conversation. `until` is checked after every turn."""

    agents: Sequence[Agent]
    rounds: int = 3
    until: Until | None = None
    select: Handler | Literal["round_robin"] | None = None
    """Gives the next speaker: an agent, its name or its index."""
    by: Literal["any", "all"] = "any"
    window: int | None = None


@dataclass
class RepeatPattern:
    steps: Steps
    until: Until | None
    max_iterations: int
    times: int | None
    score: Handler | str | None
    keep: Step | str | None
    limits: dict[str, Any]


@dataclass
class LoopPattern:
    steps: Steps
    over: str | list[Any] | None
    from_csv: str | os.PathLike[str] | None
    from_file: str | os.PathLike[str] | None
    var_name: str
    workers: int | None
    """None runs the items in order, on the flow's own variables."""
    output_variable: str | None
    encoding: str | None
    delimiter: str | None


@dataclass
class ParallelPattern:
    steps: Sequence[Steps]
    on_failure: str


@dataclass
class RoutePattern:
    routes: Mapping[str, Steps]


@dataclass
class WhenPattern:
    condition: Handler | str
    then_steps: Steps
    else_steps: Steps


def repeat(
    step: Steps,
    until: Until | None = None,
    max_iterations: int = 10,
    times: int | None = None,
    *,
    score: Handler | str | None = None,
    keep: Step | str | None = None,
    patience: int | None = None,
    min_gain: float | None = None,
    budget: Mapping[str, Any] | None = None,
) -> RepeatPattern:
    """Run a step, or a list of them, until `until` holds after an iteration or the cap is reached."""
    limits = {"patience": patience, "min_gain": min_gain, "budget": budget and dict(budget)}
    return RepeatPattern(
        step,
        until,
        max_iterations,
        times,
        score,
        keep,
        {key: value for key, value in limits.items() if value},
    )


def loop(
    step: Steps | None = None,
    over: str | Iterable[Any] | None = None,
    from_csv: str | os.PathLike[str] | None = None,
    from_file: str | os.PathLike[str] | None = None,
    var_name: str = "item",
    parallel: bool = False,
    max_workers: int | None = None,
    output_variable: str | None = None,
    *,
    steps: Steps = (),
    encoding: str | None = None,
    delimiter: str | None = None,
) -> LoopPattern:
    """Run steps once for each item of a list, of the variable named by `over`, or of a file."""
    items = over if over is None or isinstance(over, str) else list(over)
    return LoopPattern(
        step or steps,
        items,
        from_csv,
        from_file,
        var_name,
        (max_workers or 8) if parallel else None,
        output_variable,
        encoding,
        delimiter,
    )


def parallel(
    steps: Sequence[Steps], on_failure: Literal["partial_ok", "fail_fast", "fail_all"] = "partial_ok"
) -> ParallelPattern:
    """Run steps at the same time. Their outputs are the list `parallel_outputs`."""
    return ParallelPattern(steps, on_failure)


def route(routes: Mapping[str, Steps], default: Steps | None = None) -> RoutePattern:
    """Run the steps of the first key that is a word of the last output, else those of `"default"`."""
    return RoutePattern({**routes, **({} if default is None else {"default": default})})


def when(condition: Handler | str, then_steps: Steps, else_steps: Steps | None = None) -> WhenPattern:
    """`condition` is a function of the context, or text such as `"{{score}} > 80"`."""
    return WhenPattern(condition, then_steps, else_steps or ())
