"""Reading tables of items, which may have titles, totals or unusual separators. Every cell stays text."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from itertools import dropwhile, islice, pairwise
from typing import Literal

from rondel_core import limits
from rondel_core.errors import InputError
from rondel_core.text import excerpt, loose_name

_SEPARATORS = ",;\t|"
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\n')
_TOTAL = re.compile(r"(?:grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_UNIT = re.compile(r"[(\[][^\d()\[\]]{1,10}[)\]]|[%$€£]|[mck]?[mgl]|m?s|°[CF]|USD|EUR|GBP")
_AMOUNT = re.compile(r"\D{0,5}\d[\d\s.,:'’]*\D{0,5}")
_NO_SEPARATOR = "\uffff"  # A Unicode noncharacter, so splitting at it leaves each line whole.
_SAMPLE_ROWS = 100

Row = tuple[int, list[str]]
RowChoice = Literal["keep", "skip"] | None
"""What to do with rows that may or may not be items. With no choice, a table that has any is refused."""


class ItemFileError(InputError):
    code = "BAD_ITEM_FILE"


@dataclass(frozen=True)
class Table:
    header_line: int
    columns: dict[int, str]
    """The name of each column, by its position from 0."""
    rows: Iterator[dict[str, str]]
    notes: list[str]


def read_table(
    text: str, name: str, wanted: Set[str], delimiter: str | None = None, summary_rows: RowChoice = None
) -> Table:
    """Parse delimited text, such as CSV, as a table.

    `wanted` holds the columns that the flow reads. Their names help to find the separator and the header row.
    """
    csv.field_size_limit(max(csv.field_size_limit(), limits.VALUE_BYTES))
    if declared := _DECLARED.match(text):
        text = "\n" + text[declared.end() :]
    separator = delimiter or (declared[1] if declared else _separator(text, name, wanted))
    advice = (
        ""
        if delimiter
        else f" It was split at {separator!r}: if that is wrong, set `delimiter` beside `file`."
    )
    return table_of(
        lambda: _rows(text, separator, name), name, wanted, "line", summary_rows, separator, advice
    )


def table_of(
    rows: Callable[[], Iterator[Row]],
    name: str,
    wanted: Set[str],
    unit: str,
    summary_rows: RowChoice,
    separator: str = "",
    advice: str = "",
) -> Table:
    """Find the header among `rows`, and return a table of the records below it.

    Each call of `rows` gives the non-empty rows from the start, with their numbers. `unit` is the word for
    those numbers in messages: "line" or "row".
    """
    sample = list(islice(rows(), _SAMPLE_ROWS))
    if not sample:
        raise ItemFileError(f"{name} is empty. It needs a header row.")
    header_line, header = _header(sample, wanted)
    columns = _columns(header, f"{name}, {unit} {header_line}")
    # Rename each column to the flow's spelling, so that `item.full_name` reads the column `Full Name`. A name
    # that some column has exactly is given to no other column.
    spelt = {loose_name(each): each for each in sorted(wanted - set(columns.values()))}
    columns = {position: spelt.pop(loose_name(column), column) for position, column in columns.items()}
    notes = []
    if not wanted and header_line > sample[0][0]:
        notes.append(
            f"{name}: {unit} {header_line} is taken for the header, and what is above it is left out.{advice}"
        )
    if not wanted and any(position not in columns for position in range(1, max(columns))):
        notes.append(
            f"{name}: the header on {unit} {header_line} leaves a column unnamed. "
            f"If it only groups the names below it, remove that {unit}."
        )

    def records() -> Iterator[dict[str, str]]:
        units_line = (
            _units_line([row for row in sample if row[0] > header_line]) if len(columns) > 1 else None
        )
        for line, cells in rows():
            if line <= header_line or (cells == header and len(columns) > 1):
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ItemFileError(
                    f"{name}, line {line}: {len(cells)} cells, but the header on line {header_line} has {len(header)}. "
                    f"Put a cell that holds {separator!r} in double quotes."
                )
            if summary_rows == "keep" or not (line == units_line or _is_total(cells)):
                yield _record(cells, columns)
            elif summary_rows is None:
                raise ItemFileError(
                    f"{name}: {unit} {line} looks like {'units' if line == units_line else 'a total'}, not an item "
                    f"(`{excerpt(', '.join(_filled(cells)), 60)}`). Remove it, or set `summary_rows` beside `file`: "
                    "`skip` leaves such rows out, and `keep` makes them items."
                )

    return Table(header_line, columns, records(), notes)


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _is_total(cells: list[str]) -> bool:
    """Whether a row is a total: a word such as `Total`, followed by nothing but amounts."""
    label, *amounts = _filled(cells)
    return bool(_TOTAL.fullmatch(label)) and bool(amounts) and all(map(_AMOUNT.fullmatch, amounts))


def _units_line(rows: list[Row]) -> int | None:
    """The number of the first of `rows` if that row gives the columns' units, such as `kg`. Otherwise None.

    Such a row holds nothing but units, and the next row has an amount below at least one of them.
    """
    if len(rows) < 2 or not all(map(_UNIT.fullmatch, _filled(rows[0][1]))):
        return None
    (line, units), (_, below) = rows[:2]
    has_amount = any(
        unit.strip() and _AMOUNT.fullmatch(cell) for unit, cell in zip(units, below, strict=False)
    )
    return line if has_amount else None


def _has_all(cells: list[str], wanted: Set[str]) -> bool:
    return set(map(loose_name, wanted)) <= set(map(loose_name, cells))


def _rows(text: str, separator: str, name: str, strict: bool = True) -> Iterator[Row]:
    """Yield each non-empty row, with the number of the line on which it starts."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ItemFileError(
            f'{name}, line {line}: its quotes do not match ({error}). Write a quote inside a quoted cell as "".'
        ) from None


