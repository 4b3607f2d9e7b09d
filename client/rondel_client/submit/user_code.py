"""Loading users' code: `--app` modules, `file.py:name`, and the script behind a run that is resumed."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from rondel_client.submit.new_run import NewRun
from rondel_core.errors import InputError, RondelError, did_you_mean
from rondel_core.flow.difference import first_difference
from rondel_core.flow.model import Flow
from rondel_core.flow.sameness import is_same_program
from rondel_core.functions import Function
from rondel_core.messages.python_values import APP_MODULES
from rondel_core.messages.submission import App, OwnCode, Submission
from rondel_core.module_names import ModuleName
from rondel_core.registry import REGISTRY, is_compilable
from rondel_formats.flows.loading import CheckedFlow, load_flow


@dataclass(frozen=True)
class FlowName:
    """Where a Python flow, an agent or a durable function is: in a variable of a module."""

    module: ModuleName
    variable: str

    @property
    def full(self) -> str:
        return f"{self.module}:{self.variable}"


@dataclass
class CompiledFlow:
    """What a Python flow or agent gives when it is asked for its `Flow`."""

    checked: CheckedFlow
    functions: dict[str, Function]
    variables: dict[str, Any] = field(default_factory=dict)
    name: FlowName | None = None
    own_code: OwnCode | None = None
    require_input_fits: Callable[[Any], None] = lambda _: None

    @property
    def flow(self) -> Flow:
        return self.checked.flow

    def named_in(self, app: App) -> App:
        return (
            replace(app, flow_name=self.name.full, flow_file=str(self.name.module.file)) if self.name else app
        )

    def as_begun(self, submission: Submission) -> CompiledFlow:
        """Return this program's functions with the stored run's flow, if both are the same program.

        A run keeps the flow that it began with, even if the same program compiles to a different flow today.
        """
        today = self.checked.flow.to_data()
        if today == submission.flow or not is_same_program(submission, today):
            return self
        return replace(self, checked=load_flow(submission.flow, "native"))


_OnStart = Callable[[CompiledFlow, NewRun, bool], None]
_watchers: list[_OnStart] = []
_loading = threading.Lock()
_in_script: ContextVar[bool] = ContextVar("in_script")


class _Reached(BaseException):
    """Raised to end a script at the point where it would start a run.

    It is not an `Exception`, so that the script's own `except Exception` does not catch it.
    """


def intercept(compiled: CompiledFlow, new: NewRun, *, named: bool) -> None:
    if _watchers and (_in_script.get(False) or threading.current_thread().name != "rondel-call"):
        _watchers[-1](compiled, new, named)


def this_script() -> App | None:
    """Describe the running script, so that a resume can run it again.

    Returns None in a notebook or a test runner, which cannot be run again.
    """
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None)
    if path is None or not path.endswith(".py") or "site-packages" in Path(path).parts:
        return None
    if vars(main).get("__package__") in ("rondel", "rondel_cli"):
        return None
    return App(folder=str(Path.cwd()), script=str(Path(path).absolute()), arguments=sys.argv[1:])


def split_target(target: str) -> tuple[str, str] | None:
    """Split `file.py:name` into the file and the name. Returns None if the target is not a Python file."""
    module, _, name = target.rpartition(":") if ".py:" in target else (target, "", "")
    return (module, name) if module.endswith(".py") else None


def load_module(written: str, folder: Path) -> types.ModuleType:
    """Import a module by its path or dotted name, which makes its flows and marked functions known."""
    name = ModuleName.written_as(written, folder)

    def stop(compiled: CompiledFlow, new: NewRun, named: bool) -> None:
        raise _Reached

    with (
        _running(written, stop, name.file.parent if written.endswith(".py") else folder),
        REGISTRY.loading(name),
    ):
        module = _load_file(name.file) if written.endswith(".py") else importlib.import_module(written)
    APP_MODULES.add(module.__name__)
    return module


def _load_file(path: Path) -> types.ModuleType:
    """Import a file under its own name, or under another if a different file has that name."""
    names = chain([path.stem, f"rondel_app_{path.stem}"], (f"rondel_app{n}_{path.stem}" for n in count(2)))
    name = next(each for each in names if each not in sys.modules or _file_of(sys.modules[each]) == path)
    if name not in sys.modules:
        try:
            # A script with no `__main__` guard is stopped where it starts a run. What it has defined by then
            # is enough.
            with suppress(_Reached):
                _execute(path, types.ModuleType(name))
        except BaseException:
            sys.modules.pop(name, None)
            raise
    return sys.modules[name]


def _file_of(module: types.ModuleType) -> Path | None:
    return Path(file).resolve() if (file := getattr(module, "__file__", None)) else None


def load_modules_if_there(app: App | None) -> None:
    """Load those of the run's `--app` modules that this process has not loaded, ignoring any that fail.

    They are loaded even if functions with the right names are known, since those may come from another run's
    module.
    """
    for module in app.modules if app and not _in_script.get(False) else ():
        if app and not REGISTRY.has_loaded(ModuleName.written_as(module, Path(app.folder))):
            # If the run needs this module, `load_for_resume` loads it again and reports the error.
            with _loading, suppress(InputError):
                load_module(module, Path(app.folder))


def require_not_importing() -> None:
    if _in_script.get(False):
        raise InputError(
            'The module starts a run when it is imported. Put that under `if __name__ == "__main__":`.',
            code="APP_FAILED",
        )


def enclosing_module() -> str | None:
    """The name of the module whose top level is running, which is where a flow being made may get a name."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(
        (frame.f_globals.get("__name__") for frame in frames if frame.f_code.co_name == "<module>"), None
    )


