"""The pieces that an `AgentFlow` is made of."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Union

from rondel._python.adapters import listed
from rondel._python.agents import Agent
from rondel._python.foreign import IDLE_ON_A_TASK, check_foreign
from rondel_client.submit import user_code
from rondel_core.errors import InputError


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
    skipped: bool = False
    """For the hook `on_step_complete`."""

    @property
    def raw(self) -> Any:
        return self.output


_NO_TASK_CONFIG = (
    "Task has no `output` or `retry_delay` in Rondel. Use `output_file` and `output_variable`. "
    "The pause before a retry starts at half a second, and doubles."
)
Handler = Callable[[WorkflowContext], Any]
Guardrail = Callable[[StepResult], Any]
Until = Union[Handler, str, Mapping[str, Any], Sequence[Handler | str | Mapping[str, Any]]]  # noqa: UP007
Step = Union[
    str,
    Handler,
    Agent,
    "FlowSettings",
    "Task",
    "Discussion",
    "RepeatPattern",
    "OptimizePattern",
    "LoopPattern",
    "ParallelPattern",
    "RoutePattern",
    "WhenPattern",
]
Steps = Union[Step, Sequence[Step]]  # noqa: UP007
StepsOrWritten = Union[Step, Mapping[str, Any], Sequence[Step | Mapping[str, Any]]]  # noqa: UP007
"""A mapping is a step as a flow file has it."""


@dataclass(frozen=True)
class WorkflowHooksConfig:
    """Functions that watch a flow. Those of steps are called for its top-level functions, agents and tasks."""

    on_workflow_start: Callable[[Any, Any], Any] | None = None
    """Takes the flow and its input."""
    on_workflow_complete: Callable[[Any, Any], Any] | None = None
    """Takes the flow and its result."""
    on_step_start: Callable[[str, WorkflowContext], Any] | None = None
    on_step_complete: Callable[[str, StepResult], Any] | None = None
    on_step_error: Callable[[str, Exception], Any] | None = None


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
        description: str | None = None,
        hooks: WorkflowHooksConfig | Mapping[str, Callable[..., Any]] | None = None,
        **foreign: Any,
    ) -> None:
        llm, self.verbose = llm or foreign.pop("model", None), verbose and foreign.get("output") != "silent"
        check_foreign("AgentFlow", foreign)
        self.description = description
        self.hooks = hooks if isinstance(hooks, WorkflowHooksConfig) else WorkflowHooksConfig(**(hooks or {}))
        self.agents = list(agents or ())
        self.steps: list[Steps] = list(listed(steps) or self.agents)
        self.variables = dict(variables or {})
        self.name = name
        self.llm = llm
        self.budget = dict(budget) if budget else None
        self.max_wait = max_wait
        self._module = user_code.enclosing_module()


@dataclass(init=False)
class Task:
    """A step with a policy. `action` is a prompt with `{{variable}}`s, for `agent` or the default model."""

    name: str | None
    action: str | None
    agent: Agent | None
    handler: Handler | None
    max_retries: int
    """Further attempts after an error or a guardrail's no."""
    guardrails: Guardrail | Sequence[Guardrail] | None
    """Each returns `(ok, feedback)`. The next attempt sees the variable `validation_feedback`."""
    output_file: str | os.PathLike[str] | None
    output_variable: str | None
    should_run: Handler | None
    on_error: Literal["stop", "continue"]
    """With `continue` the later steps still run, and the run fails at its end."""
    tools: Sequence[Callable[..., Any]]
    """Beside the agent's own."""

    def __init__(
        self,
        name: str | None = None,
        *,
        action: str | None = None,
        agent: Agent | None = None,
        handler: Handler | None = None,
        max_retries: int = 3,
        guardrails: Guardrail | Sequence[Guardrail] | None = None,
        output_file: str | os.PathLike[str] | None = None,
        output_variable: str | None = None,
        description: str | None = None,
        should_run: Handler | None = None,
        on_error: Literal["stop", "continue"] = "stop",
        tools: Sequence[Callable[..., Any]] | None = None,
        **foreign: Any,
    ) -> None:
        """`description` is another name for `action`."""
        self.name, self.action, self.handler = name, description if action is None else action, handler
        self.agent = agent or (Agent(**config) if (config := foreign.pop("agent_config", None)) else None)
        self.max_retries, self.guardrails = max_retries, guardrails or foreign.pop("guardrail", None)
        self.output_file, self.output_variable = output_file, output_variable
        self.should_run, self.on_error, self.tools = should_run, on_error, listed(tools)
        if "output" in foreign or "retry_delay" in foreign:
            raise InputError(_NO_TASK_CONFIG, code="NOT_SUPPORTED")
        if on_error not in ("stop", "continue"):
            raise InputError(
                f"`on_error` is stop or continue, not {on_error!r}. For retries, set `max_retries`."
            )
        check_foreign("Task", foreign, IDLE_ON_A_TASK)
        if agent and self.action is None and len((name or "").split()) > 2:
            warnings.warn(
                "A Task's first argument is its name. To send that text, use `description=`.", stacklevel=2
            )


