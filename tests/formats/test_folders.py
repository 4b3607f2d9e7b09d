"""Which files a pattern names, and what each holds."""

from pathlib import Path

import pytest

from rondel import InputError
from rondel_formats.items.folders import find_files, read_file_item


def found(pattern, *names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    return [str(path) for path in find_files(pattern, [Path()])]


def test_files_come_in_natural_order():
    assert found("d/*.txt", "d/10.txt", "d/2.txt", "d/B.TXT", "d/a.txt", "d/c.md") == [
        "d/2.txt",
        "d/10.txt",
        "d/a.txt",
        "d/B.TXT",
    ]
    assert found("d/{c,2}.*") == ["d/2.txt", "d/c.md"]


def test_litter_is_skipped_unless_it_is_named():
    litter = ["d/~$book.xlsx", "d/.env", "d/.git/config", "d/._a.txt", "d/Thumbs.db", "d/__MACOSX/a.txt"]
    for pattern in ("d", "d/**", "d/**/*"):
        assert found(pattern, *litter, "d/a.txt", "d/e/b.txt") == ["d/a.txt", "d/e/b.txt"]
    assert found("d/.env") == found("d/.e*") == ["d/.env"]
    assert found("d/.git/*") == ["d/.git/config"]


def test_a_link_that_loops_gives_each_file_once():
    found("r[1]/*", "r[1]/a.txt")
    Path("r[1]/again").symlink_to(".")
    Path("r[1]/0.txt").symlink_to("a.txt")
    assert found("r[1]/**/*.txt") == ["r[1]/a.txt"]


@pytest.mark.parametrize("pattern", ["d/*.pdf", "nowhere/*", ""])
def test_no_match_is_an_error(pattern):
    with pytest.raises(InputError, match="No file fits"):
        found(pattern, "d/a.txt")


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"%PDF-1.4\n1 0 obj\n", None),
        (b"PK\3\4\0\0\xff", None),
        (b"", ""),
        ("é\r\nb".encode("utf-16"), "é\nb"),
    ],
)
def test_only_text_has_a_text(data, text):
    Path("a").write_bytes(data)
    assert read_file_item(Path("a").absolute(), None).item == {"path": "a", "name": "a", "text": text}
