"""Reading the outcome of `confirm` from the value of its last step."""

from __future__ import annotations

from typing import Any

from rondel_activities.builtin.command_value import COULD_NOT_RUN, end_of, exit_code_of
from rondel_activities.failures import Fault
from rondel_core.flow.model import ShellStep, Step
from rondel_core.text import as_text, excerpt

_OUTPUT_SHOWN = 1200


def why_not_confirmed(last: Step, value: Any, failure: str | None, *, has_run: bool) -> str | None:
    """None if the try passed. Raises a `Fault` if `confirm` itself is broken, since no try could then be kept.

    Once `confirm` `has_run` for some try, a command that is not found is the fault of this try.
    """
    if failure:
        return failure
    if exit_code_of(value) in COULD_NOT_RUN and not has_run:
        raise _broken(f"Its command could not run: {end_of(value, _OUTPUT_SHOWN)}")
    fields = (
        [value[key] for key in ("ok", "passed", "approved") if key in value]
        if isinstance(value, dict)
        else []
    )
    passed = fields[0] if fields else value
    if isinstance(last, ShellStep) and value is not None and not isinstance(passed, bool):
        return None  # With `json` or `as_text`, a command that gave a value has exited with 0.
    if passed is not None and not isinstance(passed, bool):
        raise _broken(f"Its last step must give true or false, but gave {excerpt(as_text(value), 80)}.")
    return None if passed else f"{last.label}: {end_of(value, _OUTPUT_SHOWN) or 'it gave no value'}"


def _broken(why: str) -> Fault:
    return Fault(
        f"`confirm` cannot decide, so no try could be kept. {why}\nMend it, and fork the run with the new flow.",
        "BAD_CONFIRM",
        "never",
    )
