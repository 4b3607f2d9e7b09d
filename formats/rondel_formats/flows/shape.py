"""Checking a flow's keys and types, in the user's words.

Broken parts are then taken out, so that the rest can still be checked and every error is seen at once.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import product
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rondel_core.errors import did_you_mean
from rondel_core.flow.model import OPTIONS_OF_KINDS, STEP_KINDS, BaseStep, Flow, Party
from rondel_core.flow.parts import Budget, Call, Cases, Judged, Marker
from rondel_core.planning.plan import Finding, Location
from rondel_core.text import excerpt

_MODELS: dict[str, type[BaseModel]] = {
    **{f"<{kind}>": step for kind, step in STEP_KINDS.items()},
    **OPTIONS_OF_KINDS,
    "parties": Party,
    "<marker>": Marker,
    "<judged>": Judged,
    "cases": Cases,
    "<cases>": Cases,
    "budget": Budget,
    "<called>": Call,
}
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
}
_LISTS_OF_STEPS = ("steps", "parallel", "then", "else", "propose", "measure", "confirm")
_ROUNDS = 6


def check_shape(data: Any) -> tuple[Flow | None, list[Finding]]:
    """Validate `data` as a `Flow`. Returns the flow without its broken parts, and the errors found.

    The flow is None if removing the broken parts does not make it valid.
    """
    working = json.loads(json.dumps(data))
    findings: list[Finding] = []
    for attempt in range(_ROUNDS):
        try:
            return Flow.model_validate(working), findings
        except ValidationError as error:
            errors = error.errors(include_url=False)
        if attempt == 0:
            findings = list(
                dict.fromkeys(
                    _explain(each, working) for each in errors if not _is_caused_by_misspelt_key(each, errors)
                )
            )
        # Remove the deepest places first, because removing an outer place also removes the places inside it.
        for place in sorted({_written_place(each, working) for each in errors}, key=len, reverse=True):
            _take_out(working, place)
    return None, findings


def step_lists(step: dict[str, Any]) -> Iterator[tuple[Location, list[Any]]]:
    """The lists of steps directly inside a flow or a step, as written."""
    for key in ("steps", "parallel", "then", "else"):
        if isinstance(step.get(key), list):
            yield (key,), step[key]
    for key, inner in product(OPTIONS_OF_KINDS, ("steps", "propose", "measure", "confirm")):
        if isinstance(step.get(key), dict) and isinstance(step[key].get(inner), list):
            yield (key, inner), step[key][inner]


def _written_place(error: ErrorDetails, data: Any) -> Location:
    """The error's location without pydantic's own labels for the members of a union."""
    place: list[str | int] = []
    for position, key in enumerate(error["loc"]):
        present = (
            key in data
            if isinstance(data, dict)
            else isinstance(data, list) and isinstance(key, int) and key < len(data)
        )
        if present:
            place.append(key)
            data = data[key]
        elif error["type"] == "missing" and position == len(error["loc"]) - 1:
            place.append(key)
    return tuple(place)


def _is_caused_by_misspelt_key(error: ErrorDetails, errors: list[ErrorDetails]) -> bool:
    """Whether `error` is about a missing key that another error reports as misspelt or misplaced.

    The user made one mistake, so only the other error is shown.
    """
    name = str(error["loc"][-1]) if error["loc"] else ""
    return error["type"] == "missing" and any(
        other["type"] == "extra_forbidden"
        and other["loc"][:-1] in (error["loc"][:-1], error["loc"][:-2])
        and (name == "marker" or did_you_mean(str(other["loc"][-1]), [name]))
        for other in errors[:200]
    )


def _keys(model: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


def _explain(error: ErrorDetails, data: Any) -> Finding:
    place, kind, given = _written_place(error, data), error["type"], error["input"]
    key = next((part for part in reversed(place) if isinstance(part, str)), "the flow")
    owner = next((part for part in reversed(error["loc"][:-1]) if part in _MODELS), "flow")
    if kind == "union_tag_not_found":
        return _not_a_step(given, place)
    if kind == "extra_forbidden":
        return _unknown_key(key, str(owner), place)
    if kind == "missing":
        return Finding(
            "MISSING_KEY",
            f"`{key}` is missing from this {str(owner).strip('<>').replace('parties', 'party')}. Add it.",
            place,
        )
    if kind == "value_error":
        rule = error["msg"].removeprefix("Value error, ")
    elif kind == "too_short":
        rule = f"must have at least {error['ctx']['min_length']} {'entry' if error['ctx']['min_length'] == 1 else 'entries'}"
    else:
        said = re.sub("(?:Input|String|List) should", "must", error["msg"])
        rule = f"must be {_EXPECTED[kind]}" if kind in _EXPECTED else said
    shown = "empty" if given in (None, "", []) else excerpt(json.dumps(given, ensure_ascii=False), 50)
    subject = f"Each entry of `{key}`" if place and isinstance(place[-1], int) else f"`{key}`"
    return Finding("INVALID_VALUE", f"{subject} {rule}, but it is {shown}.", place)


def _unknown_key(key: str, owner: str, place: Location) -> Finding:
    if owner == "<marker>":
        hint = (
            did_you_mean(key, ("marker", "judge", "call"))
            or " Use an expression, `marker`, `judge` or `call`."
        )
        return Finding("UNKNOWN_KEY", f"`{key}` is not a kind of condition.{hint}", place)
    known, kind = _keys(_MODELS[owner]), owner.strip("<>")
    if owner in STEP_KINDS and owner != "flow" and key in _keys(BaseStep):
        hint = f" It belongs to the step: put it beside `{kind}`, one level out."
    elif kind in _MODELS and kind != owner and key in _keys(_MODELS[kind]):
        hint = f" It belongs under `{kind}`: indent it one level."
    else:
        hint = did_you_mean(key, known) or f" The keys here are: {', '.join(known)}."
    return Finding("UNKNOWN_KEY", f"`{key}` is not a key here.{hint}", place)


def _not_a_step(given: Any, place: Location) -> Finding:
    keys = list(given) if isinstance(given, dict) else []
    if len(kinds := [key for key in keys if key in STEP_KINDS]) > 1:
        message = f"A step has one kind, but this has `{kinds[0]}` and `{kinds[1]}`. Split it in two."
        return Finding("CONFLICTING_KEYS", message, place)
    for key in keys:
        if key not in _keys(BaseStep) and (hint := did_you_mean(key, STEP_KINDS)):
            return Finding("UNKNOWN_KEY", f"`{key}` is not a kind of step.{hint}", (*place, key))
    return Finding("MISSING_KEY", f"A step needs an `id` and one of: {', '.join(STEP_KINDS)}.", place)


def _take_out(data: Any, place: Location) -> None:
    """Remove the invalid part at `place` from `data`, so that the rest can be checked.

    A key that is present is deleted. Otherwise the enclosing step is replaced with a step that does nothing.
    """
    holders = [data]
    for key in place[:-1]:
        if isinstance(holders[-1], dict) and key not in holders[-1]:
            return  # The place was inside a step that has already been replaced.
        holders.append(holders[-1][key])
    if place and isinstance(holders[-1], dict) and place[-1] in holders[-1]:
        del holders[-1][place[-1]]
        return
    for depth in range(len(place) - 1, 0, -1):
        if place[depth - 1] in _LISTS_OF_STEPS and isinstance(place[depth], int):
            holders[depth][place[depth]] = {"id": f"broken_{depth}_{place[depth]}", "set": "null"}
            return
