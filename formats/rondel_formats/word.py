"""A Word document as plain text, with its tables, headers, footers and notes."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

from rondel_core import limits
from rondel_core.errors import InputError
from rondel_core.text import excerpt

_LINKS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_TEXT_PART = re.compile(r"word/(?:document|header|footer|footnotes|endnotes)\d*\.xml")
# How the library marks the place of a picture.
_PICTURE = re.compile(r"----(?:media/|Image alt text---->).*?(?:----|<)")


def is_word_document(path: Path) -> bool:
    return path.suffix.lower() in (".docx", ".docm")


def word_text(data: bytes, subject: str) -> str:
    try:
        archive = ZipFile(io.BytesIO(data))
        if sum(part.file_size for part in archive.infolist()) > limits.DOCUMENT_BYTES:
            most = limits.DOCUMENT_BYTES // limits.MEGABYTE
            message = f"{subject} unpacks to more than the limit of {most} MB. Split it, or save it as text."
            raise InputError(message, code="LIMIT_EXCEEDED")
        with warnings.catch_warnings(action="ignore"):  # The library warns of list styles that it lacks.
            text = "\n".join(_lines(_repacked(archive))).strip()
    except InputError:
        raise
    except Exception as error:  # A damaged file can make the library raise anything.
        raise InputError(
            f"{subject} cannot be read as a Word document ({excerpt(str(error))}). Save it again, with no password.",
            code="NOT_TEXT",
        ) from None
    if text and not _PICTURE.sub("", text).strip():
        raise InputError(
            f"{subject} holds only pictures. Save it as a PDF, and attach that.", code="NOT_TEXT"
        )
    return text


def _repacked(archive: ZipFile) -> io.BytesIO:
    copy = io.BytesIO()
    with ZipFile(copy, "w") as repacked:
        for name in dict.fromkeys(archive.namelist()):
            part = archive.read(name)
            repacked.writestr(name, _tidied(part) if _TEXT_PART.fullmatch(name) else part)
    return copy


def _tidied(part: bytes) -> bytes:
    """Rewrite the constructs that docx2python would misread in one XML part of the document."""
    from lxml import etree

    root = etree.fromstring(part, etree.XMLParser(resolve_entities=False))
    # Remove duplicate text. Word keeps moved text at its old place too, and stores a second copy of each text
    # box for older programs.
    etree.strip_elements(root, "{*}moveFrom", "{*}Fallback")
    for hyphen in root.iter("{*}noBreakHyphen"):
        hyphen.tag, hyphen.text = hyphen.tag.replace("noBreakHyphen", "t"), "-"
    # The library needs the prefix `r`, which Word always declares but other writers may not.
    etree.cleanup_namespaces(root, top_nsmap={"r": _LINKS}, keep_ns_prefixes=["r", *filter(None, root.nsmap)])
    return bytes(etree.tostring(root))


def _lines(file: io.BytesIO) -> Iterator[str]:
    """A line for each paragraph, and one for each row of a table, with `|` between its cells."""
    from docx2python import docx2python  # Imported here because it is slow to load.

    with docx2python(file) as document:
        # The library gives the paragraphs between two tables as a table of one cell.
        for table in document.document:
            for row in table:
                if len(row) == 1:
                    yield from row[0]
                else:
                    yield " | ".join(" ".join(" ".join(cell).split()) for cell in row)
