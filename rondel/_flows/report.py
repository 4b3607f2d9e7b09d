"""`validate`: everything that can be known about a flow without calling anything."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from rondel._flows.binding import read_files
from rondel._flows.loading import FlowSource
from rondel._flows.preparing import open_flow
from rondel_core.errors import InvalidFlowError, Problem
from rondel_core.estimates import max_calls
from rondel_core.refs import NewValues


class Validation(BaseModel):
    model_config = ConfigDict(frozen=True)

    valid: bool
    errors: list[Problem]
    warnings: list[Problem]
    max_calls: int | None
    """Not counting retries and repairs. Null if it depends on a list that is not known yet."""


def validate(source: FlowSource, variables: Mapping[str, Any] | None = None) -> Validation:
    try:
        loaded = open_flow(source)[0]
    except InvalidFlowError as error:
        return Validation(valid=False, errors=error.problems, warnings=[], max_calls=None)
    defaults = {name: value for name, value in loaded.flow.inputs.items() if value is not None}
    files = read_files(loaded, defaults | dict(variables or {}), NewValues(), required=False)
    return Validation(
        valid=not files.problems,
        errors=files.problems,
        warnings=loaded.warnings,
        max_calls=max_calls(loaded.flow, files.counts),
    )
