"""`AgentFlow`: a list of Python steps that runs durably."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from rondel._client import AsyncRun
from rondel._python.flow_compiler import compile_flow
from rondel._python.flow_result import Fields, FlowResult
from rondel._python.foreign import check_unsupported
from rondel._python.handlers import call_hook
from rondel._python.patterns import FlowSettings
from rondel._python.runtime import Runtime, runtime
from rondel._python.transcripts import with_transcript
from rondel._sync_client import Run
from rondel_client.display import wording
from rondel_client.display.terminal import say
from rondel_client.models import RunStatus
from rondel_client.submit.new_run import NewRun
from rondel_client.submit.user_code import CompiledFlow
from rondel_core.address import Address
from rondel_core.errors import RondelError

_MODEL_NAME = re.compile(r"(?:gpt|claude|gemini|llama|mistral|deepseek)-?\w*[\d-]|o\d(?:-|$)|\w+/")


class AgentFlow(FlowSettings):
    """A flow written in Python. Its steps run in order, and each finished step is recorded.

    Only `variables` and outputs survive a crash. State on `self` or in a closure lasts as long as the process.
    """

    status: str = "not_started"
    """The status of this flow's latest run."""
    step_statuses: Mapping[str, str] = MappingProxyType({})
    """The status of each step in the latest run, by the step's name. It is set when `start` returns."""

    def start(
        self,
        input: Any = "",
        run_id: str | None = None,
        *,
        tags: Mapping[str, str] | None = None,
        llm: str | None = None,
        verbose: bool | None = None,
        **foreign: Any,
    ) -> FlowResult:
        """Start a run, work on it until it ends, and return its result.

        Passing the `run_id` of an existing run continues that run. A failed run is returned, not raised.
        """
        check_unsupported("start()", foreign)
        engine, compiled, new = self._begin(input, run_id, tags, llm)
        return self._end(engine.block_on(new.id, self._run(engine, compiled, new, input, verbose)))

    run = start

    async def astart(
        self,
        input: Any = "",
        run_id: str | None = None,
        *,
        tags: Mapping[str, str] | None = None,
        llm: str | None = None,
        verbose: bool | None = None,
    ) -> FlowResult:
        engine, compiled, new = self._begin(input, run_id, tags, llm)
        return self._end(await engine.await_on(new.id, self._run(engine, compiled, new, input, verbose)))

    arun = astart

    def submit(
        self, input: Any = "", run_id: str | None = None, *, tags: Mapping[str, str] | None = None
    ) -> Run:
        """Start a run, and return a handle on it at once.

        This process works on the run in the background, until the run ends or the process exits. Then any worker
        that has the flow's module takes the run over.
        """
        return submitted(*self._begin(input, run_id, tags, None))

    def _compile(self) -> CompiledFlow:
        return compile_flow(self)

    def _begin(
        self, input: Any, run_id: str | None, tags: Mapping[str, str] | None, llm: str | None
    ) -> tuple[Runtime, CompiledFlow, NewRun]:
        if isinstance(run_id, str) and _MODEL_NAME.match(run_id):
            message = f'The second argument is the run\'s id. If `{run_id}` is a model, pass llm="{run_id}".'
            warnings.warn(message, stacklevel=3)
        engine = runtime()
        compiled = engine.as_begun(compile_flow(self, llm), run_id)
        new = engine.prepare(compiled, input, run_id, tags)
        self.status, self.step_statuses = "running", {}
        call_hook(self.hooks.on_workflow_start, self, input)
        return engine, compiled, new

    async def _run(
        self, engine: Runtime, compiled: CompiledFlow, new: NewRun, input: Any, verbose: bool | None
    ) -> FlowResult:
        result = await finished(engine, compiled, new, shown=self.verbose if verbose is None else verbose)
        result["variables"] = with_transcript({"input": input, **result.variables})
        return result

    def _end(self, result: FlowResult) -> FlowResult:
        self.status = result.status
        self.step_statuses = {step.name: step.status for step in result.steps}
        for step in result.steps if result.error else ():
            if result.error and step.status == "failed" and not Address(step.path).is_in_loop:
                call_hook(
                    self.hooks.on_step_error,
                    step.name,
                    RondelError(result.error.message, code=result.error.code),
                )
        call_hook(self.hooks.on_workflow_complete, self, result)
        return result


def submitted(engine: Runtime, compiled: CompiledFlow, new: NewRun) -> Run:
    engine.portal.call(engine.start_or_resume(replace(new, adoptable=compiled.name is not None)))
    engine.portal.call(engine.work_in_background(compiled, new.id))
    return Run(lambda: engine.portal, AsyncRun(engine.runner, new.id))


async def finished(engine: Runtime, compiled: CompiledFlow, new: NewRun, *, shown: bool) -> FlowResult:
    await engine.start_or_resume(new)
    if shown:
        say(f"Run {new.id} ({new.flow.name})")
    await engine.work(compiled, new.id, shown=shown)
    run: RunStatus = engine.service.queries.status(new.id, restored=True)
    if shown:
        error = [f"error: {wording.error_line(run)}"] if run.error else []
        say("\n".join([*wording.closing_lines(run), *error]))
    steps = [Fields(step | {"step": step["name"]}) for step in engine.service.queries.step_outputs(new.id)]
    return FlowResult(dict(run) | {"steps": steps})
