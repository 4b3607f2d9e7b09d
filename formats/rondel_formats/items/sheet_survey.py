"""Scanning a worksheet's XML for facts that openpyxl's read-only mode does not give.

These are the sheet's true size, its hidden rows, its merged cells, and the cells that have no usable value.
"""

from __future__ import annotations

from typing import IO
from xml.parsers import expat

from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter, range_boundaries

from rondel_core import limits

Place = tuple[int, int]
"""A row and a column, from 1."""


class TooLargeError(Exception):
    pass


def cell_name(place: Place) -> str:
    return f"{get_column_letter(place[1])}{place[0]}"


class SheetSurvey:
    def __init__(self, xml: IO[bytes], *, zero_is_unknown: bool) -> None:
        """Scan the worksheet in `xml`.

        `zero_is_unknown` says that the workbook asks to be recalculated when it is opened. A formula's stored
        0 is then a placeholder, and not a result.
        """
        self.rows = self.columns = 0
        self.hidden_rows: set[int] = set()
        self.merged_down: dict[Place, int] = {}
        """The last row of each merged range, by its first cell."""
        self.faults: dict[Place, str] = {}
        """The cells that have no usable value.

        Each maps to the name of its error, or to an empty string for a formula that was never computed.
        """
        self._zero_is_unknown = zero_is_unknown
        self._row = self._column = 0
        self._type, self._text, self._is_formula, self._in_value = "", "", False, False
        parser = expat.ParserCreate(namespace_separator=" ")
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._characters
        parser.ParseFile(xml)

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        tag = name.rpartition(" ")[2]
        self._in_value = tag in ("v", "t")
        if tag == "c":
            named = attributes.get("r")
            self._row, self._column = coordinate_to_tuple(named) if named else (self._row, self._column + 1)
            self._type, self._text, self._is_formula = attributes.get("t", ""), "", False
        elif tag == "f":
            self._is_formula = True
        elif tag == "row":
            self._row, self._column = int(attributes.get("r", self._row + 1)), 0
            if attributes.get("hidden") in ("1", "true"):
                self.hidden_rows.add(self._row)
        elif tag == "mergeCell":
            column, row, _, last_row = range_boundaries(attributes["ref"])
            if row and column and last_row:
                self.merged_down[row, column] = last_row

    def _characters(self, text: str) -> None:
        if self._in_value:
            self._text = self._text or text.strip()

    def _end(self, name: str) -> None:
        self._in_value = False
        if name.rpartition(" ")[2] != "c" or not (self._text or self._is_formula):
            return
        place = self._row, self._column
        is_filler = self._text == "0" and self._zero_is_unknown
        if self._type == "e":
            self.faults[place] = self._text
        elif self._is_formula and (is_filler or not (self._text or self._type == "str")):
            self.faults[place] = ""
        self.rows, self.columns = max(self.rows, self._row), max(self.columns, self._column)
        if self.rows * self.columns > limits.WORKBOOK_CELLS:
            raise TooLargeError(cell_name((self.rows, self.columns)))
