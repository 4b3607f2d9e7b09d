"""`validate`: everything that can be known about a flow without calling anything."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from rondel_client.submit.binding import read_files, routes_of
from rondel_client.submit.preparing import open_flow
from rondel_core.config.settings import Settings
from rondel_core.errors import InputError, InvalidFlowError, Problem, did_you_mean
from rondel_core.flow.input_types import typed_inputs
from rondel_core.flow.queries import functions_of, walk
from rondel_core.functions import FUNCTIONS
from rondel_core.messages.refs import NewValues
from rondel_core.planning.estimates import max_calls
from rondel_core.planning.plan import Finding
from rondel_formats.flows.loading import CheckedFlow, FlowSource


class Validation(BaseModel):
    model_config = ConfigDict(frozen=True)

    valid: bool
    errors: list[Problem]
    warnings: list[Problem]
    max_calls: int | None
    """Not counting retries and repairs. Null if it depends on a list that is not known yet."""


def validate(
    source: FlowSource,
    variables: Mapping[str, Any] | None = None,
    dialect: str | None = None,
    settings: Settings | None = None,
    *,
    check_functions: bool = False,
) -> Validation:
    """Prices are checked only if `settings` are given."""
    try:
        loaded, _, app = open_flow(source, (), dialect)
    except InvalidFlowError as error:
        return Validation(valid=False, errors=error.problems, warnings=[], max_calls=None)
    defaults = {name: value for name, value in loaded.flow.inputs.items() if value is not None}
    files = read_files(loaded, defaults | dict(variables or {}), NewValues(), required=False)
    errors = list(files.problems)
    try:
        typed_inputs(loaded.flow.types, variables or {})
    except InputError as error:
        errors.append(Problem(error.code, error.message))
    if check_functions and not (app and app.target):
        errors += unknown_functions(
            loaded, "Mark it with @rondel.function, in a module that is given as `app`."
        )
    return Validation(
        valid=not errors,
        errors=errors,
        warnings=loaded.warnings + files.notes + (_unpriced(loaded, defaults, settings) if settings else []),
        max_calls=max_calls(loaded.flow, files.counts),
    )


def unknown_functions(loaded: CheckedFlow, advice: str) -> list[Problem]:
    return [
        loaded.problem(
            Finding(
                "FUNCTION_NOT_FOUND",
                f"There is no function `{name}`.{did_you_mean(name, FUNCTIONS.named)} {advice}",
                place,
            )
        )
        for place, (step, _) in zip(loaded.plan.locations, walk(loaded.flow), strict=True)
        for name in functions_of(step)
        if name not in FUNCTIONS.named
    ]


def _unpriced(loaded: CheckedFlow, known: Mapping[str, Any], settings: Settings) -> list[Problem]:
    from rondel_core.billing.pricing import is_priced, unpriced_message

    found: dict[str, Problem] = {}
    for index, route in routes_of(loaded.flow, None, settings.default_model, known, settings):
        if route.name not in found and not is_priced(route):
            message = unpriced_message(route, settings)
            found[route.name] = loaded.problem(
                Finding("UNPRICED_MODEL", message, (*loaded.plan.locations[index], "model"))
            )
    return list(found.values())
