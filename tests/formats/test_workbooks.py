"""Workbooks as programs and people save them."""

import re
import shutil
import subprocess
import zipfile
from datetime import date, datetime, time
from pathlib import Path

import pytest
import xlsxwriter
from openpyxl import Workbook
from openpyxl.styles import Font

from rondel import InputError
from rondel_core.flow.model import ForEach
from rondel_formats.items.reading import read_items
from support import flow, lacking


def book(*rows, change=lambda sheet: None):
    made = Workbook()
    for row in rows:
        made.active.append(row)
    change(made.active)
    made.save("book.xlsx")
    return Path("book.xlsx")


def rewritten(path, change):
    with zipfile.ZipFile(path) as old:
        parts = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, data in parts.items():
            new.writestr(name, change(data) if name.endswith("sheet1.xml") else data)
    return path


def read(path, *wanted, reads_all=True, **keys):
    found = read_items(path, ForEach.model_construct(**keys), set(wanted), reads_all=reads_all)
    return list(found.items), " ".join(found.notes)


def test_a_formula_that_was_never_computed_is_refused_by_its_cell():
    with pytest.raises(InputError, match="cell B2 holds a formula that was never computed"):
        read(book(["n", "double"], [2, "=A2*2"]))
    with xlsxwriter.Workbook("other.xlsx") as made:
        sheet = made.add_worksheet()
        sheet.write_row(0, 0, ["n", "double"])
        sheet.write_row(1, 0, [2, "=A2*2"])
    with pytest.raises(InputError, match="cell B2 holds a formula"):
        read(Path("other.xlsx"))


def test_an_error_is_refused_only_where_the_flow_reads():
    path = book(["n", "share"], [2, "#DIV/0!"])
    with pytest.raises(InputError, match="cell B2 holds the error #DIV/0!"):
        read(path, "share", reads_all=False)
    items, notes = read(path, "n", reads_all=False)
    assert items == [{"n": "2", "share": "#DIV/0!"}]
    assert "such as B2" in notes


def test_every_row_is_read_whatever_size_the_sheet_declares():
    def style_a_far_cell(sheet):
        sheet["C5000"].font = Font(bold=True)

    path = book(["a", "b", "c"], [1, 2, 3], [], [], [4, 5, 6], change=style_a_far_cell)
    rewritten(path, lambda xml: re.sub(rb'<dimension ref="[^"]*"', b'<dimension ref="A1:B2"', xml))
    assert read(path) == ([{"a": "1", "b": "2", "c": "3"}, {"a": "4", "b": "5", "c": "6"}], "")


@pytest.mark.parametrize(
    ("value", "shape", "text"),
    [
        (501, "00000", "00501"),
        (0.15, "0%", "15%"),
        (0.1234, "0.0%", "12.3%"),
        (2.675, "0.00", "2.68"),
        (-1234.5, "#,##0.00", "-1,234.50"),
        (-0.001, "0.00", "0.00"),
        (0.1 + 0.2, "General", "0.3"),
        (1234.5, '"$"#,##0', "$1,235"),
        (date(2026, 3, 4), "dd/mm/yy", "2026-03-04"),
        (datetime(2026, 3, 4, 5, 6), "m/d/yy h:mm", "2026-03-04T05:06:00"),
        (time(9, 30), "h:mm", "09:30:00"),
        (True, "General", "TRUE"),
        ("one_x000D_\ntwo", "General", "one\ntwo"),
    ],
)
def test_a_cell_reads_as_it_is_shown(value, shape, text):
    path = book(["cell"], [value], change=lambda sheet: setattr(sheet["A2"], "number_format", shape))
    assert read(path)[0] == [{"cell": text}]


def test_hidden_sheets_hidden_rows_and_merged_cells():
    def change(sheet):
        sheet.title = "Orders"
        sheet.merge_cells("A2:A4")
        sheet.row_dimensions[3].hidden = True
        hidden = sheet.parent.create_sheet("Lookup", 0)
        hidden.append(["code"])
        hidden.append(["x"])
        hidden.sheet_state = "hidden"
        sheet.parent.active = 1

    path = book(["region", "town"], ["North", "Oslo"], [None, "Bergen"], [], [None, "Rome"], change=change)
    items, notes = read(path, hidden_rows="keep")
    assert [tuple(item.values()) for item in items] == [("North", "Oslo"), ("North", "Bergen"), ("", "Rome")]
    assert "sheet `Orders` was read" in notes
    assert read(path, sheet="lookup")[0] == [{"code": "x"}]
    with pytest.raises(InputError, match="Did you mean `Orders`"):
        read(path, sheet="Order")


def test_titles_are_passed_over_and_so_are_units_and_totals_if_asked():
    path = book(["Stock, March"], [], ["part", "mass"], [None, "(kg)"], ["bolt", 2], ["Total", 2])
    with pytest.raises(InputError, match="row 4 looks like units"):
        read(path, "part")
    assert read(path, "part", summary_rows="skip")[0] == [{"part": "bolt", "mass": "2"}]


def test_what_is_too_large_or_no_workbook_is_refused():
    with pytest.raises(InputError, match="reaches cell XFD500, over the limit"):
        read(book(["a"], change=lambda sheet: sheet.cell(500, 16384, "stray")))
    with pytest.raises(InputError, match="unpacks to more than the limit of 100 MB"):
        read(rewritten(book(["a"]), lambda xml: xml + b" " * 110_000_000))
    Path("book.xlsx").write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match="cannot be read as a workbook"):
        read(Path("book.xlsx"))


@pytest.mark.long
def test_a_workbook_from_libreoffice_gives_the_items_of_its_csv(tmp_path):
    if not shutil.which("soffice"):
        lacking("LibreOffice is not installed")

    def shapes(sheet):
        for cell, shape in (("B3", "00000"), ("C3", "0%"), ("D3", "0.00"), ("D4", "#,##0.00")):
            sheet[cell].number_format = shape

    rows = [
        ["Müller, K", 501, 0.15, 2.5, "=D3*2", '=""'],
        ['two\n"lines"', -7, 1 / 8, 12345.678, "=B4+7", "=1=1"],
    ]
    book(["Customers"], ["name", "zip", "share", "price", "sum", "odd"], *rows, change=shapes)
    for kind, source in (
        ("xlsx", "book.xlsx"),
        ("csv:Text - txt - csv (StarCalc):44,34,76", "saved/book.xlsx"),
    ):
        profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
        command = ["soffice", profile, "--headless", "--convert-to", kind, "--outdir", "saved", source]
        subprocess.run(command, check=True, capture_output=True)
    items = read(Path("saved/book.xlsx"), "name")[0]
    assert items == read(Path("saved/book.csv"), "name")[0]
    assert [(item["zip"], float(item["sum"])) for item in items] == [("00501", 5), ("-7", 0)]


def test_a_missing_column_points_to_the_other_sheets(client):
    path = book(["Cover"], change=lambda sheet: sheet.parent.create_sheet("Data").append(["text"]))
    with pytest.raises(InputError, match=r"no such column.*For another \(Data\), set `sheet`"):
        client.dry_run(flow({"for_each": {"file": str(path), "steps": [{"set": "item.text"}]}}))
