"""The methods and functions that expressions may call. Anything else is refused at validation."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from decimal import ROUND_HALF_UP, Context, Decimal
from statistics import fmean
from typing import Any

from rondel_core import limits
from rondel_core.languages.expressions.values import (
    DECIMAL,
    UNDEFINED,
    WHITESPACE,
    code_units,
    is_nullish,
    strictly_equal,
    to_integer,
    to_json_value,
    to_number,
    to_string,
    truthy,
)
from rondel_core.replies.markers import has_marker
from rondel_core.replies.parsing import json_or_none, parse_json
from rondel_core.text import as_text

Builtin = Callable[..., Any]
Callback = Callable[[Any, int], Any]

U = UNDEFINED
_BULLET = re.compile(r"^[ \t]*(?:[-*+•]|[0-9]+[.)])[ \t]+", re.MULTILINE)
_WHOLE = re.compile(r"([+-]?)(?:0[xX]([0-9a-fA-F]*)|([0-9]+))")


def check_length(length: int) -> None:
    if length > limits.VALUE_BYTES:
        raise ValueError(f"it builds a value over the limit of {limits.VALUE_BYTES // limits.MEGABYTE} MB")


def _units(value: Any) -> str:
    return code_units(to_string(value))


def _clamp(position: Any, text: str, default: int = 0) -> int:
    return default if position is U else max(0, min(len(text), to_integer(position)))


def _slice(sequence: Any, start: Any = U, end: Any = U) -> Any:
    return sequence[to_integer(start) : None if end is U else to_integer(end)]


def _at(sequence: Any, position: Any = U) -> Any:
    index = to_integer(position)
    return sequence[index] if -len(sequence) <= index < len(sequence) else U


def _substring(text: str, start: Any = U, end: Any = U) -> str:
    low, high = sorted((_clamp(start, text), _clamp(end, text, len(text))))
    return text[low:high]


def _split(text: str, separator: Any = U, most: Any = U) -> list[str]:
    parts = [text] if separator is U else text.split(cut) if (cut := _units(separator)) else list(text)
    return parts if most is U else parts[: to_integer(most) % 2**32]


def _replace(text: str, old: Any = U, new: Any = U, *, count: int) -> str:
    old = _units(old)
    new = re.sub(r"\$([$&])", lambda found: "$" if found[1] == "$" else str(old), _units(new))
    check_length(len(text) + len(new) * (text.count(old) if count < 0 else 1))
    return text.replace(old, new, count)


def _recase(change: Callable[[str], str]) -> Builtin:
    def whole(text: str) -> str:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")

    return lambda text: change(whole(text))


def _index_of(items: list[Any], wanted: Any = U, start: Any = U) -> int:
    positions = range(len(items))[to_integer(start) :]
    return next((index for index in positions if strictly_equal(items[index], wanted)), -1)


def _includes(items: list[Any], wanted: Any = U, start: Any = U) -> bool:
    if wanted != wanted:  # Unlike indexOf, includes finds NaN.
        return any(item != item for item in items[to_integer(start) :])
    return _index_of(items, wanted, start) >= 0


def _join(items: list[Any], separator: Any = U) -> str:
    glue = "," if separator is U else to_string(separator)
    parts = ["" if is_nullish(item) else to_string(item) for item in items]
    check_length(sum(map(len, parts)) + len(glue) * len(parts))
    return glue.join(parts)


def _to_fixed(value: float, places: Any = U) -> str:
    number, digits = to_number(value), to_integer(places)
    if not 0 <= digits <= 100:
        raise ValueError("toFixed takes 0 to 100 digits")
    if not abs(number) < 1e21:
        return to_string(number)
    exact = Decimal(number or 0).quantize(Decimal(1).scaleb(-digits), ROUND_HALF_UP, Context(prec=200))
    return format(exact, "f")


def _rounding(to_whole: Callable[[float], int]) -> Builtin:
    def apply(value: Any = U) -> float:
        number = to_number(value)
        return math.copysign(to_whole(number), number) if math.isfinite(number) else number

    return apply


def _extreme(pick: Builtin, empty: float) -> Builtin:
    def apply(*values: Any) -> float:
        numbers = [to_number(value) for value in values]
        if any(map(math.isnan, numbers)):
            return math.nan
        return float(pick(numbers, default=empty, key=lambda number: (number, math.copysign(1, number))))

    return apply


def _total(items: Any, combine: Callable[[list[float]], float | None]) -> float | None:
    """Apply `combine` to a list of numbers.

    The result is null if any element is not a number, so that a failed case is not counted as 0.
    """
    if not isinstance(items, list) or any(is_nullish(item) or not to_string(item).strip() for item in items):
        return None
    numbers = [to_number(item) for item in items]
    return combine(numbers) if math.isfinite(sum(map(abs, numbers))) else None


def _parse_float(value: Any = U) -> float:
    found = DECIMAL.match(to_string(value).lstrip(WHITESPACE))
    return float(found.group()) if found else math.nan


def _parse_int(value: Any = U, radix: Any = U) -> float:
    if radix is not U and radix != 10:
        raise ValueError("parseInt reads base 10 only")
    found = _WHOLE.match(to_string(value).lstrip(WHITESPACE))
    if not found or (found[2] == "" and radix is U):
        return math.nan
    size = float(found[3]) if found[3] else to_number(int(found[2], 16)) if radix is U else 0.0
    return -size if found[1] == "-" else size


def _entries(value: Any) -> dict[str, Any]:
    if isinstance(value, list | str):
        return {str(n): part for n, part in enumerate(code_units(value) if isinstance(value, str) else value)}
    return value if isinstance(value, dict) else {}


def _stringify(value: Any = U) -> Any:
    return U if value is U else json.dumps(to_json_value(value), ensure_ascii=False, separators=(",", ":"))


def _read_json(value: Any = U) -> Any:
    return json_or_none(value) if isinstance(value, str) else value


def _to_text(value: Any = U) -> str:
    return as_text(to_json_value(value))


def _has_marker(text: Any = U, marker: Any = "") -> bool:
    return bool(marker) and has_marker(to_string(text), to_string(marker))


def _to_list(value: Any = U) -> list[Any]:
    """A list, the JSON list in a text, or else a text's lines without their bullets."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [] if is_nullish(value) else [value]
    # In a bulleted text, a JSON list within a line, such as the citation `[1]`, is not the list that is
    # meant. So look for JSON only if the text starts with `[`, has a code fence, or has no bullets.
    if (value.lstrip().startswith("[") or "```" in value or not _BULLET.search(value)) and isinstance(
        items := json_or_none(value), list
    ):
        return items
    lines = (
        _BULLET.sub("", line).strip() for line in value.splitlines() if not line.lstrip().startswith("```")
    )
    return [line for line in lines if line]


