from pathlib import Path

import pytest

from rondel_core.config.providers import route_for
from rondel_core.errors import InputError, StepError
from rondel_core.flow.model import ForEach
from rondel_formats.items.reading import read_items
from rondel_formats.settings_files import load_settings

CLEAN = 'name,note\nZoë,"no, thanks"\n007,"two\nlines"\n'
ROWS = [{"name": "Zoë", "note": "no, thanks"}, {"name": "007", "note": "two\nlines"}]


def read(name, wanted=()):
    return read_items(Path(name), ForEach.model_construct(), set(wanted), reads_all=True)


def items(data, name="rows.csv", wanted=()):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return list(read(name, wanted).items)


@pytest.mark.parametrize("wanted", [(), ("name",)])
@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        f"```csv\n{CLEAN}```\n",
        'name;note\nZoë;no, thanks\n007;"two\nlines"',
        'sep=;\nname;note\nZoë;no, thanks\n007;"two\nlines"',
        'name\tnote\nZoë\tno, thanks\n007\t"two\nlines"',
        "Customer notes,\n,\n" + CLEAN + ",\n\n",
        'name , note,,\nZoë, "no, thanks",,\n\n007,"two\nlines",,\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(data, wanted):
    assert items(data, wanted=wanted) == ROWS


def test_a_column_answers_to_its_name_in_any_case():
    assert items("Full Name,NOTE\nAda,x\n", wanted=["full_name"]) == [{"full_name": "Ada", "NOTE": "x"}]


def test_one_column_with_commas_in_quotes_and_semicolons_in_its_text():
    assert items('note\n"a, b"\nc; d\ne\n') == [{"note": "a, b"}, {"note": "c; d"}, {"note": "e"}]


@pytest.mark.parametrize("wanted", [(), ("review",)])
@pytest.mark.parametrize(
    "cells",
    [["a; b", "c; d", "e; f"], ["a;b", "c;d", "e;f"], ["plain", "a; b", "c; d; e"], ["a | b", "c | d"]],
)
def test_one_column_stays_one_however_regular_the_separators_in_its_text(cells, wanted):
    assert items("\n".join(["review", *cells]), wanted=wanted) == [{"review": cell} for cell in cells]


@pytest.mark.parametrize(
    ("cell", "encoding"),
    [
        ("Crème brûlée à São Paulo", "cp1252"),
        ("Хороший чайник", "cp1251"),
        ("お湯がすぐ沸く", "cp932"),
        ("这个水壶很好", "gb18030"),
    ],
)
def test_windows_code_pages_are_told_apart(cell, encoding):
    assert items(f"review\n{cell}\n".encode(encoding)) == [{"review": cell}]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("Who,,What,\nid,name,item,price\n1,Ada,kettle,5\n", "leaves a column unnamed"),
        ("Reviews of May\nid,review\n1,Good\n2,Bad\n", "line 2 is taken for the header"),
    ],
)
def test_a_row_that_may_be_misread_gets_a_note(data, said):
    Path("rows.csv").write_text(data)
    found = read("rows.csv")
    assert list(found.items) and said in "".join(found.notes)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        ",name,note\n0,Ada,x\n",
        "name,note\nTotal Recall,a film\nTotal,an oil firm\n",
        "a,b\n1,page\fbreak\n",
    ],
)
def test_a_plain_table_gets_no_note(data):
    Path("rows.csv").write_text(data, "utf-8")
    found = read("rows.csv")
    assert list(found.items) and found.notes == []


@pytest.mark.parametrize(
    ("data", "name", "wanted", "said"),
    [
        ("a,b\n1,2\n1,2,3\n1,2\n", "rows.csv", (), "line 3"),
        ('a,b\n1,"open\n2,3\n', "rows.csv", (), "line 2"),
        ("", "rows.txt", (), "is empty"),
        ("a,a\n1,2\n", "rows.csv", (), "two columns"),
        (b"PK\x03\x04\0\0" + bytes(range(1, 120)), "rows.csv", (), "Excel"),
        ('{"a": 1}\n{"a": }\n', "rows.jsonl", (), "line 2"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(data, name, wanted, said):
    with pytest.raises(InputError, match=said):
        items(data, name, wanted)


def test_json_and_text_items():
    assert items('\ufeff{"a": "x\u2028y"}\r\n\r\n[2]\r\n', "rows.jsonl") == [{"a": "x\u2028y"}, [2]]
    assert items('[\n{"a": 1},\n{"a": 2}\n]', "rows.json") == [{"a": 1}, {"a": 2}]
    assert items("one, two\n\n no \n", "rows.txt") == ["one, two", "no"]


def test_dotenv_loses_to_the_environment_and_cannot_name_a_program(monkeypatch):
    Path(".env").write_text(
        "export RONDEL_MODEL='a'\r\nOPENAI_BASE_URL=b\r\nRONDEL_TEMPORAL_BIN=./x\r\n", "utf-16"
    )
    monkeypatch.setenv("OPENAI_BASE_URL", "real")
    monkeypatch.delenv("RONDEL_TEMPORAL_BIN", raising=False)
    settings = load_settings()
    assert [settings.get(name) for name in ("RONDEL_MODEL", "OPENAI_BASE_URL", "RONDEL_TEMPORAL_BIN")] == [
        "a",
        "real",
        None,
    ]


def with_config(text, **env):
    Path("home").mkdir(exist_ok=True)
    Path("home/config.toml").write_text(text)
    return load_settings(env)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[providers.x]\napi_key = 'sk-secret-value'", "api_key_env"),
        ("[providers.x]\napi_key_env = 'sk-secret-value'", "api_key_env"),
        ("[alias]\na = 'b'", "`aliases`"),
        ("[prices.x]\ninput = 1", "output"),
        ("x = ", "TOML"),
    ],
)
def test_a_bad_config_is_explained_without_its_values(text, said):
    with pytest.raises(InputError, match=said) as raised:
        with_config(text)
    assert "sk-secret-value" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "env", "provider", "model"),
    [
        ("claude-sonnet-5", {}, "anthropic", "claude-sonnet-5"),
        ("gemini-2.5-pro", {}, "gemini", "gemini-2.5-pro"),
        ("claude-sonnet-5", {"OPENAI_BASE_URL": "http://localhost:1/v1"}, "openai", "claude-sonnet-5"),
        ("meta/llama", {"OPENAI_BASE_URL": "http://localhost:1/v1"}, "openai", "meta/llama"),
        ("openrouter/meta/llama", {}, "openrouter", "meta/llama"),
        ("fast", {}, "lab", "small"),
    ],
)
def test_routes(name, env, provider, model):
    route = route_for(
        name,
        with_config("[aliases]\nfast = 'lab/small'\n[providers.lab]\nbase_url = 'http://localhost:2'", **env),
    )
    assert (route.provider, route.model) == (provider, model)


def test_only_a_loopback_endpoint_needs_no_key():
    assert route_for("x", load_settings({"OPENAI_BASE_URL": "http://127.0.0.1:1/v1"})).require_usable()
    with pytest.raises(StepError, match="OPENAI_API_KEY"):
        route_for("x", load_settings()).require_usable()
    assert route_for("ollama/x", load_settings({"OPENAI_API_KEY": "not-for-others"})).key is None
