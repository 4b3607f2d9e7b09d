"""A workbook cell's value as the text that a person sees."""

from __future__ import annotations

import re
from datetime import datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal

_ESCAPED = re.compile("_x([0-9A-Fa-f]{4})_")
_PLAIN_FORMAT = re.compile(r"(?P<grouped>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%)?")
_DIGITS_SHOWN = 15
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


def cell_text(value: object, number_format: str | None) -> str:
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
            return value.isoformat(timespec="seconds")
        case time():
            return value.isoformat(timespec="seconds")
        case timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' * (value < timedelta())}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)


def _unescaped(escape: re.Match[str]) -> str:
    """Workbooks escape control characters only. Any other match is the user's own text."""
    code = int(escape[1], 16)
    return chr(code) if 0 < code < 32 else escape[0]


def _number(value: float, number_format: str) -> str:
    number = Decimal(value if isinstance(value, int) else f"{value:.{_DIGITS_SHOWN}g}")
    if (shape := _PLAIN_FORMAT.fullmatch(number_format)) is None:
        return f"{number:f}"
    places = len(shape["decimals"] or "")
    rounded = _EXACT.quantize(number * 100 if shape["percent"] else number, Decimal(10) ** -places)
    digits = f"{rounded.copy_abs():{',' if shape['grouped'] else ''}f}"
    return f"{'-' * (rounded < 0)}{digits.zfill(len(shape['whole']) + (places and places + 1))}{shape['percent'] or ''}"
