"""Evaluating one sample of an `optimize`: its score, and any reason why the try cannot be kept."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rondel_activities.builtin.command_value import COULD_NOT_RUN, end_of, exit_code_of
from rondel_core.errors import StepError
from rondel_core.flow.model import Optimize
from rondel_core.languages.expressions import expression_reads, measure, passes
from rondel_core.planning.names import variables_of
from rondel_core.text import as_text, excerpt

_OUTPUT_SHOWN = 1200


@dataclass(frozen=True)
class Sample:
    score: float | None
    reason: str | None = None
    """Why the try cannot be kept."""
    require_was_false: bool = False
    """Whether `require` was properly evaluated and was false, as when the tests ran and some failed.

    The starting point may fail in this way, since making `require` hold is then the loop's job.
    """
    only_lacks_score: bool = False
    """`require` holds or is not set, and the `reason` is that there is no score."""


def read_sample(
    loop: Optimize, names: dict[str, Any], failure: str | None, failed_steps: list[str]
) -> Sample:
    """Evaluate the score and `require` from the variables that the `measure` steps set.

    `failure` is the error of the step that ended `measure` early, if any. The steps after it have not run.
    `failed_steps` names the variables of steps that failed, but whose `on_error` let `measure` go on.
    """
    score, no_score = (None, failure) if failure else _score(loop, names | dict.fromkeys(failed_steps))
    if loop.require is None:
        return Sample(score, no_score, only_lacks_score=bool(no_score))
    read = {name.partition(".")[0] for name in expression_reads(loop.require)}
    checks = {name: names.get(name) for name in variables_of(loop.measure) if name in read}
    if failure and not checks.keys() <= names.keys():
        return Sample(None, failure)
    try:
        if passes(loop.require, names, failed_steps):
            return Sample(score, no_score, only_lacks_score=bool(no_score))
    except StepError as error:
        return Sample(score, f"`require` could not be worked out: {error.message}")
    failed = {name: value for name, value in checks.items() if exit_code_of(value) != 0} or checks
    shown = (f"{name}: {end_of(value, _OUTPUT_SHOWN // len(failed))}" for name, value in failed.items())
    reason = "\n".join([f"`require` does not hold: {excerpt(loop.require, 80)}", *shown])
    return Sample(score, reason, not any(exit_code_of(value) in COULD_NOT_RUN for value in checks.values()))


def _score(loop: Optimize, names: dict[str, Any]) -> tuple[float | None, str | None]:
    """The score, or why there is none. A case's score may be a `bool`."""
    if (source := loop.objective) is None:
        return None, None
    try:
        value = measure(source, names)
    except StepError as error:
        return None, f"Its score could not be worked out: {error.message}"
    if isinstance(value, bool) and loop.cases:
        return value, None
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(score := float(value)):
            return score, None
    given = "null or NaN" if value is None else excerpt(as_text(value), 200) or "empty text"
    return None, f"Its score is not a number: `{excerpt(source, 80)}` gave {given}."
