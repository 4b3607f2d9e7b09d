"""Exporting a batch's items as CSV or as an Excel workbook, in which no text can run as a formula."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import IO, Any

from rondel_client.models import Item
from rondel_core.text import as_text, printable

Row = Mapping[str, Any]
LONGEST_CELL = 32_767
_RESULTS = ("stop_reason", "iterations", "score", "usd", "error")
_CUT = " [cut: too long for a cell]"
_LARGEST_EXACT = 10**15
_LIKE_A_FORMULA = re.compile(r"\s*[=+@-]|\t")


def item_rows(items: Iterable[Item], *, flatten: bool = False) -> tuple[list[str], list[Row]]:
    """Return the column names and a row for each item, with the item's input before its results.

    With `flatten`, each field of an output gets a column of its own.
    """
    inputs, outputs = {"index": None}, dict[str, None]()
    rows: list[Row] = []
    for item in items:
        row = item.as_row()
        fields = _fields("output", row["output"]) if flatten else {"output": row["output"]}
        given = {key: part for key, part in row.items() if key not in ("output", *_RESULTS)}
        if flatten:
            given = {
                f"input_{key}" if key.startswith("output.") else key: part for key, part in given.items()
            }
        inputs |= dict.fromkeys(given)
        outputs |= dict.fromkeys(
            name for name, part in fields.items() if name != "output" or part is not None
        )
        rows.append(given | fields | {key: row[key] for key in _RESULTS})
    return [*inputs, *(outputs or ["output"]), *_RESULTS], rows


def _fields(name: str, value: Any) -> dict[str, Any]:
    if not (isinstance(value, dict) and value):
        return {name: value}
    return {
        path: leaf for key, part in value.items() for path, leaf in _fields(f"{name}.{key}", part).items()
    }


def write_csv(file: IO[str], columns: Sequence[str], rows: Iterable[Row], *, marked: bool) -> None:
    """Write the rows to `file` as CSV.

    With `marked`, the file starts with a byte-order mark, which Excel needs in order to read it as UTF-8.
    """
    if marked:
        file.write("\ufeff")
    writer = csv.writer(file)
    writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(row.get(column)) for column in columns] for row in rows)


def _csv_cell(value: Any) -> str:
    """Return a value as the text of a CSV cell.

    Text that starts like a formula gets an apostrophe in front, so that a spreadsheet does not run it.
    """
    if value is None or type(value) is int:
        return "" if value is None else str(value)  # Most cells of a long bill.
    text = printable(as_text(value))
    return (
        f"'{text}" if _LIKE_A_FORMULA.match(text) and not re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text) else text
    )


def write_workbook(file: IO[bytes], columns: Sequence[str], rows: Iterable[Row]) -> int:
    """Write the rows as an Excel workbook, and return how many cells were too long and had to be cut."""
    from openpyxl import Workbook  # It is slow to load.
    from openpyxl.cell import WriteOnlyCell

    book, cut = Workbook(write_only=True), 0
    sheet = book.create_sheet("items")
    sheet.freeze_panes = "A2"

    def cell(value: Any) -> Any:
        nonlocal cut
        if value is None or (
            isinstance(value, int | float | Decimal) and -_LARGEST_EXACT < value < _LARGEST_EXACT
        ):
            return value
        text = re.sub("[\ufffe\uffff]", "\ufffd", printable(as_text(value)))
        if len(units := text.encode("utf-16-le")) > 2 * LONGEST_CELL:
            cut += 1
            text = units[: 2 * (LONGEST_CELL - len(_CUT))].decode("utf-16-le", "ignore") + _CUT
        written = WriteOnlyCell(sheet, text)
        written.data_type = "s"
        return written

    sheet.append([cell(column) for column in columns])
    for row in rows:
        priced = {**row, "usd": row.get("usd") and Decimal(row["usd"])}
        sheet.append([cell(priced.get(column)) for column in columns])
    book.save(file)
    return cut