@dataclass
class Discussion:
    """Agents take turns in one conversation. `until` is checked after every turn."""

    agents: Sequence[Step]
    """With a speaker that is not an agent, each hears only the last turn, as the steps of a flow do."""
    rounds: int = 3
    until: Until | None = None
    select: Callable[..., Any] | Literal["round_robin"] | None = None
    """Takes `ctx`, or `(turn, ctx)`. Gives the next speaker, its name or its index."""
    by: Literal["any", "all"] = "any"
    window: int | None = None
    name: str = "discussion"


@dataclass
class RepeatPattern:
    steps: Steps
    until: Until | None
    max_iterations: int
    times: int | None
    score: Handler | str | None
    keep: Step | str | None
    limits: dict[str, Any]
    minimize: Handler | str | None = None


@dataclass
class OptimizePattern:
    propose: StepsOrWritten
    measure: StepsOrWritten
    start: Any
    scoring: dict[str, Handler | str | None]
    until: Until | None
    options: dict[str, Any]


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
    max_workers: int | None
    timeout: float | None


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
    minimize: Handler | str | None = None,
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
        minimize,
    )


def optimize(
    propose: StepsOrWritten,
    measure: StepsOrWritten = (),
    *,
    repo: str | os.PathLike[str] | None = None,
    start: Any = None,
    only: str | Sequence[str] = (),
    protect: str | Sequence[str] = (),
    link: str | Sequence[str] = (),
    require: Handler | str | None = None,
    minimize: Handler | str | None = None,
    maximize: Handler | str | None = None,
    samples: int = 1,
    candidates: int = 1,
    max_iterations: int = 10,
    until: Until | None = None,
    patience: int | None = None,
    min_gain: float | str = 0,
    budget: Mapping[str, Any] | None = None,
) -> OptimizePattern:
    """Improve a git repository or a text, keeping only the tries that measure better.

    With neither `repo` nor `start`, the text is the last step's output, or else the run's input.
    """
    paths = {"only": list(listed(only)), "protect": list(listed(protect)), "link": list(listed(link))}
    options = {"samples": samples, "candidates": candidates, "max_iterations": max_iterations, **paths}
    options |= {"patience": patience, "min_gain": min_gain, "budget": budget and dict(budget)}
    options["repo"] = None if repo is None else os.fspath(repo)
    scoring = {"require": require, "minimize": minimize, "maximize": maximize}
    return OptimizePattern(propose, measure, start, scoring, until, options)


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
    **foreign: Any,
) -> LoopPattern:
    """Run steps once for each item of a list, of the variable named by `over`, or of a file."""
    check_foreign("loop()", foreign)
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
    steps: Sequence[Steps],
    on_failure: Literal["partial_ok", "fail_fast", "fail_all"] = "partial_ok",
    *,
    max_workers: int | None = None,
    timeout: float | None = None,
    **foreign: Any,
) -> ParallelPattern:
    """Run steps at the same time. Their outputs are the list `parallel_outputs`."""
    check_foreign("parallel()", foreign)
    return ParallelPattern(steps, on_failure, max_workers, timeout)


def route(routes: Mapping[str, Steps], default: Steps | None = None) -> RoutePattern:
    """Run the steps of the first key that is a word of the last output, else those of `"default"`."""
    return RoutePattern({**routes, **({} if default is None else {"default": default})})


def when(condition: Handler | str, then_steps: Steps, else_steps: Steps | None = None) -> WhenPattern:
    """`condition` is a function of the context, or text such as `"{{score}} > 80"`."""
    return WhenPattern(condition, then_steps, else_steps or ())
