"""Exit statuses, JSON and tables."""

from __future__ import annotations

import json
import os
import stat
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from rondel_client.display.export import write_csv
from rondel_core.text import printable

EXIT_FAILED, EXIT_BAD_INPUT, EXIT_UNMET, EXIT_CANCELLED, EXIT_INTERRUPTED = 1, 2, 3, 4, 130
EXIT_STATUSES = {
    "passed": 0,
    "done": 0,
    "not_passed": EXIT_UNMET,
    "failed": EXIT_FAILED,
    "cancelled": EXIT_CANCELLED,
}
"""The exit status for each verdict of a run."""


def print_json(document: Any) -> None:
    def plain(value: BaseModel) -> Any:
        return value.model_dump(mode="json")

    print(json.dumps(document, indent=2, default=plain), flush=True)


def print_json_with_list(document: BaseModel, field: str, entries: Iterable[BaseModel]) -> None:
    """Print the document with `entries` as its last field, one on each line, without holding them all."""
    rest = json.dumps(document.model_dump(mode="json", exclude={field}), indent=2).removesuffix("\n}")
    print(f'{rest},\n  "{field}": [', end="")
    for number, entry in enumerate(entries):
        print("," * bool(number), json.dumps(entry.model_dump(mode="json")), sep="\n    ", end="")
    print("\n  ]\n}", flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([printable("" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Print `rows` as CSV, always in UTF-8.

    Output to an empty file starts with a byte-order mark, which Excel needs. Output to a pipe has no mark,
    because other programs would read it as data.
    """
    sys.stdout.flush()
    # Under PYTHONUNBUFFERED, `sys.stdout` would not notice a last row that a full disk cuts short.
    with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as output:
        write_csv(output, columns, rows, marked=_output_starts_a_file())


def _output_starts_a_file() -> bool:
    status = os.fstat(sys.stdout.fileno())
    return stat.S_ISREG(status.st_mode) and status.st_size == 0
