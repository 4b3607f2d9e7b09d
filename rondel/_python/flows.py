"""`AgentFlow`: a list of Python steps that runs durably."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rondel._python.runtime import Runtime, runtime
from rondel_client.control.operations import NewRun
from rondel_client.display import wording
from rondel_client.display.terminal import say
from rondel_client.models import CostSummary, LoopStatus, RunError, RunStatus, Status
from rondel_client.submit import user_code
from rondel_core.messages.endings import StopReason

if TYPE_CHECKING:
    from rondel._python.agents import Agent
    from rondel._python.compiled import Compiled
    from rondel._python.patterns import Steps
    from rondel._sync_client import Run


class Fields(Mapping[str, Any]):
    """Reads by key and by attribute."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        vars(self).update(fields)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __repr__(self) -> str:
        return repr(vars(self))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class FlowResult(Fields):
    """A run's fields, with `output`, `variables` and each step's `output` as Python values."""

    id: str
    status: Status
    stop_reason: StopReason | None
    output: Any
    variables: dict[str, Any]
    steps: list[Fields]
    """Each has `name` (also as `step`), `path`, `status` and `output`."""
    error: RunError | None
    loops: list[LoopStatus]
    cost: CostSummary


class AgentFlow:
    """Steps run in order, and each finished one is recorded.

    Only `variables` and outputs survive a crash. State on `self` or in a closure lasts as long as the process.
    """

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

    def start(
        self, input: Any = "", run_id: str | None = None, *, tags: Mapping[str, str] | None = None
    ) -> FlowResult:
        """Run to the end. The same `run_id` goes on with that run. A failed run is returned, not raised."""
        engine, compiled = runtime(), self._compile()
        new = engine.prepare(compiled, input, run_id, tags=tags)
        return engine.block_on(new.id, self._run(engine, compiled, new))

    run = start

    async def astart(
        self, input: Any = "", run_id: str | None = None, *, tags: Mapping[str, str] | None = None
    ) -> FlowResult:
        engine, compiled = runtime(), self._compile()
        new = engine.prepare(compiled, input, run_id, tags=tags)
        return await engine.await_on(new.id, self._run(engine, compiled, new))

    def submit(
        self, input: Any = "", run_id: str | None = None, *, tags: Mapping[str, str] | None = None
    ) -> Run:
        """Return a handle at once. This process works on the run in the background for as long as it lives."""
        from rondel._client import AsyncRun
        from rondel._sync_client import Run

        engine, compiled = runtime(), self._compile()
        new = engine.prepare(compiled, input, run_id, tags=tags)
        engine.portal.call(engine.open(compiled, new))
        engine.portal.call(engine.work_in_background(compiled, new.id))
        return Run(lambda: engine.portal, AsyncRun(engine.session, new.id))

    def _compile(self) -> Compiled:
        from rondel._python.flow_compiler import compile_flow

        return replace(compile_flow(self), flow_name=user_code.name_in_module(self, self._module))

    async def _run(self, engine: Runtime, compiled: Compiled, new: NewRun) -> FlowResult:
        await engine.open(compiled, new)
        if self.verbose:
            say(f"Run {new.id} ({self.name})")
        await engine.work(compiled, new.id, shown=self.verbose)
        run: RunStatus = engine.session.reader.status(new.id, restored=True)
        if self.verbose:
            say(wording.summary_line(run) + (f"\nerror: {wording.error_line(run)}" if run.error else ""))
        steps = [Fields(step | {"step": step["name"]}) for step in engine.session.reader.step_outputs(new.id)]
        return FlowResult(dict(run) | {"steps": steps})
