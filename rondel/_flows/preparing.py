"""From what the user gave to a run that is ready to store. Every check here comes before any spending."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rondel._flows.binding import all_variables, read_files, routes_of, store_value
from rondel._flows.loading import Loaded
from rondel_client.control import NewRun
from rondel_core.errors import InputError, InvalidFlowError, StepError
from rondel_core.flow import Flow
from rondel_core.refs import NewValues
from rondel_core.settings import Settings
from rondel_core.submission import Submission


def prepare_run(
    loaded: Loaded,
    settings: Settings,
    input: Any = None,
    *,
    variables: Mapping[str, Any] | None = None,
    id: str | None = None,
    model: str | None = None,
    tags: Mapping[str, str] | None = None,
) -> NewRun:
    flow, values = loaded.flow, NewValues()
    known = all_variables(flow, variables or {})
    inputs = {name: store_value(values, value, f"The variable `{name}`") for name, value in known.items()}
    input_ref = store_value(values, input, "The input")
    files = read_files(loaded, known | {"input": input}, values, required=True)
    if files.problems:
        raise InvalidFlowError(files.problems)
    submission = Submission(
        flow.to_data(),
        loaded.planned.root,
        input_ref,
        inputs,
        files.items,
        model,
        settings.get("RONDEL_MODEL"),
    )
    new = NewRun(flow, submission, values, tags=dict(tags or {}))
    return new if id is None else replace(new, id=id)


def require_providers(submission: Submission, settings: Settings) -> None:
    """Raises unless this process has an endpoint and a key for each model that the flow names outright."""
    flow = Flow.model_validate(submission.flow)
    for route in routes_of(flow, submission, {}, settings):
        try:
            route.require_usable()
        except StepError as error:
            raise InputError(error.message, code=error.code) from None
