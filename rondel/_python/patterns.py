"""The pieces that an `AgentFlow` is made of."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import Any, Literal, TypeAlias, Union

from rondel._python.adapters import listed
from rondel._python.agents import Agent
from rondel._python.foreign import IDLE_ON_A_TASK, WrongValueError, check_unsupported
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
    """A key for this call, which stays the same if a crash makes the call run again."""


@dataclass
class StepResult:
    output: Any = ""
    stop_workflow: bool = False
    """End the run after this step."""
    variables: dict[str, Any] = field(default_factory=dict)
    skipped: bool = False
    """True in the result that the hook `on_step_complete` gets for a step that `should_run` skipped."""

    @property
    def raw(self) -> Any:
        return self.output


_ON_FAILURE = ("partial_ok", "fail_fast", "fail_all")
_USUAL_RETRIES = 3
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
    "Repeat",
    "OptimizePattern",
    "Loop",
    "Parallel",
    "Route",
    "If",
]
Steps = Union[Step, Sequence[Step]]  # noqa: UP007
StepsOrWritten = Union[Step, Mapping[str, Any], Sequence[Step | Mapping[str, Any]]]  # noqa: UP007
"""One step or several, where a mapping is a step written as in a flow file."""


@dataclass(frozen=True)
class WorkflowHooksConfig:
    """Functions that are called as a flow runs.

    The `on_step_*` hooks are called for the flow's top-level functions, agents and tasks.
    """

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
        economy: str | float | None = None,
        repo: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        verbose: bool = True,
        description: str | None = None,
        hooks: WorkflowHooksConfig | Mapping[str, Callable[..., Any]] | None = None,
        **foreign: Any,
    ) -> None:
        llm, self.verbose = llm or foreign.pop("model", None), verbose and foreign.get("output") != "silent"
        self.default_agent_config = foreign.pop("default_agent_config", None)
        check_unsupported("AgentFlow", foreign)
        self.description = description
        self.hooks = hooks if isinstance(hooks, WorkflowHooksConfig) else WorkflowHooksConfig(**(hooks or {}))
        self.agents = list(agents or ())
        self.steps: list[Steps] = list(listed(steps) or self.agents)
        self.variables = dict(variables or {})
        self.name = name
        self.llm = llm
        self.budget = dict(budget) if budget else None
        self.max_wait = max_wait
        self.economy = economy
        self.repo = repo
        self._module = user_code.enclosing_module()


@dataclass(frozen=True)
class TaskExecutionConfig:
    """PraisonAI's other way to give a `Task` its `max_retries` and `on_error`. A flow reads no other field."""

    async_exec: bool = False
    quality_check: bool = True
    rerun: bool = True
    max_retries: int = _USUAL_RETRIES
    on_error: Literal["stop", "continue"] = "stop"


@dataclass(frozen=True)
class TaskOutputConfig:
    """PraisonAI's other way to give a `Task` its `output_file` and `output_variable`."""

    file: str | os.PathLike[str] | None = None
    json_model: Any = None
    pydantic_model: Any = None
    variable: str | None = None


