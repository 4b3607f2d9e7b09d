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
from pathlib import Path
from typing import Any

from rondel_client.submit.new_run import NewRun
from rondel_core.errors import InputError, RondelError, did_you_mean
from rondel_core.flow.difference import first_difference
from rondel_core.flow.sameness import is_same_program
from rondel_core.functions import FUNCTIONS, Function, module_key
from rondel_core.messages.submission import App, OwnCode, Submission
from rondel_formats.flows.loading import CheckedFlow, load_flow


@dataclass
class CompiledFlow:
    """What a Python flow or agent gives when it is asked for its `Flow`."""

    checked: CheckedFlow
    functions: dict[str, Function]
    variables: dict[str, Any] = field(default_factory=dict)
    flow_name: str | None = None
    own_code: OwnCode | None = None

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
    if path is None or not path.endswith(".py") or {"site-packages", "rondel"} & set(Path(path).parts[-3:-1]):
        return None
    return App(folder=str(Path.cwd()), script=str(Path(path).absolute()), arguments=sys.argv[1:])


def split_target(target: str) -> tuple[str, str] | None:
    """Split `file.py:name` into the file and the name. Returns None if the target is not a Python file."""
    module, _, name = target.rpartition(":") if ".py:" in target else (target, "", "")
    return (module, name) if module.endswith(".py") else None


def load_module(written: str, folder: Path) -> types.ModuleType:
    """Import a module by its path or dotted name, and register its flows and marked functions."""
    path = (folder / written).resolve()

    marked_before = dict(FUNCTIONS.named)

    def stop(compiled: CompiledFlow, new: NewRun, named: bool) -> None:
        raise _Reached

    with _running(written, stop, path.parent if written.endswith(".py") else folder):
        if not written.endswith(".py"):
            module = importlib.import_module(written)
        elif getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
            module = sys.modules[path.stem]
        else:
            module = types.ModuleType(
                path.stem if path.stem not in sys.modules else f"rondel_app_{path.stem}"
            )
            # A script with no `__main__` guard is stopped where it starts a run. What it has defined by then
            # is enough.
            with suppress(_Reached):
                _execute(path, module)
    marked = {name: each for name, each in FUNCTIONS.named.items() if marked_before.get(name) is not each}
    FUNCTIONS.of_module[module_key(written)] = {**FUNCTIONS.of_module.get(module_key(written), {}), **marked}
    for variable, value in list(vars(module).items()):
        if _is_flow(value):
            compiled = value._compile()
            name = compiled.flow_name or f"{module_key(written)}:{variable}"
            flow = compiled.checked.flow
            FUNCTIONS.of_flow[name, flow.digest()] = flow.to_data(), compiled.functions
    return module


def load_modules_if_there(app: App | None) -> None:
    """Load those of the run's `--app` modules that this process has not loaded, ignoring any that fail.

    They are loaded even if functions with the right names are known, since those may come from another run's
    module.
    """
    for module in app.modules if app and not _in_script.get(False) else ():
        if app and module_key(module) not in FUNCTIONS.of_module:
            # If the run needs this module, `load_for_resume` loads it again and reports the error.
            with _loading, suppress(InputError):
                load_module(module, Path(app.folder))


def enclosing_module() -> str | None:
    """The name of the module whose top level is running, which is where a flow being made may get a name."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(
        (frame.f_globals.get("__name__") for frame in frames if frame.f_code.co_name == "<module>"), None
    )


def name_in_module(flow: object, module_name: str | None) -> str | None:
    names = dict(getattr(sys.modules.get(module_name or ""), "__dict__", {}))
    variable = next((name for name, value in names.items() if value is flow), None)
    return f"{module_key(names['__file__'])}:{variable}" if variable and names.get("__file__") else None


def load_target(file: str, name: str, folder: Path) -> CompiledFlow:
    flows = {key: value for key, value in vars(load_module(file, folder)).items() if _is_flow(value)}
    if name not in flows and (name or len(flows) != 1):
        hint = (
            did_you_mean(name, flows)
            or f" Write {file}:NAME, with one of: {', '.join(flows) or '(it has none)'}."
        )
        raise InputError(f"{file} has no AgentFlow or Agent named `{name}`.{hint}", code="APP_FAILED")
    variable = name or next(iter(flows))
    compiled: CompiledFlow = flows[variable]._compile()
    compiled.flow_name = compiled.flow_name or f"{module_key(file)}:{variable}"
    return compiled


def load_for_resume(run_id: str, submission: Submission) -> None:
    """Load the code that a run was started with. Raises if its flow has changed since."""
    if submission.app is not None and not (_watchers and _in_script.get(False)):
        with _loading:
            _load_app(run_id, submission, submission.app)


def _load_app(run_id: str, submission: Submission, app: App) -> None:
    folder = Path(app.folder)
    for module in app.modules:
        load_module(module, folder)
    if app.target and (parts := split_target(app.target)):
        compiled = load_target(*parts, folder)
    elif app.script:
        compiled = _rerun_script(run_id, submission, app)
    else:
        return
    compiled = compiled.as_begun(submission)
    if change := first_difference(submission.flow, compiled.checked.flow.to_data()):
        raise InputError(
            f"The flow in {app.target or app.script} has changed since the run `{run_id}` began: {change}. "
            "Undo that to go on with the run, or start a new one.",
            code="FLOW_CHANGED",
        )
    FUNCTIONS.of_run[run_id] = compiled.functions


def _rerun_script(run_id: str, submission: Submission, app: App) -> CompiledFlow:
    """Run the script up to where it starts this run. Earlier runs with an id give their stored results."""
    found: list[CompiledFlow] = []

    def watch(compiled: CompiledFlow, new: NewRun, named: bool) -> None:
        if named and new.id != (submission.origin or run_id):
            return
        is_alike = compiled.as_begun(submission).checked.flow.to_data() == submission.flow
        if not named and is_alike and new.submission.input != submission.input:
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


def _is_flow(value: Any) -> bool:
    return type(value).__module__.startswith("rondel.") and hasattr(value, "_compile")


def adopt_surroundings(app: App) -> None:
    """Take on the working folder and the arguments that a run was started with, so that its steps see them.

    This changes the whole process, so it is only for a process that exists to resume that run.
    """
    with suppress(OSError):
        os.chdir(app.folder)
    if app.script:
        sys.argv = [app.script, *app.arguments]