# String methods get their text as UTF-16 units.
STRING_METHODS: dict[str, Builtin] = {
    "at": _at,
    "charAt": lambda text, at=U: text[to_integer(at) : to_integer(at) + 1] if to_integer(at) >= 0 else "",
    "concat": lambda text, *rest: _join([text, *map(to_string, rest)], ""),
    "endsWith": lambda text, part=U, end=U: text[: _clamp(end, text, len(text))].endswith(_units(part)),
    "includes": lambda text, part=U, start=U: _units(part) in text[_clamp(start, text) :],
    "indexOf": lambda text, part=U, start=U: text.find(_units(part), _clamp(start, text)),
    "replace": lambda text, old=U, new=U: _replace(text, old, new, count=1),
    "replaceAll": lambda text, old=U, new=U: _replace(text, old, new, count=-1),
    "slice": _slice,
    "split": _split,
    "startsWith": lambda text, part=U, start=U: text.startswith(_units(part), _clamp(start, text)),
    "substring": _substring,
    "toLowerCase": _recase(str.lower),
    "toUpperCase": _recase(str.upper),
    "trim": lambda text: text.strip(WHITESPACE),
    "trimEnd": lambda text: text.rstrip(WHITESPACE),
    "trimStart": lambda text: text.lstrip(WHITESPACE),
}
LIST_METHODS: dict[str, Builtin] = {
    "at": _at,
    "concat": lambda *parts: [
        item for part in parts for item in (part if isinstance(part, list) else [part])
    ],
    "includes": _includes,
    "indexOf": _index_of,
    "join": _join,
    "slice": _slice,
}
NUMBER_METHODS: dict[str, Builtin] = {"toFixed": _to_fixed}
CALLBACK_METHODS: dict[str, Callable[[list[Any], Callback], Any]] = {
    "every": lambda items, test: all(truthy(test(item, n)) for n, item in enumerate(items)),
    "filter": lambda items, test: [item for n, item in enumerate(items) if truthy(test(item, n))],
    "find": lambda items, test: next((item for n, item in enumerate(items) if truthy(test(item, n))), U),
    "map": lambda items, change: [change(item, n) for n, item in enumerate(items)],
    "some": lambda items, test: any(truthy(test(item, n)) for n, item in enumerate(items)),
}
FUNCTIONS: dict[str, Builtin] = {
    "Array.isArray": lambda value=U: isinstance(value, list),
    "Boolean": lambda value=U: truthy(value),
    "JSON.parse": lambda text=U: parse_json(to_string(text)),
    "JSON.read": _read_json,
    "JSON.stringify": _stringify,
    "Math.abs": lambda value=U: abs(to_number(value)),
    "Math.ceil": _rounding(math.ceil),
    "Math.floor": _rounding(math.floor),
    "Math.max": _extreme(max, -math.inf),
    "Math.min": _extreme(min, math.inf),
    "Math.round": _rounding(lambda number: math.floor(number) + (number % 1 >= 0.5)),
    "Math.trunc": _rounding(math.trunc),
    "Number": lambda value=0: to_number(value),
    "Object.keys": lambda value=U: list(_entries(value)),
    "Object.values": lambda value=U: list(_entries(value).values()),
    "String": lambda value="": to_string(value),
    "hasMarker": _has_marker,
    "mean": lambda items=U: _total(items, lambda numbers: fmean(numbers) if numbers else None),
    "sum": lambda items=U: _total(items, math.fsum),
    "toList": _to_list,
    "toText": _to_text,
    "isNaN": lambda value=U: math.isnan(to_number(value)),
    "parseFloat": _parse_float,
    "parseInt": _parse_int,
}
