"""Users' regular expressions, on RE2, whose matching time is linear in the text."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from rondel_core.text import encodable


@lru_cache(maxsize=256)
def compile_pattern(pattern: str) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(encodable(pattern), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise ValueError(
            f"the pattern cannot be used ({reason}); look-around and back-references are not supported"
        ) from None


def pattern_found(pattern: str, text: str) -> bool:
    return compile_pattern(pattern).search(encodable(text)) is not None