def name_in_module(flow: object, module_name: str | None) -> FlowName | None:
    module = sys.modules.get(module_name or "")
    if module is None or _file_of(module) is None:
        return None
    variable = next((name for name, value in dict(vars(module)).items() if value is flow), None)
    return FlowName(ModuleName.of(module), variable) if variable else None


def load_target(file: str, name: str, folder: Path) -> CompiledFlow:
    flows = {key: value for key, value in vars(load_module(file, folder)).items() if is_compilable(value)}
    if name not in flows and (name or len(flows) != 1):
        hint = (
            did_you_mean(name, flows)
            or f" Write {file}:NAME, with one of: {', '.join(flows) or '(it has none)'}."
        )
        raise InputError(f"{file} has no AgentFlow or Agent named `{name}`.{hint}", code="APP_FAILED")
    variable = name or next(iter(flows))
    compiled: CompiledFlow = flows[variable]._compile()
    compiled.name = compiled.name or FlowName(ModuleName.written_as(file, folder), variable)
    return compiled


def load_for_resume(run_id: str, submission: Submission) -> None:
    """Load the code that a run was started with."""
    if submission.app is not None and not (_watchers and _in_script.get(False)):
        with _loading:
            _load_app(run_id, submission, submission.app)


def _load_app(run_id: str, submission: Submission, app: App) -> None:
    folder = Path(app.folder)
    for module in app.modules:
        load_module(module, folder)
    if app.target and (parts := split_target(app.target)):
        REGISTRY.use(run_id, load_target(*parts, folder).as_begun(submission))
    elif app.script:
        REGISTRY.use(run_id, _rerun_script(run_id, submission, app).as_begun(submission))
    elif (place := app.place_of_flow()) and (module_name := place[0]).file.exists():
        is_in_a_package = len(module_name.parts) > 1 and module_name.file.with_name("__init__.py").exists()
        load_module(".".join(module_name.parts) if is_in_a_package else str(module_name.file), folder)


def _rerun_script(run_id: str, submission: Submission, app: App) -> CompiledFlow:
    """Run the script up to where it starts this run. Earlier runs with an id give their stored results."""
    found: list[CompiledFlow] = []

    def watch(compiled: CompiledFlow, new: NewRun, named: bool) -> None:
        if named and new.id != (submission.origin or run_id):
            return
        change = first_difference(submission.flow, compiled.as_begun(submission).flow.to_data())
        # With no id and no variable to go by, only its flow says that this is the run's program.
        if not named and change and not (compiled.name and compiled.name.full == app.flow_name):
            raise InputError(
                f"The flow in {app.script} has changed since the run `{run_id}` began: {change}. "
                "Undo that to go on with the run, or start a new one.",
                code="FLOW_CHANGED",
            )
        if not named and new.submission.input != submission.input:
            raise InputError(
                f"Before it reaches the run `{submission.origin or run_id}`, {app.script} starts another that has no run_id, "
                "and that would be paid for again. Give each its run_id"
                + (", and fork again." if submission.origin else ", and run the script itself."),
                code="APP_FAILED",
            )
        found.append(compiled)
        raise _Reached

    path, own = Path(app.script or ""), (sys.argv, sys.modules["__main__"])
    try:
        sys.argv = [str(path), *app.arguments]
        with _running(str(path), watch, path.parent), suppress(_Reached):
            _execute(path, types.ModuleType("__main__"))
    finally:
        sys.argv, sys.modules["__main__"] = own
    if not found:
        raise InputError(
            f"{path} ended without starting the run `{run_id}` again. Start it there with that run_id.",
            code="APP_FAILED",
        )
    return found[0]


def _execute(path: Path, module: types.ModuleType) -> None:
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))


@contextmanager
def _running(name: str, watcher: _OnStart, import_folder: Path) -> Iterator[None]:
    if str(import_folder) not in sys.path:
        sys.path.insert(0, str(import_folder))
    _watchers.append(watcher)
    outside = _in_script.set(True)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except RondelError:
        raise
    except _Reached:
        raise InputError(
            f'{name} starts a run when it is imported. Put that under `if __name__ == "__main__":`.',
            code="APP_FAILED",
        ) from None
    except (Exception, SystemExit) as error:
        theirs = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        theirs = [
            frame
            for frame in theirs
            if not any(part in frame.filename for part in ("importlib", "contextlib", "pathlib"))
        ]
        place = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
        raise InputError(
            f"{name} could not be loaded{place}: {type(error).__name__}: {error}", code="APP_FAILED"
        ) from error
    finally:
        _watchers.pop()
        _in_script.reset(outside)


def adopt_surroundings(app: App) -> None:
    """Take on the working folder and the arguments that a run was started with, so that its steps see them.

    This changes the whole process, so it is only for a process that exists to resume that run.
    """
    with suppress(OSError):
        os.chdir(app.folder)
    if app.script:
        sys.argv = [app.script, *app.arguments]
