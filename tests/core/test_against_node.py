"""Generated expressions give what Node gives, and none can run without end."""

import json
import os
import random
import shutil
import subprocess

import pytest

from rondel_core.errors import StepError
from rondel_core.languages.expressions import evaluate
from rondel_core.languages.templates import render

VALUES = [
    None,
    True,
    False,
    0,
    1,
    -1,
    2,
    2.5,
    -0.5,
    1e21,
    1e-7,
    "",
    " ",
    "0",
    "1",
    "a",
    "abc",
    " A b ",
    "1e3",
    "0x1f",
    "é😀ß",
    "a,b",
    "$&",
]
VALUES += [[], [0], [1, 2], ["a", None, [1]], {}, {"a": 1, "b": {"a": "x"}}, {"length": 2}]
NAMES = {f"v{number}": value for number, value in enumerate(VALUES)}
OPERATORS = ["===", "!==", "==", "!=", "<", "<=", ">", ">=", "+", "-", "*", "/", "%", "&&", "||"]
METHODS = {
    "includes": 2,
    "indexOf": 2,
    "startsWith": 2,
    "endsWith": 2,
    "slice": 2,
    "substring": 2,
    "split": 2,
    "charAt": 1,
    "at": 1,
}
METHODS |= {
    "replace": 2,
    "replaceAll": 2,
    "concat": 2,
    "join": 1,
    "trim": 0,
    "trimEnd": 0,
    "toUpperCase": 0,
    "toLowerCase": 0,
    "toString": 0,
}
FUNCTIONS = [
    "Number",
    "String",
    "Boolean",
    "isNaN",
    "parseInt",
    "parseFloat",
    "Array.isArray",
    "Math.abs",
    "Math.round",
    "Math.floor",
    "Math.max",
]
NODE = """
const {names, sources} = JSON.parse(require("fs").readFileSync(0, "utf8"));
const wellFormed = (key, value) => typeof value === "string" ? Buffer.from(value).toString() : value;
console.log(JSON.stringify(sources.map(source => {
  try { return new Function(...Object.keys(names), `return ${source}`)(...Object.values(names)); }
  catch (error) { return error.name; }
}), wellFormed));
"""


def expression(pick, depth):
    if depth == 0:
        return pick.choice([*NAMES, *NAMES, "undefined", "NaN", "null", "3", "'b'", "''"])

    def inner():
        return expression(pick, pick.randrange(depth))

    method = pick.choice(list(METHODS))
    forms = [
        lambda: f"({inner()} {pick.choice(OPERATORS)} {inner()})",
        lambda: f"({inner()} {pick.choice(OPERATORS)} {inner()} {pick.choice(OPERATORS)} {inner()})",
        lambda: f"({pick.choice(['!', '- ', '+ ', 'typeof '])}{inner()})",
        lambda: f"({inner()} ?? {inner()})",
        lambda: f"({inner()} ? {inner()} : {inner()})",
        lambda: f"({inner()})?.{pick.choice(['a', 'b', 'length', '[0]', '[1]'])}",
        lambda: (
            f"({inner()})?.{method}({', '.join(inner() for _ in range(pick.randint(0, METHODS[method])))})"
        ),
        lambda: f"{pick.choice(FUNCTIONS)}({inner()})",
        lambda: (
            f"({inner()})?.{pick.choice(['map', 'filter', 'some', 'every', 'find'])}(x => x {pick.choice(OPERATORS)} {inner()})"
        ),
        lambda: f"[{inner()}, {inner()}]",
    ]
    return pick.choice(forms)()


@pytest.mark.skipif(shutil.which("node") is None, reason="Node is not installed")
@pytest.mark.long
def test_expressions_agree_with_node():
    pick = random.Random(4)
    # With its type and its text, so that undefined, NaN and null are told apart.
    count = int(os.environ.get("RONDEL_TEST_EXPRESSIONS", 4000))
    sources = ["[{0}, typeof ({0}), String({0})]".format(expression(pick, 3)) for _ in range(count)]
    answers = subprocess.run(
        ["node", "-e", NODE],
        input=json.dumps({"names": NAMES, "sources": sources}),
        capture_output=True,
        text=True,
        check=True,
    )
    expected = json.loads(answers.stdout, parse_int=lambda text: int(text) if len(text) < 16 else float(text))
    assert sum(each == "TypeError" for each in expected) < count / 3

    def ours(source):
        try:
            return evaluate(source, NAMES)
        except StepError:
            return "TypeError"

    differing = [
        (source, mine, theirs)
        for source, theirs in zip(sources, expected, strict=True)
        if json.dumps(mine := ours(source)) != json.dumps(theirs)
    ]
    assert sorted(differing, key=lambda each: len(each[0]))[:5] == []


@pytest.mark.parametrize(
    "source",
    [
        "'aaaaaaaaaa'" + ".replaceAll('a', 'aaaaaaaaaa')" * 12,
        "[[1]]" + ".map(x => [x, x, x, x, x, x, x, x])" * 20,
    ],
    ids=["text", "lists"],
)
@pytest.mark.long
def test_an_expression_cannot_grow_without_end(source):
    with pytest.raises(StepError, match=r"too much work|over the limit"):
        evaluate(source, {})


def test_a_pattern_cannot_backtrack_without_end():
    assert evaluate("/^(a+)+$/.test(text)", {"text": "a" * 50_000 + "!"}) is False


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in range(99999) %}{{ 'x' * 99999 }}{% endfor %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    ],
)
def test_a_template_cannot_run_without_end(source):
    with pytest.raises(StepError):
        render(source, {})


@pytest.mark.parametrize(
    "source",
    [
        "{{ a.__class__ }}",
        "{{ a['__class__'] }}",
        "{{ a | attr('__class__') }}",
        "{{ a.b.__len__ }}",
        "{{ a.keys().mapping.b.pop }}",
    ],
)
def test_a_template_cannot_see_python(source):
    assert render(source, {"a": {"b": [1]}}) == ""
