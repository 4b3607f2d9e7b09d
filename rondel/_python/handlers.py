"""The functions of an `AgentFlow`, each wrapped to take an invocation."""

from __future__ import annotations

import copy
import inspect
import os
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rondel._python.adapters import settled, verdict_of
from rondel._python.patterns import Guardrail, Handler, StepResult, WorkflowContext, WorkflowHooksConfig
from rondel._python.placeholders import PLACEHOLDER, value_of
from rondel._python.transcripts import TRANSCRIPT, with_transcript
from rondel_core.functions import HIDDEN_PREFIX, Function, Invocation, Returned
from rondel_core.home_paths import expand_home
from rondel_core.logs import log
from rondel_core.messages.python_values import flatten
from rondel_core.messages.tasks import REASONS, TALK
from rondel_core.text import as_text, encodable, excerpt


def step_function(handler: Handler, name: str, items: Sequence[str]) -> Function:
    """Wrap a user's function as a step. `items` names the item variables of the loops around the step."""
    items = tuple(items)

    def call(invocation: Invocation) -> Returned:
        result = _with_context(handler, invocation, name, items)
        if not isinstance(result, StepResult):
            return Returned(result)
        return Returned(result.output, stop=bool(result.stop_workflow))

    return Function(call)


def condition_function(predicate: Handler, name: str, items: Sequence[str]) -> Function:
    items = tuple(items)

    def call(invocation: Invocation) -> Returned:
        passed, feedback = verdict_of(_with_context(predicate, invocation, name, items))
        return Returned(passed, passed=passed, feedback=feedback)

    return Function(call)


def gate_function(
    name: str, should_run: Handler | None, hooks: WorkflowHooksConfig, items: Sequence[str]
) -> Function:
    def decide(context: WorkflowContext) -> bool:
        call_hook(hooks.on_step_start, name, context)
        if not (runs := should_run is None or bool(settled(should_run(context)))):
            call_hook(hooks.on_step_complete, name, StepResult(skipped=True))
        return runs

    return condition_function(decide, name, items)


def call_hook(hook: Callable[..., Any] | None, *arguments: Any) -> None:
    """Call a user's hook, if one is set. A hook only observes, so its errors are logged and not raised."""
    try:
        if hook:
            settled(hook(*arguments))
    except Exception:
        log.error("a hook raised", exc_info=True)


def failing_function(name_by_mark: Mapping[str, str]) -> Function:
    def call(invocation: Invocation) -> Returned:
        names = ", ".join(f"`{name}`" for mark, name in name_by_mark.items() if invocation.names.get(mark))
        raise RuntimeError(
            f"{names} failed, and the flow went on as `on_error` asks. To try again, fork the run."
        )

    return Function(call)


def selector_function(select: Callable[..., Any], speakers: Sequence[Any], names: Sequence[str]) -> Function:
    """Wrap a discussion's `select` as a function that returns the index of the next speaker.

    `select` takes either the context, or the turn's number (from 0) and the context.
    """
    needed = [each for each in inspect.signature(select).parameters.values() if each.default is each.empty]

    def choose(context: WorkflowContext) -> Any:
        turn = len(context.variables[TRANSCRIPT])
        chosen = settled(select(turn, context) if len(needed) == 2 else select(context))
        for known in (speakers, names, range(len(names))):
            if chosen in known and chosen is not True:
                return known.index(chosen)
        raise ValueError(
            f"`select` chose {excerpt(repr(chosen), 60)}, but the speakers are: {', '.join(names)}."
        )

    return step_function(hearing(choose, names), "select", ())


def hearing(handler: Handler, speakers: Sequence[str]) -> Handler:
    """Wrap a handler so that it finds each speaker's latest turn in the variable `<name>_output`."""

    def call(context: WorkflowContext) -> Any:
        for turn in context.variables[TRANSCRIPT]:
            context.variables[f"{speakers[turn['party']]}_output"] = turn["text"]
        return handler(context)

    return call


def guard_function(
    guardrails: Sequence[Guardrail], output_file: str | None, on_accepted: Callable[[StepResult], Any] | None
) -> Function:
    """Return a function that checks a task's output with the guardrails.

    If they all accept the output, the function writes it to `output_file` and calls `on_accepted`.
    """
    folder = Path.cwd()

    def call(invocation: Invocation) -> Returned:
        output = invocation.names["previous_result"]
        for guardrail in guardrails:
            passed, feedback = verdict_of(
                settled(guardrail(StepResult(output, variables=invocation.variables)))
            )
            if not passed:
                invocation.variables["validation_feedback"] = str(feedback or "The output was rejected.")
                return Returned(passed=False, feedback=invocation.variables["validation_feedback"])
        if invocation.variables.get("validation_feedback") is not None:
            invocation.variables["validation_feedback"] = None
        if output_file is not None:
            _write_whole(
                _path_for(output_file, folder, _run_and_loop_values(invocation, ()) | invocation.variables),
                output,
            )
        call_hook(on_accepted, StepResult(output))
        return Returned()

    return Function(call)


def _run_and_loop_values(invocation: Invocation, items: Sequence[str]) -> dict[str, Any]:
    """Return the extra values that a user's function sees in `ctx.variables`, such as `input` and `item`.

    They are only lent: they belong to the run or to an enclosing loop, and are not the flow's variables.
    """
    names = invocation.names
    lent = {"input": "" if names.get("input") is None else names["input"]}
    lent |= {"item": names["item"]} if "item" in names else {}
    for item in (each for each in items if isinstance(names.get(each), Mapping)):
        lent |= {f"{item}.{key}": value for key, value in names[item].items()}
    if "transcript" in names.get(TALK, {}):
        lent[TRANSCRIPT] = names[TALK]["transcript"]
    if names.get(REASONS) and not invocation.variables.get("feedback"):
        lent["feedback"] = names[REASONS]
    return lent


def _with_context(handler: Handler, invocation: Invocation, name: str, items: Sequence[str]) -> Any:
    """Call `handler` with a `WorkflowContext`, and return its result.

    The variables that the handler set or returned are stored as the flow's variables.
    """
    lent = _run_and_loop_values(invocation, items)
    own = {key: value for key, value in invocation.variables.items() if not key.startswith(HIDDEN_PREFIX)}
    context = WorkflowContext(
        lent["input"],
        invocation.names.get("previous_result"),
        with_transcript(own | copy.deepcopy(lent)),
        name,
        invocation.run_id,
        invocation.key,
    )
    result = settled(handler(context))
    returned = result.variables if isinstance(result, StepResult) else None
    for key, value in {**context.variables, **(returned or {})}.items():
        # A lent value that comes back unchanged, as in `{**ctx.variables}`, is not stored as a variable.
        if key not in lent or value != lent[key]:
            invocation.variables[key] = value
    return result


def _path_for(template: str, base: Path, variables: dict[str, Any]) -> Path:
    def value(found: re.Match[str]) -> str:
        try:
            return as_text(value_of(found[1], flatten(variables)[0]))
        except KeyError:
            raise ValueError(f"`output_file` uses `{found[1]}`, which has no value") from None

    template = str(expand_home(template))
    folder = (base / Path(template.partition("{{")[0] + "name").parent).resolve()
    path = (base / PLACEHOLDER.sub(value, template)).resolve()
    if "{{" in template and folder not in path.parents:
        raise ValueError(f"a variable would lead `output_file` out of {folder}, so nothing was written")
    return path


def _write_whole(path: Path, output: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(6)}.part")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(encodable(as_text(flatten(output)[0])))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
