"""The functions of an `AgentFlow`, each wrapped to take an invocation."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rondel._python.adapters import settled, verdict_of
from rondel._python.patterns import Guardrail, Handler, StepResult, WorkflowContext
from rondel_core.functions import HIDDEN_PREFIX, Function, Invocation, Returned
from rondel_core.messages.python_values import flatten
from rondel_core.messages.tasks import TALK
from rondel_core.text import as_text, encodable

PLACEHOLDER = re.compile(r"\{\{\s*([^\W\d]\w*(?:\.\w+)*)\s*\}\}")


def step_function(handler: Handler, name: str) -> Function:
    def call(invocation: Invocation) -> Returned:
        result = _with_context(handler, invocation, name)
        if not isinstance(result, StepResult):
            return Returned(result)
        invocation.variables.update(result.variables or {})
        return Returned(result.output, stop=bool(result.stop_workflow))

    return Function(call)


def condition_function(predicate: Handler, name: str) -> Function:
    def call(invocation: Invocation) -> Returned:
        passed, feedback = verdict_of(_with_context(predicate, invocation, name))
        return Returned(passed, passed=passed, feedback=feedback)

    return Function(call)


def selector_function(select: Handler, party_of: Callable[[Any], Any]) -> Function:
    return Function(lambda invocation: Returned(party_of(_with_context(select, invocation, "select"))))


def guard_function(guardrails: Sequence[Guardrail], output_file: str | None) -> Function:
    """Checks a task's output and, once it is accepted, writes it."""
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
                _path_for(output_file, folder, _readable_names(invocation) | invocation.variables), output
            )
        return Returned()

    return Function(call)


def _readable_names(invocation: Invocation) -> dict[str, Any]:
    return {name: invocation.names[name] for name in ("item", "input") if name in invocation.names}


def _with_context(handler: Handler, invocation: Invocation, name: str) -> Any:
    names = invocation.names
    lent = {"item": names["item"]} if "item" in names else {}
    if "transcript" in names.get(TALK, {}):
        lent["discussion_transcript"] = names[TALK]["transcript"]
    shown = lent | {
        key: value for key, value in invocation.variables.items() if not key.startswith(HIDDEN_PREFIX)
    }
    given = "" if names.get("input") is None else names["input"]
    context = WorkflowContext(
        given, names.get("previous_result"), shown, name, invocation.run_id, invocation.key
    )
    result = settled(handler(context))
    invocation.variables.update({key: value for key, value in context.variables.items() if key not in lent})
    return result


def _path_for(template: str, base: Path, variables: dict[str, Any]) -> Path:
    def value(found: re.Match[str]) -> str:
        current: Any = flatten(variables)[0]
        for key in found[1].split("."):
            if not isinstance(current, dict) or key not in current:
                raise ValueError(f"`output_file` uses `{found[1]}`, which has no value")
            current = current[key]
        return as_text(current)

    template = str(Path(template).expanduser())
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
