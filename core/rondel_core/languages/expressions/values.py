"""JavaScript's conversions and operators."""

from __future__ import annotations

import math
import operator
import re
from decimal import Decimal
from typing import Any, Final

from rondel_core.text import encodable


class _Undefined:
    def __repr__(self) -> str:
        return "undefined"


UNDEFINED: Final = _Undefined()
WHITESPACE: Final = (
    "\t\n\v\f\r \xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000\ufeff"
)
DECIMAL: Final = re.compile(r"[+-]?(?:Infinity|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)")

_RADIX = re.compile(r"0(?:[xX][0-9a-fA-F]+|[oO][0-7]+|[bB][01]+)")
_ASTRAL = re.compile("[\U00010000-\U0010ffff]")
_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def is_nullish(value: Any) -> bool:
    return value is None or value is UNDEFINED


def type_of(value: Any) -> str:
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int | float):
        return "number"
    if isinstance(value, str):
        return "string"
    return "undefined" if value is UNDEFINED else "object"


def truthy(value: Any) -> bool:
    if isinstance(value, list | dict):
        return True
    return value is not UNDEFINED and bool(value) and value == value


def code_units(text: str) -> str:
    """The text with one character for each UTF-16 unit, which is what JavaScript counts and compares."""
    if text.isascii():
        return text

    def pair(found: re.Match[str]) -> str:
        high, low = divmod(ord(found.group()) - 0x10000, 0x400)
        return chr(0xD800 + high) + chr(0xDC00 + low)

    return _ASTRAL.sub(pair, text)


def to_number(value: Any) -> float:
    if isinstance(value, int | float):
        try:
            return float(value)
        except OverflowError:
            return math.inf if value > 0 else -math.inf
    if is_nullish(value):
        return 0.0 if value is None else math.nan
    text = to_string(value).strip(WHITESPACE)
    if _RADIX.fullmatch(text):
        return to_number(int(text, 0))
    return float(text) if DECIMAL.fullmatch(text) else math.nan if text else 0.0


def to_integer(value: Any) -> int:
    number = to_number(value)
    return 0 if math.isnan(number) else int(max(-(2.0**53), min(2.0**53, number)))


def to_string(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool) or is_nullish(value):
        return "null" if value is None else repr(value).lower()
    if isinstance(value, list):
        return ",".join("" if is_nullish(part) else to_string(part) for part in value)
    return "[object Object]" if isinstance(value, dict) else _number_text(to_number(value))


def to_json_value(value: Any) -> Any:
    """What `JSON.stringify` would keep of a value."""
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        return int(value) if value.is_integer() and abs(value) <= 2**53 else value
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, list):
        return [to_json_value(part) for part in value]
    if isinstance(value, dict):
        return {encodable(key): to_json_value(part) for key, part in value.items() if part is not UNDEFINED}
    return None if value is UNDEFINED else value


def strictly_equal(left: Any, right: Any) -> bool:
    kind = type_of(left)
    if kind != type_of(right):
        return False
    if kind == "string":
        return code_units(left) == code_units(right)
    return to_number(left) == to_number(right) if kind == "number" else left is right


def loosely_equal(left: Any, right: Any) -> bool:
    if is_nullish(left) or is_nullish(right):
        return is_nullish(left) and is_nullish(right)
    if type_of(left) == type_of(right):
        return strictly_equal(left, right)
    left, right = _primitive(left), _primitive(right)
    if isinstance(left, str) and isinstance(right, str):
        return strictly_equal(left, right)
    return to_number(left) == to_number(right)


def binary(symbol: str, left: Any, right: Any) -> Any:
    if symbol in ("===", "!=="):
        return strictly_equal(left, right) == (symbol == "===")
    if symbol in ("==", "!="):
        return loosely_equal(left, right) == (symbol == "==")
    left, right = _primitive(left), _primitive(right)
    if symbol in _ORDER and isinstance(left, str) and isinstance(right, str):
        return _ORDER[symbol](code_units(left), code_units(right))
    if symbol == "+" and (isinstance(left, str) or isinstance(right, str)):
        return to_string(left) + to_string(right)
    first, second = to_number(left), to_number(right)
    return (_ORDER.get(symbol) or _ARITHMETIC[symbol])(first, second)


def _primitive(value: Any) -> Any:
    return to_string(value) if isinstance(value, list | dict) else value


def _divide(left: float, right: float) -> float:
    if right == 0:
        return math.nan if left == 0 else left * math.copysign(math.inf, right)
    return left / right


def _remainder(left: float, right: float) -> float:
    return math.nan if right == 0 or math.isinf(left) else math.fmod(left, right)


_ARITHMETIC: dict[str, Any] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": _remainder,
}


def _number_text(number: float) -> str:
    if not math.isfinite(number):
        return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"
    if number == 0:
        return "0"
    digits = Decimal(repr(number)).normalize()
    return format(digits, "f" if 1e-6 <= abs(number) < 1e21 else "e")
