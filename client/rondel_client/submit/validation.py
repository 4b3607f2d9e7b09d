"""`validate`: everything that can be known about a flow without calling anything."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from rondel_client.submit.binding import model_warnings, read_files, routes_of
from rondel_client.submit.economy import economy_warnings
from rondel_client.submit.preparing import open_flow
from rondel_client.submit.readiness import RemoteCallers, unknown_functions
from rondel_client.submit.spool import SpooledValues
from rondel_core.config.mcp_servers import configured_server
from rondel_core.config.settings import Settings
from rondel_core.errors import InputError, InvalidFlowError, Problem, StepError
from rondel_core.flow.input_types import typed_inputs
from rondel_core.flow.mcp_names import OWN
from rondel_core.flow.queries import functions_of, servers_of, walk
from rondel_core.planning.estimates import max_calls
from rondel_core.planning.plan import Finding
from rondel_formats.flows.loading import CheckedFlow, FlowSource


class Validation(BaseModel):
    model_config = ConfigDict(frozen=True)

    valid: bool
    errors: list[Problem]
    warnings: list[Problem]
    max_calls: int | None
    """Not counting retries and repairs. Null if a metered command or a list that is not known yet decides."""
    calls_functions: bool = False
    """The flow calls the user's functions. Their own calls of models are billed, and are not in `max_calls`."""


def validate(
    source: FlowSource,
    variables: Mapping[str, Any] | None = None,
    dialect: str | None = None,
    settings: Settings | None = None,
    *,
    check_functions: bool = False,
    remote: RemoteCallers | None = None,
) -> Validation:
    """Check a flow without running it. Models and their prices are checked only if `settings` are given."""
    try:
        opened = open_flow(source, (), dialect)
    except InvalidFlowError as error:
        return Validation(valid=False, errors=error.problems, warnings=[], max_calls=None)
    checked, app = opened.checked, opened.app
    defaults = {name: value for name, value in checked.flow.inputs.items() if value is not None}
    files = read_files(checked, defaults | dict(variables or {}), SpooledValues(), required=False)
    errors = list(files.problems)
    try:
        typed_inputs(checked.flow.types, variables or {})
    except InputError as error:
        errors.append(Problem(error.code, error.message))
    if check_functions and not (app and app.target):
        errors += unknown_functions(
            checked, "Mark it with @rondel.function, in a module that is given as `app`."
        )
    # What only this server would refuse is a warning, since the flow itself is sound.
    refusals = remote.refusals(checked) if remote and not errors else []
    return Validation(
        valid=not errors,
        errors=errors,
        warnings=refusals
        + checked.warnings
        + files.notes
        + (_unknown_servers(checked, settings) if settings and not remote else [])
        + (_about_models(checked, defaults, settings) if settings else []),
        max_calls=None
        if opened.program and opened.program.own_code
        else max_calls(checked.flow, files.counts),
        calls_functions=any(functions_of(step) for step, _ in walk(checked.flow)),
    )


def _unknown_servers(checked: CheckedFlow, settings: Settings) -> list[Problem]:
    """Warn of each MCP server that is not configured here.

    These are not errors, since the worker may have another config.toml.
    """
    found = []
    for place, (step, _) in zip(checked.plan.locations, walk(checked.flow), strict=True):
        for name in (name for name in servers_of(step) if not name.startswith(OWN)):
            try:
                configured_server(name, settings)
            except StepError as error:
                found.append(checked.problem(Finding(error.code, error.message, (*place, "tools"))))
    return found


def _about_models(checked: CheckedFlow, known: Mapping[str, Any], settings: Settings) -> list[Problem]:
    from rondel_core.billing.pricing import is_priced, unpriced_message

    routes = routes_of(checked.flow, None, settings.default_model, known, settings)
    unpriced: dict[str, Problem] = {}
    for index, route, _ in routes:
        if route.name not in unpriced and not is_priced(route):
            message = unpriced_message(route, settings)
            unpriced[route.name] = checked.problem(
                Finding("UNPRICED_MODEL", message, (*checked.plan.locations[index], "model"))
            )
    cheaper = economy_warnings(checked, routes, settings) if checked.flow.economy not in (None, "off") else []
    return [*unpriced.values(), *model_warnings(checked, routes), *cheaper]
