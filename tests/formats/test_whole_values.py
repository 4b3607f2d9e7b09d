"""What a file holds reaches the steps whole, or the run is refused with the cause."""

import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import xlsxwriter
from PIL import Image

from rondel import InputError
from support import flow

ATTACH = {"prompt": "Read {{ item.text }}", "attach": ["{{ item.path }}"]}


def batch(step=None, on_error="fail", **keys):
    return flow({"for_each": {"steps": [step or {"set": "item"}], **keys}, "on_error": on_error})


def saved(name, data, **keys):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return batch(file=name, **keys)


# Workbooks


def test_a_cell_is_read_as_its_number_format_shows_it(client):
    cases = [
        *((45730, built_in, "2025-03-14") for built_in in (*range(27, 32), 36, *range(50, 59))),
        *((0.5, built_in, "12:00:00") for built_in in range(32, 36)),
        (0.125, "0.0%;-0.0%", "12.5%"),
        (-0.125, "0.0%;-0.0%", "-12.5%"),
        (12345678, "00000\\-0000", "01234-5678"),
        (1234, "[<=99999]00000;00000-0000", "01234"),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
        (12.5, '"$"#,##0.00', "$12.50"),
        (12.5, "#,##0.00\\ [$€-407]", "12.50 €"),
        (-12.5, 44, "$(12.50)"),
        (5, '0.0" kg"', "5.0 kg"),
        (5, "[$-409]0.00", "5.00"),
        (-5, "0;[Red]0", "-5"),
        (5, ";;;", "5"),
        (123456789012, "0.00E+00", "123456789012"),
        (83.25 / 86400, "mm:ss.00", "00:01:23.250"),
    ]
    with xlsxwriter.Workbook("book.xlsx") as book:
        sheet = book.add_worksheet()
        for column, (value, shape, _) in enumerate(cases):
            sheet.write(0, column, f"cell {column}")
            sheet.write(1, column, value, book.add_format({"num_format": shape}))
    # XlsxWriter spells out the built-in formats that it does not know as `General`. Excel names only their number.
    with zipfile.ZipFile("book.xlsx") as old, zipfile.ZipFile("excel.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb'<numFmt numFmtId="\d\d" [^>]*>', b"", old.read(name)))
    row = client.dry_run(batch(file="excel.xlsx")).batches[0].first
    assert list(row.values()) == [shown for *_, shown in cases]


def test_hidden_rows_are_neither_paid_for_nor_dropped_unasked(client):
    with xlsxwriter.Workbook("book.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["town", "Oslo", "Rome"])
        sheet.set_row(2, options={"hidden": True})
    with pytest.raises(InputError, match=r"1 hidden or filtered row, from row 3\. Set `hidden_rows`"):
        client.dry_run(batch(file="book.xlsx"))
    for choice, last in (("skip", "Oslo"), ("keep", "Rome")):
        assert client.dry_run(batch(file="book.xlsx", hidden_rows=choice)).batches[0].last == {"town": last}


# Tables and lists


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ("bolt,2\nnut,3\nTotal,5", "line 4 looks like a total"),
        ('bolt,2\nSubtotal:,"$1,200.00"\nnut,3', "line 3 looks like a total"),
        (",(kg)\nbolt,2\nnut,3", "line 2 looks like units"),
    ],
)
def test_rows_of_totals_and_units_are_neither_paid_for_nor_dropped_unasked(client, rows, said):
    with pytest.raises(InputError, match=said):
        client.dry_run(saved("rows.csv", f"part,mass\n{rows}\n"))
    for choice, count in (("skip", 2), ("keep", 3)):
        assert client.dry_run(batch(file="rows.csv", summary_rows=choice)).batches[0].items == count


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json"])
def test_nan_as_python_writes_it_becomes_null_with_a_warning(client, name):
    rows = [{"mass": 1.5, "note": "NaN"}, {"mass": float("nan"), "note": float("-inf")}]
    text = json.dumps(rows, indent=1) if name == "rows.json" else "\n".join(map(json.dumps, rows))
    preview = client.dry_run(saved(name, text))
    assert (preview.batches[0].first, preview.batches[0].last) == (rows[0], {"mass": None, "note": None})
    assert "2 values that JSON cannot hold became null" in preview.warnings[0]


