"""The one place where a run's functions are found. No code is ever stored, only names.

A function's full name is its module's name and its own. It is either marked with `@rondel.function` or
`@rondel.tool`, or it belongs to a Python flow, an agent or a durable function that a module holds.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, TypeGuard, TypeVar

from cachetools import FIFOCache, LRUCache

from rondel_core.errors import StepError, did_you_mean
from rondel_core.flow.binding import names_that_bind
from rondel_core.flow.model import Flow
from rondel_core.flow.parts import COMMAND_TOOL
from rondel_core.flow.queries import has_a_repository
from rondel_core.flow.sameness import is_same_program
from rondel_core.functions import RUN_COMMAND, Function, FunctionTable
from rondel_core.messages.submission import App, Submission
from rondel_core.module_names import ModuleName

Found = TypeVar("Found")
_MOST_KEPT = 1000


class Program(Protocol):
    """A flow that was written in Python, with its functions."""

    @property
    def flow(self) -> Flow: ...

    @property
    def functions(self) -> FunctionTable: ...


class Compilable(Protocol):
    """An `AgentFlow`, an `Agent` or a durable function."""

    def _compile(self) -> Any: ...


def is_compilable(value: object) -> TypeGuard[Compilable]:
    # The class is asked, and not the value, which may be a proxy that answers to every name.
    kinds = type(value).__mro__
    return any(kind.__module__.startswith("rondel.") and "_compile" in vars(kind) for kind in kinds)


@dataclass(frozen=True)
class _Marked:
    function: Function
    module: ModuleName
    loaded_by: ModuleName | None
    """The `--app` module whose import marked the function, if it was marked in another module."""


@dataclass
class Registry:
    _marked: dict[str, dict[Path, _Marked]] = field(default_factory=dict)
    """By the function's own name, and then by its module's file."""
    _loaded: list[ModuleName] = field(default_factory=list)
    _in_use: dict[str, Program] = field(default_factory=dict)
    _started_here: FIFOCache[tuple[str, str], Program] = field(default_factory=lambda: FIFOCache(_MOST_KEPT))
    _compiled: LRUCache[int, tuple[Compilable, Program]] = field(default_factory=lambda: LRUCache(_MOST_KEPT))
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def mark(self, name: str, function: Function, module: str) -> None:
        """Register a marked function. It replaces one of the same name in the same module, as in a notebook."""
        named = ModuleName.of(sys.modules.get(module) or ModuleType(module))
        with self._lock:
            self._marked.setdefault(name, {})[named.file] = _Marked(function, named, _loading.get())

    def marked_names(self) -> list[str]:
        return list(self._marked)

    @contextmanager
    def loading(self, module: ModuleName) -> Iterator[None]:
        """Note that the functions which get marked in this block belong to the `--app` module `module`."""
        outer = _loading.set(module)
        try:
            yield
        finally:
            _loading.reset(outer)
        if module not in self._loaded:
            self._loaded.append(module)

    def has_loaded(self, module: ModuleName) -> bool:
        return any(module.closeness(each) for each in self._loaded)

    def remember(self, run_id: str, flow: Flow, program: Program) -> None:
        """Keep a program that this process has started, for the run and its forks, until newer ones push it out."""
        with self._lock:
            self._started_here[run_id, flow.digest()] = program

    def use(self, run_id: str, program: Program | None) -> None:
        """Say which program this process runs for a run. None ends that."""
        if program is None:
            self._in_use.pop(run_id, None)
        else:
            self._in_use[run_id] = program

    def functions_for(self, run_id: str, flow: Flow, submission: Submission) -> Callable[[str], Function]:
        """Give a function that finds the run's functions by name, or raises a `StepError` that says why not."""
        app, digest = submission.app or App(""), flow.digest()
        binding: list[tuple[Program, set[str]]] = []

        def find(name: str) -> Function:
            program = self._in_use.get(run_id) or (
                None if app.target else self._started_here.get((submission.origin or run_id, digest))
            )
            if program := program or self._program_in_a_module(app, submission):
                if not binding or binding[0][0] is not program:
                    binding[:] = [(program, names_that_bind(flow, program.flow))]
                if name in program.functions and name in binding[0][1]:
                    return program.functions[name]
            if found := self._find_marked(name, app):
                return found
            if name == COMMAND_TOOL and has_a_repository(flow):
                return RUN_COMMAND
            has_changed = program and program.flow.digest() != digest
            code = "FLOW_CHANGED" if has_changed else "FUNCTION_NOT_FOUND"
            raise StepError(self._why_not_found(name, app, program if has_changed else None), code=code)

        return find

    def _find_marked(self, name: str, app: App) -> Function | None:
        module, _, own_name = name.rpartition(":") if name not in self._marked else ("", "", name)
        written = [module] if module else app.modules
        wanted = [ModuleName.written_as(each, Path(app.folder)) for each in written]
        marked = list(self._marked.get(own_name, {}).values())
        fitting = _closest(
            (
                each,
                max(
                    (one.closeness(home) for one in wanted for home in (each.module, each.loaded_by) if home),
                    default=0,
                ),
            )
            for each in marked
        )
        # The run's modules may have the function from a module that something else had imported before them.
        if not fitting and not module and all(map(self.has_loaded, wanted)):
            fitting = marked
        if len(fitting) > 1:
            modules = sorted(".".join(each.module.parts) for each in fitting)
            raise StepError(
                f"There is a function `{own_name}` in each of {' and '.join(modules)}. Say which: name only its "
                f"module with --app, write `{modules[0]}:{own_name}` in `call`, or give one another `name=`.",
                code="FUNCTION_CLASH",
            )
        return fitting[0].function if fitting else None

    def _program_in_a_module(self, app: App, submission: Submission) -> Program | None:
        if (place := app.place_of_flow()) is None:
            return None
        wanted, variable = place
        # Another thread may import meanwhile. `copy` is one step, which `list(...items())` is not.
        candidates = (
            module
            for name, module in sys.modules.copy().items()
            if isinstance(module, ModuleType) and (name.endswith(wanted.parts[-1]) or name == "__main__")
        )
        modules = _closest((module, wanted.closeness(ModuleName.of(module))) for module in candidates)
        held = [
            {
                name: value
                for name, value in vars(module).copy().items()
                if variable in ("", name) and is_compilable(value)
            }
            for module in modules
        ]
        # A script that is also imported is in `sys.modules` twice, from one file.
        if len({module.__file__ for module in modules}) != 1:
            return None
        programs = [self._compile(each) for each in next(filter(None, held), {}).values()]
        if not variable and not app.target:
            # Nothing says which of the script's flows began the run, so only the very same flow will do.
            programs = [each for each in programs if is_same_program(submission, each.flow.to_data())]
        return programs[0] if len(programs) == 1 else None

    def _compile(self, source: Compilable) -> Program:
        with self._lock:
            if id(source) not in self._compiled:
                self._compiled[id(source)] = source, source._compile()
            return self._compiled[id(source)][1]

    def _why_not_found(self, name: str, app: App, program: Program | None) -> str:
        flow = f" of `{app.flow_name}`" if app.flow_name else ""
        if program and name in program.functions:
            return (
                f"The steps{flow} have changed since the run began, and its function `{name}` is known only by "
                "its place among them. It needs the code that the run began with."
            )
        if program:
            return (
                f"The code{flow} has changed since the run began, and has no function `{name}` any more. "
                "It needs the code that the run began with."
            )
        if app.flow_name:
            return f"The function `{name}`{flow} is not loaded. Name its module with --app."
        if name == COMMAND_TOOL:
            return f"The tool `{name}` runs commands in a copy of a repository. Add `repo: .` to the flow."
        modules = f" from {' or '.join(app.modules)}" if app.modules else ""
        return (
            f"The flow needs the function `{name}`{modules}, which is not loaded."
            f"{did_you_mean(name, set(self._marked) - {name})} "
            "Mark it with @rondel.function, and name its module with --app."
        )


def _closest(scored: Iterable[tuple[Found, int]]) -> list[Found]:
    fitting = [pair for pair in scored if pair[1]]
    return [found for found, score in fitting if score == max(score for _, score in fitting)]


_loading: ContextVar[ModuleName | None] = ContextVar("loading", default=None)
REGISTRY = Registry()
