"""`AgentFlow`: a list of Python steps that runs durably."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rondel._client import AsyncRun
from rondel._python.flow_compiler import compile_flow
from rondel._python.patterns import FlowSettings
from rondel._python.runtime import Runtime, runtime
from rondel._sync_client import Run
from rondel_client.display import wording
from rondel_client.display.terminal import say
from rondel_client.models import CostSummary, LoopStatus, RunError, RunStatus, Status
from rondel_client.submit.new_run import NewRun
from rondel_client.submit.user_code import CompiledFlow
from rondel_core.messages.endings import StopReason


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


class AgentFlow(FlowSettings):
    """Steps run in order, and each finished one is recorded.

    Only `variables` and outputs survive a crash. State on `self` or in a closure lasts as long as the process.
    """

    def start(
        self, input: Any = "", run_id: str | None = None, *, tags: Mapping[str, str] | None = None
    ) -> FlowResult:
        """Run to the end. The same `run_id` goes on with that run. A failed run is returned, not raised."""
        engine, compiled = runtime(), self._compile()
        new = engine.prepare(compiled, input, run_id, tags)
        return engine.block_on(new.id, self._run(engine, compiled, new))

    run = start

    async def astart(
        self, input: Any = "", run_id: str | None = None, *, tags: Mapping[str, str] | None = None
    ) -> FlowResult:
        engine, compiled = runtime(), self._compile()
        new = engine.prepare(compiled, input, run_id, tags)
        return await engine.await_on(new.id, self._run(engine, compiled, new))

    def submit(
        self, input: Any = "", run_id: str | None = None, *, tags: Mapping[str, str] | None = None
    ) -> Run:
        """Return a handle at once. This process works on the run in the background for as long as it lives."""

        engine, compiled = runtime(), self._compile()
        new = engine.prepare(compiled, input, run_id, tags)
        engine.portal.call(engine.start_or_resume(new))
        engine.portal.call(engine.work_in_background(compiled, new.id))
        return Run(lambda: engine.portal, AsyncRun(engine.runner, new.id))

    def _compile(self) -> CompiledFlow:

        return compile_flow(self)

    async def _run(self, engine: Runtime, compiled: CompiledFlow, new: NewRun) -> FlowResult:
        await engine.start_or_resume(new)
        if self.verbose:
            say(f"Run {new.id} ({self.name})")
        await engine.work(compiled, new.id, shown=self.verbose)
        run: RunStatus = engine.service.queries.status(new.id, restored=True)
        if self.verbose:
            say(wording.summary_line(run) + (f"\nerror: {wording.error_line(run)}" if run.error else ""))
        steps = [
            Fields(step | {"step": step["name"]}) for step in engine.service.queries.step_outputs(new.id)
        ]
        return FlowResult(dict(run) | {"steps": steps})
