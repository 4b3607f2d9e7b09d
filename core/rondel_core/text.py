"""Making any text safe to store, send and print."""

from __future__ import annotations

import json
import math
import re
from itertools import pairwise
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_TERMINAL_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|\([0-B])")


def encodable(text: str) -> str:
    """Join surrogate pairs (a stream can split them) and replace lone ones, which UTF-8 cannot hold."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def printable(text: str) -> str:
    """Spell out control characters, so that a reply cannot drive the reader's terminal."""
    plain = encodable(text).replace("\r\n", "\n")
    return _CONTROL.sub(lambda found: found.group().encode("unicode_escape").decode(), plain)


def without_colours(output: str) -> str:
    """A program's output without the sequences that set a terminal's colours and move its cursor."""
    return _TERMINAL_SEQUENCE.sub("", output)


def compact_json(value: Any) -> str:
    return encodable(json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False))


def as_text(value: Any) -> str:
    """How a value reads in a prompt: text as it is, null as nothing, the rest as JSON."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def excerpt(text: str, length: int = 120) -> str:
    one_line = " ".join(text[: length * 8].split())
    return one_line if len(one_line) <= length else one_line[: length - 1] + "…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def told_apart(*numbers: float, digits: int = 6) -> list[str]:
    """Each number with at least `digits` significant digits, and with more if rounding would blur how they differ."""

    def written(number: float, significant: int) -> str:
        # A whole part is written out, unless it is so long that its last digits mean nothing.
        whole = len(f"{abs(number):.0f}")
        return f"{number + 0:.{max(significant, whole) if whole <= 15 else significant}g}"

    gaps = (
        high - low for low, high in pairwise(sorted(numbers)) if not math.isclose(low, high, rel_tol=1e-12)
    )
    blur = min(gaps, default=math.inf) / 4
    enough = next(
        n for n in range(digits, 18) if all(abs(float(written(each, n)) - each) <= blur for each in numbers)
    )
    return [written(number, enough) for number in numbers]


def is_text_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return True


def loose_name(column: str) -> str:
    """A column's name in a normal form that ignores case, and treats spaces, `_` and `-` alike."""
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())
