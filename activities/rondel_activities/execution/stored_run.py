"""A run's flow and options, as a worker holds them."""

from __future__ import annotations

from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from rondel_activities.builtin.file_tools import FILE_FUNCTIONS
from rondel_core.errors import StepError
from rondel_core.flow.model import Flow, PromptStep, Step, TalkStep
from rondel_core.flow.parts import Budget, ModelOptions, ToolOptions
from rondel_core.flow.queries import speakers, walk
from rondel_core.functions import Function
from rondel_core.home_paths import expand_home
from rondel_core.languages.templates import render
from rondel_core.messages.refs import Ref
from rondel_core.messages.skeleton import Node
from rondel_core.messages.submission import ReplayMode, Submission
from rondel_core.messages.tasks import TurnTask
from rondel_core.planning.commands import CommandUse, use_of_command
from rondel_core.planning.constant_names import constant_in, nesting
from rondel_core.planning.planner import plan_flow
from rondel_core.registry import REGISTRY
from rondel_repositories.copies import Copy
from rondel_store.runs.values import Values


class StoredRun:
    """A run's flow and options, parsed once."""

    def __init__(self, run_id: str, submission: Submission) -> None:
        self.id = run_id
        self.submission = submission
        self.flow = Flow.model_validate(submission.flow)
        self._steps = list(walk(self.flow))
        self._speakers: dict[int, dict[tuple[str, int], ModelOptions]] = {}
        self._constant: dict[tuple[int, int], frozenset[str]] = {}
        self._find_function = REGISTRY.functions_for(run_id, self.flow, submission)

    def step(self, index: int) -> Step:
        return self._steps[index][0]

    def index_of(self, step: Step) -> int:
        return next(index for index, (each, _) in enumerate(self._steps) if each is step)

    def node(self, index: int) -> Node:
        return next(islice(self.submission.plan.descendants(), index, None))

    def use_of_command(self, index: int) -> CommandUse:
        return use_of_command(self.nesting[index], self._dotted_reads)

    @cached_property
    def _dotted_reads(self) -> set[str]:
        return {name for name, _ in plan_flow(self.flow).dotted_reads}

    @cached_property
    def nesting(self) -> list[tuple[Step, ...]]:
        return list(nesting(self.flow))

    def constant_in(self, depth: int, index: int) -> frozenset[str]:
        if (depth, index) not in self._constant:
            self._constant[depth, index] = constant_in(depth, self.flow, self.nesting[index])
        return self._constant[depth, index]

    def budget(self, index: int) -> Budget:
        own = self.step(index).own_budget() or Budget()
        return own.model_copy(update=self.submission.loop_budgets.get(str(index)))

    def max_wait(self, index: int) -> float | None:
        """The `max_wait` of the innermost flow that contains the step and has that setting."""
        return next((flow.max_wait for flow in reversed(self._steps[index][1]) if flow.max_wait), None)

    def speaker(self, task: TurnTask) -> ModelOptions:
        if task.node not in self._speakers:
            self._speakers[task.node] = speakers(*self._steps[task.node])
        voice = (f"judge{task.vote}", task.position) if task.role == "judge" else (task.role, task.party or 0)
        return self._speakers[task.node][voice]

    def tool_options(self, index: int, party: int | None) -> ToolOptions:
        step = self.step(index)
        if isinstance(step, TalkStep) and party is not None:
            return step.talk.parties[party]
        return step if isinstance(step, PromptStep) else ToolOptions()

    def function(self, name: str) -> Function:
        """Find one of the user's functions, or else a built-in file tool. Raises a `StepError`."""
        try:
            return self._find_function(name)
        except StepError:
            if self.submission.host and name in FILE_FUNCTIONS:
                return FILE_FUNCTIONS[name]
            raise

    def replays(self, index: int, mode: ReplayMode | None) -> bool:
        """Whether the calls of a step's own code are replayed. The run's `mode` overrides the step's setting."""
        return mode != "off" if mode else bool(getattr(self.step(index), "replay", True))

    def folder(self, template: str | None, names: dict[str, Any], copy: Copy | None = None) -> Path:
        written = expand_home(render(template or "", names))
        if copy is None:
            return Path(self.submission.folder or "") / written
        return copy.place_of(written) if written.is_absolute() else copy.folder / written

    def variables(self, values: Values, names: dict[str, Ref]) -> dict[str, Any]:
        return {"run": {"id": self.id}, **values.resolve(names)}
