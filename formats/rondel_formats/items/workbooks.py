"""One sheet of an .xlsx workbook, as a table."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.utils.datetime import from_excel

from rondel_core import limits
from rondel_core.errors import InputError, did_you_mean
from rondel_core.flow.model import ForEach
from rondel_core.text import counted, excerpt
from rondel_formats.decoding import read_bytes
from rondel_formats.items.cell_text import cell_text
from rondel_formats.items.sheet_survey import SheetSurvey, TooLargeError, cell_name
from rondel_formats.items.tables import ItemFileError, Row, Table, table_of

_COMPUTE_ON_OPENING = re.compile(rb'fullCalcOnLoad="(?:1|true)"')
_OLD_OR_ENCRYPTED = b"\xd0\xcf\x11\xe0"
# A workbook names a built-in format only by its number. openpyxl does not know those of East Asian and Thai
# editions of Excel, and its text for number 44 lacks the semicolons.
_DATE_FORMATS = frozenset([*range(27, 37), *range(50, 59), *range(71, 82)])
_LAST_DAY = 2_957_003  # 31 December 9999, counted from 1904.
_NUMBER_FORMATS = {
    44: '"$"#,##0.00;"$"(#,##0.00)',
    **dict(enumerate(("0", "0.00", "#,##0", "#,##0.00"), 59)),
    **dict(enumerate(("0%", "0.00%", "# ?/?", "# ??/??"), 67)),
}


def read_workbook(path: Path, each: ForEach, wanted: Set[str], *, reads_all: bool) -> Table:
    data = read_bytes(path, "workbook", limits.WORKBOOK_BYTES)
    try:
        # openpyxl warns about styles and extensions that it does not support, and that are not needed here.
        with warnings.catch_warnings(action="ignore"):
            name, others, survey, rows = _read_sheet(data, path, each.sheet)
    except InputError:
        raise
    except TooLargeError as error:
        message = f"{path} reaches cell {error}, over the limit of {limits.WORKBOOK_CELLS:,} cells. Split it, or save it as CSV."
        raise InputError(message, code="LIMIT_EXCEEDED") from None
    except Exception as error:  # A damaged file can make the library raise anything.
        why = (
            "it has a password, or is in the old .xls format" if data.startswith(_OLD_OR_ENCRYPTED) else error
        )
        message = f"{path} cannot be read as a workbook ({excerpt(str(why))}). Save it again as .xlsx, with no password."
        raise ItemFileError(message) from None
    if each.hidden_rows == "skip":
        rows = [row for row in rows if row[0] not in survey.hidden_rows]
        survey.faults = {
            place: fault for place, fault in survey.faults.items() if place[0] not in survey.hidden_rows
        }
    table = table_of(lambda: iter(rows), name, wanted, "row", each.summary_rows)
    if others and each.sheet is None:
        table.notes.append(
            f"{name} was read. For another ({', '.join(others[:10])}), set `sheet` beside `file`."
        )
    hidden = [number for number, _ in rows if number > table.header_line and number in survey.hidden_rows]
    if hidden and each.hidden_rows is None:
        raise ItemFileError(
            f"{name} has {counted(len(hidden), 'hidden or filtered row')}, from row {hidden[0]}. Set `hidden_rows` "
            "beside `file`: `skip` leaves them out, and `keep` makes them items."
        )
    _check_values(survey, table, name, None if reads_all or not wanted else wanted)
    return table


def _read_sheet(data: bytes, path: Path, wanted: str | None) -> tuple[str, list[str], SheetSurvey, list[Row]]:
    """Read the sheet named `wanted`, or else the first visible sheet.

    Returns the sheet's name for use in messages, the other sheets' names, the sheet's survey and its rows.
    """
    archive = ZipFile(io.BytesIO(data))
    parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
    if sum(part.file_size for part in parts) > limits.WORKBOOK_BYTES:
        most = limits.WORKBOOK_BYTES // limits.MEGABYTE
        message = f"{path} unpacks to more than the limit of {most} MB. Split it, or save the sheet as CSV."
        raise InputError(message, code="LIMIT_EXCEEDED")
    book = load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
    sheets: dict[str, Any] = {sheet.title: sheet for sheet in book.worksheets}
    title = _chosen(sheets, wanted, path)
    settings = b"".join(archive.read(part) for part in parts if part.filename.endswith("workbook.xml"))
    with sheets[title]._get_source() as xml:
        # Counting is far quicker than parsing, and finds most sheets that are too large.
        if (cells := xml.read().count(b"</c>")) > limits.WORKBOOK_CELLS:
            raise TooLargeError(f"number {cells:,}")
        xml.seek(0)
        survey = SheetSurvey(xml, zero_is_unknown=bool(_COMPUTE_ON_OPENING.search(settings)))
    others = [each for each in sheets if each != title]
    return f"{path}, sheet `{title}`", others, survey, list(_rows(sheets[title], survey))


def _chosen(sheets: dict[str, Any], wanted: str | None, path: Path) -> str:
    if wanted is None:
        return min(sheets, key=lambda title: sheets[title].sheet_state != "visible")
    for title in sheets:
        if title.strip().casefold() == wanted.strip().casefold():
            return title
    raise ItemFileError(
        f"{path} has no sheet `{wanted}`.{did_you_mean(wanted, sheets)} Its sheets are: {', '.join(sheets)}."
    )


def _rows(sheet: Any, survey: SheetSurvey) -> Iterator[Row]:
    """Yield the sheet's non-empty rows as text. A merged cell's text is repeated in each of its rows.

    The sheet's size is taken from `survey`, because the size that a sheet declares may be wrong.
    """
    merged: dict[int, tuple[int, str]] = {}
    cells_by_row = sheet.iter_rows(1, survey.rows, 1, survey.columns) if survey.rows else ()
    for number, cells in enumerate(cells_by_row, 1):
        texts = [_shown(cell, survey) for cell in cells]
        has_own_value = any(text.strip() for text in texts)
        for position, text in enumerate(texts):
            if survey.faults.get((number, position + 1)) == "":
                texts[position] = ""
            elif last_row := survey.merged_down.get((number, position + 1)):
                merged[position] = last_row, text
            elif position in merged and number <= merged[position][0]:
                texts[position] = merged[position][1]
        if has_own_value and any(text.strip() for text in texts):
            yield number, texts


def _shown(cell: Any, survey: SheetSurvey) -> str:
    if cell.value is None:
        return ""
    value, format_id = cell.value, cell.style_array.numFmtId
    if cell.data_type == "e":  # openpyxl also makes an error of a date that is out of range.
        survey.faults.setdefault((cell.row, cell.column), value)
    elif cell.data_type == "n" and format_id in _DATE_FORMATS and 0 <= value <= _LAST_DAY:
        value = from_excel(value, cell.parent.parent.epoch)
    return cell_text(value, _NUMBER_FORMATS.get(format_id, cell.number_format))


def _check_values(survey: SheetSurvey, table: Table, name: str, read: Set[str] | None) -> None:
    """Raise `InputError` if the flow may read a cell that holds an error or a formula never computed.

    `read` holds the columns that the flow reads, or is None for all of them. Such cells in other columns only
    add a note to `table`.
    """
    faults = {place: error for place, error in survey.faults.items() if place[0] >= table.header_line}
    for place, error in faults.items():
        if read is None or table.columns.get(place[1] - 1) in read:
            what = (
                f"holds the error {error}. Mend or clear it"
                if error
                else "holds a formula that was never computed. Open the workbook in a spreadsheet program and save it"
            )
            raise ItemFileError(f"{name}: cell {cell_name(place)} {what}.")
    if faults:
        table.notes.append(
            f"{name}: {counted(len(faults), 'cell')} that the flow does not read had an error or a formula that "
            f"was never computed, such as {cell_name(next(iter(faults)))}."
        )