def _separator(text: str, name: str, wanted: Set[str]) -> str:
    samples = {
        separator: list(islice(_rows(text[:1_000_000], separator, name, strict=False), _SAMPLE_ROWS))
        for separator in _SEPARATORS
    }

    def fit(separator: str) -> tuple[bool, float, int]:
        rows = [cells for _, cells in samples[separator]]
        named = bool(wanted) and any(len(cells) > 1 and _has_all(cells, wanted) for cells in rows)
        width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (1, 0)
        return named, count / len(rows) if width > 1 else 0, width

    best = "\t" if name.lower().endswith(".tsv") and "\t" in text else max(_SEPARATORS, key=fit)
    return _NO_SEPARATOR if not fit(best)[0] and _is_one_column(text, best, samples[best], wanted) else best


def _is_one_column(text: str, separator: str, sample: list[Row], wanted: Set[str]) -> bool:
    """Whether the table has only one column, so that `separator` is ordinary text inside its cells.

    This depends on whether a lone cell at the top is that column's header, or a title above a wider table.
    """
    if any(len(cells) == 1 and _has_all(cells, wanted) for _, cells in sample if wanted):
        return True
    if len(sample) < 2 or len(sample[0][1]) > 1 or sample[1][0] > sample[0][0] + 1:
        return False
    widths = [len(cells) for _, cells in sample]
    is_regular = (
        len(set(dropwhile(lambda width: width == 1, widths))) == 1 and widths.count(1) < len(widths) / 2
    )
    is_prose = not re.search(rf"{re.escape(separator)}\S", text[:100_000])
    return sample[0][1][0].strip().isidentifier() or is_prose or not is_regular


def _header(sample: list[Row], wanted: Set[str]) -> Row:
    for line, cells in sample if wanted else []:
        if _has_all(cells, wanted):
            return line, cells
    width = max(len(_filled(cells)) for _, cells in sample)
    for (line, cells), (next_line, _) in pairwise(sample):
        filled = len(_filled(cells))
        is_title = filled == 1 and width > 1 and (bool(cells[0].strip()) or width > 2)
        is_note = filled < width and next_line > line + 1
        if not (is_title or is_note):
            return line, cells
    return sample[-1]


def _columns(header: list[str], place: str) -> dict[int, str]:
    columns = {position: cell.strip() for position, cell in enumerate(header) if cell.strip()}
    for column, count in Counter(columns.values()).items():
        if count > 1:
            raise ItemFileError(f"{place}: two columns are named `{column}`. Rename one.")
    return columns


def _record(cells: list[str], columns: dict[int, str]) -> dict[str, str]:
    named = {column: cells[n].strip() if n < len(cells) else "" for n, column in columns.items()}
    return named | {
        f"column_{n + 1}": cell.strip() for n, cell in enumerate(cells) if n not in columns and cell.strip()
    }
