"""Files of items for `for_each`: CSV, a workbook, JSON Lines, a JSON list, or one item a line."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rondel_core.errors import InputError, did_you_mean
from rondel_core.replies.parsing import parse_json
from rondel_core.text import excerpt
from rondel_formats.decoding import decode_as, read_bytes, without_fence
from rondel_formats.items.tables import Table, read_table

_TABLES = (".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xlsm")
_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
_JSON = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class ItemFile:
    items: Iterable[Any]
    notes: list[str]
    """What had to be guessed, and the key by which the user can say otherwise. Whole once `items` has been read."""


def read_items(
    path: Path,
    wanted: Set[str] = frozenset(),
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    sheet: str | None = None,
    *,
    reads_all: bool = True,
) -> ItemFile:
    """`wanted` are the fields of `item` that the flow names. With `reads_all`, it may read the others too."""
    if path.suffix.lower() in _WORKBOOKS and format is None:
        from rondel_formats.items.workbooks import read_workbook  # Its library is slow to load.

        table = read_workbook(path, sheet, wanted, reads_all=reads_all)
        _require_columns(path, wanted, table)
        return ItemFile(table.rows, table.notes)
    if path.suffix.lower() in _OTHER_WORKBOOKS and format is None:
        raise InputError(
            f"{path} is a kind of workbook that Rondel cannot read. Save it as .xlsx.", code="BAD_ITEM_FILE"
        )
    if sheet is not None:
        raise InputError(
            f"`sheet` is for an .xlsx workbook, and {path} is none. Remove it.", code="BAD_ITEM_FILE"
        )
    if path.is_dir():
        raise InputError(
            f"{path} is a folder. To make each of its files an item, use `files`.", code="BAD_ITEM_FILE"
        )
    decoded = decode_as(read_bytes(path, "file of items"), f"The file of items {path}", encoding)
    text, suffix = without_fence(decoded.text), f".{format}" if format else path.suffix.lower()
    notes = [_guess_note(path, decoded.guessed, text)] if decoded.guessed else []
    if not text.strip():
        raise InputError(f"{path} is empty. Check that it was saved or exported whole.", code="BAD_ITEM_FILE")
    has_fields = format is None and bool(wanted - {"length", *dir(str)})
    if suffix in _JSON or (has_fields and suffix not in _TABLES and text.lstrip().startswith("{")):
        return ItemFile(_json_items(text, path), notes)
    # Spreadsheets save tab-separated tables as .txt.
    if suffix in _TABLES or has_fields or delimiter:
        table = read_table(text, str(path), wanted, "\t" if delimiter in ("tab", "\\t") else delimiter)
        _require_columns(path, wanted, table)
        table.notes[:0] = notes
        return ItemFile(table.rows, table.notes)
    return ItemFile([line.strip() for line in text.split("\n") if line.strip()], notes)


def _guess_note(path: Path, encoding: str, text: str) -> str:
    sample = next((line for line in text[:1_000_000].split("\n") if not line.isascii()), "")
    return (
        f"{path} is not in a Unicode encoding, and was read as {encoding}, as in `{excerpt(sample, 60)}`. "
        "If that looks wrong, set `encoding` beside `file`, or save it as UTF-8."
    )


def _require_columns(path: Path, wanted: Set[str], table: Table) -> None:
    """A column may be optional, but not one that looks misspelt, and not all of them."""
    columns = list(table.columns.values())
    for name in sorted(wanted - set(columns)):
        hint = did_you_mean(name, set(columns) - wanted)
        if hint or wanted.isdisjoint(columns):
            raise InputError(
                f"The flow reads `item.{name}`, but {path} has no such column.{hint} "
                f"Its columns are: {', '.join(columns[:20])}. {' '.join(table.notes)}".rstrip(),
                code="BAD_ITEM_FILE",
            )


def _json_items(text: str, path: Path) -> Iterator[Any]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(lines) > 1 or path.suffix.lower() == ".json":
        whole = None
        with suppress(ValueError):
            whole = [parse_json(text)]
        if whole:
            yield from whole[0] if isinstance(whole[0], list) else whole
            return
    for number, line in lines:
        try:
            yield parse_json(line.strip().removesuffix(","))
        except ValueError as error:
            reason = getattr(error, "msg", error)
            raise InputError(
                f"{path}, line {number}: not JSON ({reason}). Write one JSON value a line.",
                code="BAD_ITEM_FILE",
            ) from None
