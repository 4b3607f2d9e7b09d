"""Files of items for `for_each`: CSV, a workbook, JSON Lines, a JSON list, or one item a line."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rondel_core.flow.model import ForEach
from rondel_core.replies.parsing import parse_json
from rondel_core.text import counted
from rondel_formats.decoding import decode_as, first_non_ascii_line, read_bytes, without_fence
from rondel_formats.items.tables import ItemFileError, read_table

_TABLES = (".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xlsm")
_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
_JSON = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class ItemFile:
    items: Iterable[Any]
    notes: list[str]
    """Warnings about what was guessed or repaired in the file, and how the user can override that.

    The list is complete only after `items` has been read to its end.
    """
    columns: Sequence[str] | None = None
    """The names of a table's columns, even if the table has no rows. None if the file is not a table."""


def read_items(path: Path, each: ForEach, wanted: Set[str], *, reads_all: bool) -> ItemFile:
    """Read the items in the file at `path`, with the options of the `for_each` step `each`.

    `wanted` holds the fields of `item` that the flow names. `reads_all` says that the flow may read the other
    fields too.
    """
    if path.suffix.lower() in _WORKBOOKS and each.format is None:
        # Imported here because openpyxl is slow to load.
        from rondel_formats.items.workbooks import read_workbook

        table = read_workbook(path, each, wanted, reads_all=reads_all)
        return ItemFile(table.rows, table.notes, list(table.columns.values()))
    if path.suffix.lower() in _OTHER_WORKBOOKS and each.format is None:
        raise ItemFileError(f"{path} is a kind of workbook that Rondel cannot read. Save it as .xlsx.")
    if each.sheet is not None:
        raise ItemFileError(f"`sheet` is for an .xlsx workbook, and {path} is none. Remove it.")
    if path.is_dir():
        raise ItemFileError(f"{path} is a folder. To make each of its files an item, use `files`.")
    text, notes = _text_of(path, each.encoding)
    suffix = f".{each.format}" if each.format else path.suffix.lower()
    has_fields = each.format is None and bool(wanted - {"length"})
    if suffix in _JSON or (has_fields and suffix not in _TABLES and text.lstrip().startswith("{")):
        return ItemFile(_json_items(text, path, notes), notes)
    # Spreadsheets save tab-separated tables as .txt.
    if suffix in _TABLES or has_fields or each.delimiter:
        delimiter = "\t" if each.delimiter in ("tab", "\\t") else each.delimiter
        table = read_table(text, str(path), wanted, delimiter, each.summary_rows)
        return ItemFile(table.rows, notes + table.notes, list(table.columns.values()))
    return ItemFile([line.strip() for line in text.split("\n") if line.strip()], notes)


def _text_of(path: Path, encoding: str | None) -> tuple[str, list[str]]:
    """The file's text, and notes on how it was read."""
    decoded = decode_as(read_bytes(path, "file of items"), f"The file of items {path}", encoding)
    text, notes = without_fence(decoded.text), []
    if not text.strip():
        raise ItemFileError(f"{path} is empty. Check that it was saved or exported whole.")
    if decoded.guessed:
        notes.append(
            f"{path} is not in a Unicode encoding, and was read as {decoded.guessed}, as in `{first_non_ascii_line(text)}`. "
            "If that looks wrong, set `encoding` beside `file`, or save it as UTF-8."
        )
    if decoded.nul_line:
        notes.append(f"{path}: NUL characters were left out, the first on line {decoded.nul_line}.")
    return text, notes


def _json_items(text: str, path: Path, notes: list[str]) -> Iterator[Any]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    constants: list[str] = []
    nulls, first_place = 0, ""
    is_json_file = path.suffix.lower() == ".json"

    def parsed(source: str, line: int, place: str) -> Any:
        nonlocal nulls, first_place
        constants.clear()
        try:
            value = parse_json(source, constants.append)
        except ValueError as error:
            raise _not_json(path, text, line, error) from None
        if constants and not nulls:
            first_place = f"`{constants[0]}`{place}"
        nulls += len(constants)
        return value

    if (len(lines) > 1 or is_json_file) and not _has_a_value_a_line(lines):
        whole = parsed(text, 1, "")
        yield from whole if isinstance(whole, list) else [whole]
    else:
        for number, line in lines:
            yield parsed(line.strip().removesuffix(","), number, f" on line {number}")
    if nulls:
        notes.append(
            f"{path}: {counted(nulls, 'value')} that JSON cannot hold became null, such as {first_place}."
        )


def _has_a_value_a_line(lines: list[tuple[int, str]]) -> bool:
    """Whether the text is JSON Lines: its first line is a whole JSON value, and more lines follow."""
    try:
        json.loads(lines[0][1].strip().removesuffix(","), strict=False)
    except (ValueError, RecursionError):
        return False
    return len(lines) > 1


def _not_json(path: Path, text: str, first_line: int, error: ValueError) -> ItemFileError:
    line = first_line + getattr(error, "lineno", 1) - 1
    if text.split("\n")[line - 1].lstrip().startswith(("//", "/*", "#")):
        fix = "JSON has no comments: remove this one."
    elif isinstance(error, json.JSONDecodeError) and error.doc[: error.pos + 1].rstrip(
        "]}"
    ).rstrip().endswith(","):
        fix = "Remove the comma after the last value."
    else:
        fix = "Write one JSON list, or one JSON value a line."
    return ItemFileError(f"{path}, line {line}: not JSON ({getattr(error, 'msg', error)}). {fix}")