@dataclass(init=False)
class Task:
    """A step with options such as retries, guardrails and an output file.

    `action` is a prompt, which may hold `{{variable}}` placeholders. It is sent to `agent`, or else to the
    default model.
    """

    name: str | None
    action: str | None
    agent: Agent | None
    handler: Handler | None
    max_retries: int
    """How many more attempts are made after an error, or after a guardrail rejects the output."""
    guardrails: Guardrail | Sequence[Guardrail] | None
    """Functions that check the output, and return `(ok, feedback)`.

    After a rejection, the next attempt finds the feedback in the variable `validation_feedback`.
    """
    output_file: str | os.PathLike[str] | None
    output_variable: str | None
    should_run: Handler | None
    on_error: Literal["stop", "continue"]
    """With `continue` the later steps still run, and the run fails at its end."""
    tools: Sequence[Callable[..., Any]]
    """Tools for this task, in addition to the agent's own."""

    def __init__(
        self,
        name: str | None = None,
        *,
        action: str | None = None,
        agent: Agent | None = None,
        handler: Handler | None = None,
        max_retries: int = _USUAL_RETRIES,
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
        self.agent_config = foreign.pop("agent_config", None)
        self.agent = agent or (Agent(**self.agent_config) if self.agent_config else None)
        if isinstance(execution := foreign.get("execution"), TaskExecutionConfig):
            foreign |= {"execution": None, "async_execution": execution.async_exec}
            max_retries = execution.max_retries if max_retries == _USUAL_RETRIES else max_retries
            on_error = execution.on_error if on_error == "stop" else on_error
        if isinstance(output := foreign.pop("output", None), TaskOutputConfig):
            output_file, output_variable = output_file or output.file, output_variable or output.variable
            check_unsupported(
                "Task", {"output_json": output.json_model, "output_pydantic": output.pydantic_model}
            )
        elif output is not None:
            raise InputError(
                "A Task's `output` is a TaskOutputConfig. Or use `output_file` and `output_variable`.",
                code="NOT_SUPPORTED",
            )
        self.max_retries, self.guardrails = max_retries, guardrails or foreign.pop("guardrail", None)
        self.output_file, self.output_variable = output_file, output_variable
        self.should_run, self.on_error, self.tools = should_run, on_error, listed(tools)
        if on_error not in ("stop", "continue"):
            raise WrongValueError(
                f"`on_error` is stop or continue, not {on_error!r}. For retries, set `max_retries`."
            )
        check_unsupported("Task", foreign, IDLE_ON_A_TASK)
        if agent and self.action is None and len((name or "").split()) > 2:
            warnings.warn(
                "A Task's first argument is its name. To send that text, use `description=`.", stacklevel=2
            )


Mends: TypeAlias = "Repeat | OptimizePattern | Loop | Discussion | str | Sequence[Mends]"
"""The earlier loops of the flow that a loop makes up for, given as patterns or as ids.

If the loop passes, it no longer counts against the run that those earlier loops did not pass.
"""


@dataclass
class Discussion:
    """Agents take turns in one conversation. `until` is checked after every turn."""

    agents: Sequence[Step]
    """The speakers. If any is not an agent, each speaker gets only the last turn, like a step of a flow."""
    rounds: int = 3
    until: Until | None = None
    select: Callable[..., Any] | Literal["round_robin"] | None = None
    """Picks the next speaker. It takes `ctx` or `(turn, ctx)`, and returns the speaker, its name or index."""
    by: Literal["any", "all"] = "any"
    window: int | None = None
    name: str = "discussion"
    mends: Mends = ()


@dataclass
class Repeat:
    step: Steps
    until: Until | None = None
    max_iterations: int = 10
    times: int | None = None
    _: KW_ONLY
    score: Handler | str | None = None
    minimize: Handler | str | None = None
    keep: Step | str | None = None
    patience: int | None = None
    min_gain: float | None = None
    budget: Mapping[str, Any] | None = None
    mends: Mends = ()

    def __post_init__(self) -> None:
        if self.step is None:
            raise WrongValueError("repeat() needs a step, or a list of steps, as its first argument.")


CasesGiven: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Any]
"""A list of cases, a file, or what a flow file's `cases` takes."""


@dataclass
class OptimizePattern:
    propose: StepsOrWritten
    measure: StepsOrWritten
    confirm: StepsOrWritten
    start: Any
    scoring: dict[str, Handler | str | None]
    until: Until | None
    options: dict[str, Any]
    mends: Mends = ()


@dataclass
class Loop:
    step: Steps | None = None
    over: str | Iterable[Any] | None = None
    from_csv: str | os.PathLike[str] | None = None
    from_file: str | os.PathLike[str] | None = None
    var_name: str = "item"
    parallel: bool = False
    max_workers: int | None = None
    output_variable: str | None = None
    _: KW_ONLY
    steps: Steps | None = None
    encoding: str | None = None
    delimiter: str | None = None
    summary_rows: Literal["keep", "skip"] | None = None
    mends: Mends = ()
    context: InitVar[str] = "full"

    def __post_init__(self, context: str) -> None:
        check_unsupported("loop()", {"context": context})
        if listed(self.step) and listed(self.steps):
            raise WrongValueError("loop() was given both `step` and `steps`. Put them all in `steps`.")
        if not listed(self.step) and not listed(self.steps):
            raise WrongValueError(
                "loop() has nothing to run for each item. Give it a `step`, or a list of `steps`."
            )
        if not isinstance(self.over, str | None):
            self.over = list(self.over)


@dataclass
class Parallel:
    steps: Sequence[Steps]
    on_failure: str = "partial_ok"
    _: KW_ONLY
    max_workers: int | None = None
    timeout: float | None = None
    context: InitVar[str] = "full"

    def __post_init__(self, context: str) -> None:
        check_unsupported("parallel()", {"context": context})
        if self.on_failure not in _ON_FAILURE:
            raise WrongValueError(
                f"`on_failure` is one of {', '.join(_ON_FAILURE)}, not {self.on_failure!r}."
            )


