import json
from pathlib import Path

import pytest

from rondel_client.submit.validation import validate
from rondel_formats.flows.loading import load_flow
from support import EXAMPLES, TAGLINE, flow

BROKEN = """\
name: broken
steps:
  - id: refine
    repeat:
      max_iterations: 0
      until: reveiw.score >= 8
      keep: drafts
      steps:
        - id: draft
          temprature: 1
          prompt: |
            Write something.
            About {{ topic }} and {{ previous.nothing }}.
        - id: review
          prompt: "{{ draft"
          schema: {score: integr}
  - id: refine
    promt: Hello
  - id: last
    set: 1 +
    timeout: soon
    timeout: 3
"""


def codes(source):
    return [problem.code for problem in validate(source).errors]


def test_every_error_is_reported_at_once_with_its_line():
    errors = validate(BROKEN).errors
    assert [(error.line, error.code) for error in errors] == [
        (5, "INVALID_VALUE"),
        (6, "UNKNOWN_NAME"),
        (7, "UNKNOWN_NAME"),
        (10, "UNKNOWN_KEY"),
        (13, "UNKNOWN_NAME"),
        (13, "UNKNOWN_NAME"),
        (15, "INVALID_TEMPLATE"),
        (16, "INVALID_SCHEMA"),
        (18, "UNKNOWN_KEY"),
        (20, "INVALID_EXPRESSION"),
        (21, "INVALID_VALUE"),
        (22, "DUPLICATE_KEY"),
    ]
    said = " ".join(error.message for error in errors)
    for hint in ("`review`?", "`draft`?", "`temperature`?", "`prompt`?", "lines 21 and 22"):
        assert hint in said
    assert errors[3].path == "steps[0].repeat.steps[0].temprature"


@pytest.mark.parametrize(
    ("source", "code"),
    [
        (flow({"prompt": "{{ later }}"}, {"id": "later", "set": 1}), "UNKNOWN_NAME"),
        (flow({"prompt": "{{ item }}"}), "UNKNOWN_NAME"),
        (flow({"parallel": [{"id": "a", "set": 1}, {"set": "a"}]}), "UNKNOWN_NAME"),
        (flow({"for_each": {"over": [1], "steps": [{"id": "a", "set": 1}]}}, {"set": "a"}), "UNKNOWN_NAME"),
        (flow({"set": "loops.none.stop_reason"}), "UNKNOWN_NAME"),
        (flow({"id": "a", "set": 1}, {"id": "a", "set": 2}), "DUPLICATE_STEP_ID"),
        (flow({"id": "input", "set": 1}), "RESERVED_NAME"),
        (flow({"id": "a/b", "set": 1}), "INVALID_NAME"),
        (flow({"prompt": "x", "set": 1}), "CONFLICTING_KEYS"),
        (flow({"repeat": {"times": 2, "until": "true", "steps": [{"set": 1}]}}), "CONFLICTING_KEYS"),
        (flow({"for_each": {"steps": [{"set": 1}]}}), "MISSING_KEY"),
        (flow({"for_each": {"file": "none.csv", "steps": [{"set": 1}]}}), "FILE_NOT_FOUND"),
        (flow({"prompt": "x", "params": {"n": 2}}), "INVALID_VALUE"),
        (flow({"prompt": "{{ input | shout }}"}), "INVALID_TEMPLATE"),
        (flow({"talk": {"parties": [{"name": "a"}]}}), "INVALID_VALUE"),
        (flow({"talk": {"parties": [{"name": "a"}, {"name": "a"}]}}), "DUPLICATE_PARTY"),
        (flow({"flow": "none.yaml"}), "FILE_NOT_FOUND"),
        (flow("just text"), "MISSING_KEY"),
        (flow(), "INVALID_VALUE"),
        ("steps:\n  - prompt: {{ x }}\n", "SYNTAX_ERROR"),
        ("steps:\n\t- prompt: x\n", "SYNTAX_ERROR"),
        ("# nothing\n", "INVALID_VALUE"),
    ],
)
def test_mistakes(source, code):
    assert codes(source) == [code]


def test_two_faults_in_one_step_are_both_reported():
    assert codes(flow({"talk": {"parties": [3, 4]}})) == ["INVALID_VALUE"] * 2


def test_a_flow_that_includes_itself_is_refused():
    Path("a.yaml").write_text("steps: [{flow: b.yaml}]")
    Path("b.yaml").write_text("steps:\n  - flow: a.yaml\n")
    (error,) = validate("a.yaml").errors
    assert (error.code, error.file, error.line) == ("CIRCULAR_FLOW", "b.yaml", 2)


def nested(depth):
    step = {"set": 1}
    for _ in range(depth):
        step = {"repeat": {"times": 1, "steps": [step]}}
    return flow(step)


def test_limits():
    bomb = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30))
    wide = {"for_each": {"over": [1], "concurrency": 100, "steps": [{"set": 1}]}}
    Path("large.yaml").write_text("#" * 6_000_000)
    too_much = [bomb, nested(33), flow(*[{"set": 1}] * 2001), "large.yaml", "[" * 10_000]
    for source in [*too_much, flow({"for_each": {**wide["for_each"], "steps": [wide]}})]:
        assert codes(source) == ["LIMIT_EXCEEDED"]
    assert validate(nested(32)).valid
    assert validate(flow(*[{"set": 1}] * 2000)).valid


def test_scalars_follow_yaml_1_2():
    loaded = load_flow(
        "inputs: {a: no, b: on, c: 2026-01-02, d: 007, e: 1e3, f: 12:30, g: true}\nsteps: [{set: a}]"
    )
    assert list(loaded.flow.inputs.values()) == ["no", "on", "2026-01-02", "007", 1000.0, "12:30", True]


def test_whole_numbers_may_be_quoted_or_have_a_point():
    assert [
        validate(flow({"repeat": {"times": n, "steps": [{"prompt": "x"}]}})).max_calls for n in ("4", 4.0)
    ] == [4, 4]


@pytest.mark.parametrize(
    ("text", "said"), [("name:\xa0x\nsteps: []\n", "no-break"), ('// a\n{"steps":\n [{"a": 1}]}', "comments")]
)
def test_an_invisible_mistake_is_named(text, said):
    assert said in validate(text).errors[0].message


def test_json_with_tabs_and_surrogate_pairs_is_read():
    assert (
        load_flow(json.dumps(flow({"prompt": "😀\u2028\x7f/"}), indent="\t")).flow.steps[0].prompt
        == "😀\u2028\x7f/"
    )


def test_anchors_and_merge_keys():
    loaded = load_flow("steps:\n  - &base {id: a, prompt: x, temperature: 1}\n  - {<<: *base, id: b}\n")
    assert [(step.id, step.temperature) for step in loaded.flow.steps] == [("a", 1), ("b", 1)]


@pytest.mark.parametrize(
    ("source", "calls"),
    [
        (TAGLINE, 8),
        (EXAMPLES / "plan.yaml", 7),
        (EXAMPLES / "reviews.yaml", 5),
        (flow({"for_each": {"over": "input", "steps": [{"prompt": "x"}]}}), None),
        (flow({"if": "input", "then": [{"prompt": "x"}], "else": [{"prompt": "x"}, {"prompt": "y"}]}), 2),
    ],
)
def test_the_most_calls(source, calls):
    report = validate(source)
    assert (report.errors, report.max_calls) == ([], calls)
