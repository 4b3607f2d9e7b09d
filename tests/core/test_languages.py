import pytest

from rondel_core.errors import StepError
from rondel_core.home_paths import expand_home
from rondel_core.languages.expressions import evaluate, expression_reads, holds, passes
from rondel_core.languages.templates import render, render_value
from rondel_core.text import encodable, printable
from rondel_core.units import parse_duration

NAMES = {"review": {"score": 8, "tags": ["a", "b"], "none": None}, "text": "Ready 😀", "empty": []}


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("review.score >= 8 and not review.missing", True),
        ("review.missing.deeper >= 0", False),
        ("review.none >= 0", True),
        ("review.none ?? 'x'", "x"),
        ("review.score == '8' && review.score !== '8'", True),
        ("text.length", 8),
        ("review.tags.map((tag, n) => tag + n).join('-')", "a0-b1"),
        ("/^ready/i.test(text)", True),
        ("{half: review.score / 2, gone: undefined, list: [1 / 0]}", {"half": 4, "list": [None]}),
        ("not review.score == 7", True),
        ("review.constructor ?? review.__class__", None),
    ],
)
def test_expressions(source, value):
    assert evaluate(source, NAMES) == value


def test_an_empty_list_is_true_as_in_javascript():
    assert holds("empty", NAMES)


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ("a = 1", "=="),
        ("{{ a }}", "leave out"),
        ("'x' in a", "includes"),
        ("a.includs(1)", "includes"),
        ("a >", "too early"),
    ],
)
def test_bad_expressions_say_how_to_fix_them(source, hint):
    with pytest.raises(ValueError, match=hint):
        expression_reads(source)


def test_templates_render_data_as_json_and_nothing_as_nothing():
    source = (
        "{{ review.tags }}|{{ review.none }}|{{ review.no.such }}|{{ review.items }}|{{ review.score > 1 }}"
    )
    assert render(source, NAMES) == '["a", "b"]||||true'
    assert (
        render("{{ review.tags + ['c'] }}{% for k, v in review.items() %}{{ k[0] }}{% endfor %}", NAMES)
        == '["a", "b", "c"]stn'
    )


def test_a_lone_value_keeps_its_type():
    source = {
        "a": "{{ review.score }}",
        "b": ["{{ review.tags }}"],
        "c": "{{ review.score }}{{ review.score }}",
    }
    assert render_value(source, NAMES) == {"a": 8, "b": [["a", "b"]], "c": "88"}


@pytest.mark.parametrize(
    "source", ["{{ review.clear() }}", "{{ review.tags.append(1) }}", "{% include 'flow.yaml' %}"]
)
def test_templates_cannot_change_values_or_read_files(source):
    with pytest.raises(StepError):
        render(source, NAMES)
    assert NAMES["review"]["tags"] == ["a", "b"]


def test_text_is_made_safe():
    assert encodable("\ud83d" + "\ude00 \udc80") == "😀 \ufffd"
    assert printable("a\x1b[2J\x9b\r\nb\tc\r") == "a\\x1b[2J\\x9b\nb\tc\\r"


def test_durations():
    assert [parse_duration(each) for each in (2, "30s", "5m", "2h", "1.5")] == [2, 30, 300, 7200, 1.5]
    for bad in (0, -1, True, "soon", None, 10**400):
        with pytest.raises(ValueError, match="duration"):
            parse_duration(bad)


@pytest.mark.parametrize(
    "check", ["r.errors <= 0", "!(r.errors > 0)", "!(r.errors > 0 || false)", "!(r.absent > 0)"]
)
def test_no_check_passes_by_ordering_a_missing_number(check):
    assert not passes(check, {"r": {"errors": None}})
    assert passes(check, {"r": {"errors": 0, "absent": 0}})


def test_a_name_that_starts_with_a_tilde_and_is_no_users_home_stays_as_it_is():
    assert str(expand_home("~$report.docx")) == "~$report.docx"