@pytest.mark.parametrize("encoding", ["ascii", "utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("padding", [1, 12])
def test_a_nul_in_a_cell_is_left_out_with_a_warning(client, encoding, padding):
    word = "Loud" if encoding == "ascii" else "Café"
    text = "id,text\n1,Loose lid\n2," + word + "\0" * padding + "\n"
    preview = client.dry_run(saved("rows.csv", text.encode(encoding)))
    assert preview.batches[0].last == {"id": "2", "text": word}
    assert "NUL characters were left out, the first on line 3" in preview.warnings[-1]


def test_a_fault_in_a_json_list_is_named_by_its_own_line(client):
    with pytest.raises(InputError, match=r"line 4: not JSON .* Remove the comma|line 3: .* Remove the comma"):
        client.dry_run(saved("rows.json", '[\n{"a": 1},\n{"a": 2},\n]\n'))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Łódź jest piękna", "cp1250"), ("Καλός βραστήρας", "cp1253"), ("주전자가 좋아요", "cp949")],
)
def test_a_file_that_reads_better_in_a_rarer_code_page_is_refused_until_that_is_named(client, text, encoding):
    with pytest.raises(InputError, match=f"{text}.*`encoding: {encoding}`"):
        client.dry_run(saved("rows.csv", f"review\n{text}\n".encode(encoding)))
    assert client.dry_run(batch(file="rows.csv", encoding=encoding)).batches[0].first == {"review": text}


# Folders


def write_word(path, body):
    schemas = "http://schemas.openxmlformats.org"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr(
            "_rels/.rels",
            f'<Relationships xmlns="{schemas}/package/2006/relationships"><Relationship Id="r1" '
            f'Type="{schemas}/officeDocument/2006/relationships/officeDocument" Target="word/document.xml"/>'
            "</Relationships>",
        )
        file.writestr(
            "word/document.xml",
            f'<w:document xmlns:w="{schemas}/wordprocessingml/2006/main"><w:body>{body}</w:body></w:document>',
        )


def paragraph(text):
    return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"


def test_a_word_document_is_read_as_text_with_its_tables_and_accepted_changes(client):
    rows = "".join(
        f"<w:tr>{''.join(f'<w:tc>{paragraph(cell)}</w:tc>' for cell in row)}</w:tr>"
        for row in (["part", "note", "price"], ["lid", "", "5 €"])
    )
    changed = "<w:p><w:del><w:r><w:delText>Never</w:delText></w:r></w:del><w:ins><w:r><w:t>Paid</w:t></w:r></w:ins></w:p>"
    write_word("order.docx", f"{paragraph('Zoë &amp; Co')}<w:tbl>{rows}</w:tbl>{changed}")
    item = client.dry_run(batch(ATTACH, files="*.docx")).batches[0].first
    assert item["text"] == "Zoë & Co\npart | note | price\nlid |  | 5 €\nPaid"


def test_a_word_document_that_unpacks_past_the_limit_is_refused(client):
    write_word("big.docx", " " * 53_000_000)
    with pytest.raises(InputError, match=r"big\.docx unpacks to more than the limit of 50 MB"):
        client.dry_run(batch(files="*.docx"))


def write_folder():
    Path("docs").mkdir()
    Image.new("RGB", (8, 8)).save("docs/1.pdf")
    Path("docs/2.pdf").write_text("%PDF-1.4 cut off")
    write_word("docs/3.docx", paragraph("From Word"))
    Path("docs/4.docx").write_bytes(Path("docs/3.docx").read_bytes()[:100])


def test_with_on_error_continue_only_the_damaged_files_fail(client, model):
    model.script("seen")
    write_folder()
    with pytest.warns(UserWarning, match=r"(?s)will fail.*2\.pdf.*4\.docx"):
        run = client.run(batch(ATTACH, "continue", files="docs"))
    assert run.output == ["seen", None, "seen", None]
    assert [item.failed for item in client.get(run.id).items()] == [False, True, False, True]
    assert [request.prompt for request in model.requests][1:] == ["Read From Word"]


def test_every_file_that_cannot_be_used_is_named_at_once(client):
    write_folder()
    with pytest.raises(InputError, match=r"(?s)2\.pdf` cannot be attached.*4\.docx cannot be read as a Word"):
        client.dry_run(batch(ATTACH, files="docs"))


def test_a_prompt_is_never_shown_an_empty_text_for_a_file_that_has_none(client):
    write_folder()
    ask = {"prompt": "Read {{ item.text }}"}
    with pytest.raises(InputError, match=r"(?s)1\.pdf` is not text.*2\.pdf` is not text.*4\.docx"):
        client.dry_run(batch(ask, "continue", files="docs"))
    for step in (ask | {"when": "item.text"}, ask | {"when": "!item.name.endsWith('.pdf')"}):
        assert client.dry_run(batch(step, files="docs/{1,2,3}.*")).batches[0].items == 3


# Exports


def test_a_csv_has_a_byte_order_mark_in_a_file_and_none_in_a_pipe(client, cli):
    run = client.run(batch(over="input"), ["Zoë"])
    piped = cli("items", run.id, "--csv").stdout
    assert piped.startswith("index,") and "Zoë" in piped
    for _ in range(2):
        with Path("items.csv").open("ab") as file:
            subprocess.run(
                [sys.executable, "-m", "rondel", "items", run.id, "--csv"], stdout=file, check=True
            )
    assert Path("items.csv").read_text("utf-8") == f"\ufeff{piped}{piped}"