@dataclass
class Route:
    routes: Mapping[str, Steps]
    default: Steps | None = None

    def __post_init__(self) -> None:
        if self.default is None:
            self.default = self.routes.get("default", [])


@dataclass
class If:
    condition: Handler | str
    then_steps: Steps
    else_steps: Steps | None = None

    def __post_init__(self) -> None:
        self.else_steps = self.else_steps or []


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
    mends: Mends = (),
) -> Repeat:
    """Run a step, or a list of them, until `until` holds after an iteration or the cap is reached."""
    return Repeat(
        step,
        until,
        max_iterations,
        times,
        score=score,
        minimize=minimize,
        keep=keep,
        patience=patience,
        min_gain=min_gain,
        budget=budget,
        mends=mends,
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
    setup: str | None = None,
    writable: str | Sequence[str] = (),
    pass_env: str | Sequence[str] = (),
    sandbox: bool | Sequence[str] = True,
    require: Handler | str | None = None,
    minimize: Handler | str | None = None,
    maximize: Handler | str | None = None,
    confirm: StepsOrWritten = (),
    cases: CasesGiven | None = None,
    held_out: CasesGiven | float = 0.3,
    concurrency: int = 1,
    probe: bool = True,
    samples: int | None = None,
    candidates: int = 1,
    max_iterations: int = 10,
    until: Until | None = None,
    patience: int | None = None,
    min_gain: float | str = 0,
    budget: Mapping[str, Any] | None = None,
    mends: Mends = (),
) -> OptimizePattern:
    """Improve a git repository or a text, keeping only the tries that measure better.

    With neither `repo` nor `start`, it improves the files of the flow's `repo`. If the flow has none, it improves
    the last step's output, or else the run's input.
    """
    paths = {"only": list(listed(only)), "protect": list(listed(protect)), "link": list(listed(link))}
    options: dict[str, Any] = {
        "samples": samples,
        "candidates": candidates,
        "max_iterations": max_iterations,
        **paths,
    }
    options |= {"patience": patience, "min_gain": min_gain, "budget": budget and dict(budget)}
    options |= {
        "setup": setup,
        "writable": list(listed(writable)),
        "pass_env": list(listed(pass_env)),
        "sandbox": sandbox,
    }
    options |= {"cases": cases, "held_out": held_out, "concurrency": concurrency, "probe": probe}
    options["repo"] = None if repo is None else os.fspath(repo)
    scoring = {"require": require, "minimize": minimize, "maximize": maximize}
    return OptimizePattern(propose, measure, confirm, start, scoring, until, options, mends)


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
    steps: Steps | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    summary_rows: Literal["keep", "skip"] | None = None,
    mends: Mends = (),
    **foreign: Any,
) -> Loop:
    """Run steps once for each item of a list, of the variable named by `over`, or of a file."""
    check_unsupported("loop()", foreign)
    return Loop(
        step=step,
        steps=steps,
        over=over,
        from_csv=from_csv,
        from_file=from_file,
        var_name=var_name,
        parallel=parallel,
        max_workers=max_workers,
        output_variable=output_variable,
        encoding=encoding,
        delimiter=delimiter,
        summary_rows=summary_rows,
        mends=mends,
    )


def parallel(
    steps: Sequence[Steps],
    on_failure: Literal["partial_ok", "fail_fast", "fail_all"] = "partial_ok",
    *,
    max_workers: int | None = None,
    timeout: float | None = None,
    **foreign: Any,
) -> Parallel:
    """Run steps at the same time. Their outputs are the list `parallel_outputs`."""
    check_unsupported("parallel()", foreign)
    return Parallel(steps, on_failure, max_workers=max_workers, timeout=timeout)


def route(routes: Mapping[str, Steps], default: Steps | None = None) -> Route:
    """Choose steps by the previous step's output.

    The key that is the whole output is chosen, or else the first key that appears in the output as a word. If
    no key fits, the steps of `default`, or of the key `"default"`, run.
    """
    return Route(routes, default)


def when(condition: Handler | str, then_steps: Steps, else_steps: Steps | None = None) -> If:
    """Run `then_steps` if `condition` holds, and `else_steps` otherwise.

    `condition` is a function of the context, or text such as `"{{score}} > 80"`.
    """
    return If(condition, then_steps, else_steps)
