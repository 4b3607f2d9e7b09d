"""The list that a loop's expression gives, for its items or its cases."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rondel_core.errors import StepError
from rondel_core.languages.expressions import evaluate
from rondel_core.replies.parsing import list_in
from rondel_core.text import as_text, excerpt

NOT_A_LIST = "NOT_A_LIST"


def list_from(source: str, names: Mapping[str, Any], key: str = "over") -> list[Any]:
    value = names[source.strip()] if source.strip() in names else evaluate(source, names)
    items = list_in(value) if isinstance(value, str) else value
    if not isinstance(items, list):
        raise StepError(
            f"`{key}` must give a list, but `{excerpt(source)}` gave {excerpt(as_text(value), 60) or 'nothing'}. "
            "If a model writes the list, give that step `schema: [string]`.",
            code=NOT_A_LIST,
        )
    return items
