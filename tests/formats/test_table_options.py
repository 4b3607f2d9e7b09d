"""A table's encoding and delimiter, and the counts of each batch."""

from pathlib import Path

import pytest

from support import flow


def each_of(name, items):
    return {"id": name, "for_each": {"over": items, "steps": [{"set": "item"}]}}


def from_file(data, **keys):
    Path("rows.csv").write_bytes(data)
    return flow({"for_each": {"file": "rows.csv", "steps": [{"set": "item"}], **keys}})


def test_semicolons_do_not_split_a_table_of_one_column(client):
    reviews = ["Boils fast; looks good", "Loud; leaks", "Cheap; works"]
    run = client.run(from_file("\n".join(["review", *reviews]).encode()))
    assert run.output == [{"review": review} for review in reviews]


@pytest.mark.parametrize(("cell", "encoding"), [("naïve résumé", "cp1252"), ("ケトル", "shift_jis")])
def test_a_code_page_is_read_rightly_with_a_note_that_names_the_key(client, recwarn, cell, encoding):
    assert client.run(from_file(f"review\n{cell}\n".encode(encoding))).output == [{"review": cell}]
    assert "set `encoding`" in str(recwarn.pop(UserWarning).message)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_stated_encoding_and_delimiter_are_obeyed_without_a_note(client):
    source = from_file("a:b\nÇay:ığ\n".encode("cp1254"), encoding="cp1254", delimiter=":")
    assert client.run(source).output == [{"a": "Çay", "b": "ığ"}]


def test_an_unknown_encoding_is_an_error_in_the_flow(client):
    assert not client.validate(from_file(b"a\n1\n", encoding="klingon")).valid


def test_each_for_each_has_its_own_counts(cli, client):
    run = client.run(flow(each_of("five", [1, 2, 3, 4, 5]), each_of("three", [1, 2, 3])))
    assert "five: 5 items: 5 done; three: 3 items: 3 done" in cli("status", run.id).stdout
    assert [(loop.items.passed, loop.items.total) for loop in run.loops] == [(5, 5), (3, 3)]
