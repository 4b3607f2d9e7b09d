"""A workbook cell's value as the text that a person sees."""

from __future__ import annotations

import re
from datetime import datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache

from xlfmt import format_value

_ESCAPED = re.compile("_x([0-9A-Fa-f]{4})_")
_DIGITS_SHOWN = 15
# Number formats that are ignored, because they add no unit or symbol and would only drop digits.
_BARE_FORMAT = re.compile(r"General|@|[#0.]+E[+-]0+|", re.IGNORECASE)
# A tag such as [$-409] names a language. The library would print it as a dollar sign.
_LANGUAGE_TAG = re.compile(r"\[\$-[^\]]*\]")


def cell_text(value: object, number_format: str | None) -> str:
    precision = "milliseconds" if "s.0" in (number_format or "") else "seconds"
    match value:
        case None:
            return ""
        case str():
            return _ESCAPED.sub(_unescaped, value).replace("\r\n", "\n").replace("\r", "\n")
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, number_format or "")
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case datetime():
            return value.isoformat(timespec=precision)
        case time():
            return value.isoformat(timespec=precision)
        case timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' * (value < timedelta())}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)


def _unescaped(escape: re.Match[str]) -> str:
    """Decode an `_xHHHH_` escape if it stands for a control character.

    Workbooks escape only control characters, so any other match is the user's own text and is kept.
    """
    code = int(escape[1], 16)
    return chr(code) if 0 < code < 32 else escape[0]


@lru_cache(maxsize=65_536)
def _number(value: float, number_format: str) -> str:
    """Format a number as the sheet shows it, or as plain digits if the format would hide its value."""
    number = Decimal(value if isinstance(value, int) else f"{value:.{_DIGITS_SHOWN}g}")
    if _BARE_FORMAT.fullmatch(number_format) or abs(number) >= 10**20:
        return f"{number:f}"
    number_format = _LANGUAGE_TAG.sub("", number_format)
    shown = _formatted(value, number_format)
    if value < 0 and re.search("[1-9]", shown) and shown == _formatted(-value, number_format):
        return f"-{shown}"  # The format marks a negative number only by colour, which text lacks.
    return shown or f"{number:f}"


def _formatted(value: float, number_format: str) -> str:
    return " ".join(format_value(value, number_format).split())
