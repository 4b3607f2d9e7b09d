"""Errors and warnings, in each file's own lines and words."""

import json

import pytest
from jsonschema import Draft202012Validator

from formats.dialects.samples import ITERATE, RUNTYPE, ZEN_BASH, ZEN_UNTIL, runtype_loop, step
from rondel_client.submit.validation import validate
from rondel_formats.document import parse_document
from rondel_formats.flows.writing import flow_schema
from rondel_formats.settings_files import load_settings
from support import EXAMPLES, TAGLINE, flow


def test_runtype_reports_every_error_at_once():
    nested = step("conditional", "If", condition="a ===", trueSteps=[runtype_loop()])
    body = [nested, step("prompt", "A", userPromt="x") | {"id": "same"}, step("email", "B") | {"id": "same"}]
    text = json.dumps(runtype_loop(*body, maxIterations=11, iterationVariable="_n"), indent=1)
    found = {(error.code, text.splitlines()[error.line - 1].split('"')[1]) for error in validate(text).errors}
    assert found == {
        ("INVALID_EXPRESSION", "condition"),
        ("NESTED_LOOP_UNSUPPORTED", "type"),
        ("UNKNOWN_KEY", "userPromt"),
        ("MISSING_KEY", "config"),
        ("DUPLICATE_STEP_ID", "id"),
        ("UNSUPPORTED_STEP_TYPE", "type"),
        ("INVALID_VALUE", "maxIterations"),
        ("RESERVED_NAME", "iterationVariable"),
    }
    (error,) = [each for each in validate(text).errors if each.code == "INVALID_EXPRESSION"]
    assert (error.path, error.message.split()[0]) == ("config.steps[0].config.condition", "`condition`")


@pytest.mark.parametrize(
    ("source", "old", "new", "line", "said"),
    [
        (ZEN_UNTIL, "max_iterations: 4", "max_iteration: 4", 4, "`max_iterations`?"),
        (ZEN_UNTIL, "max_iterations: 4", "max_iterations: 0", 4, "`max_iterations` must"),
        (ZEN_UNTIL, "{{/previous}}", "", 11, "never closed"),
        (ZEN_UNTIL, "id: write-note", "id: polish-note", 9, "already used on line 2"),
        (ZEN_UNTIL, "max_iterations: 4", "depends_on: [nothing]", 4, "`nothing`"),
        (ZEN_UNTIL, "type: loop", "type: lop", 3, "`loop`?"),
        (ZEN_BASH, "echo a b", "echo $(( $TEXT + 1 ))", 4, "arithmetic"),
        (ITERATE, "parties: 3", "parties: 5", 1, "2 to 4"),
        (ITERATE, "op contains", "op contians", 7, "`contains`?"),
        (ITERATE, "max rounds: 2", "max rounds: many", 6, "whole number"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_reported_at_its_line(source, old, new, line, said):
    (error,) = validate(source.replace(old, new)).errors
    assert (error.line, said in error.message) == (line, True)


def test_zen_nodes_without_their_key_are_told_where_to_go():
    assert "under `nodes:`" in validate(ZEN_UNTIL.removeprefix("nodes:\n")).errors[0].message


def test_an_archon_workflow_is_named():
    (error,) = validate({"nodes": [{"id": "build", "loop": {"prompt": "Go", "until": "DONE"}}]}).errors
    assert "Archon" in error.message


def test_a_runtype_request_brings_its_inputs_and_settings(client, model):
    model.script(lambda request: request.prompt)
    earlier = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    config = {"userPrompt": "{{drink}}", "text": "{{drink}}", "seed": 7, "previousMessages": earlier}
    request = {
        "flow": {"steps": [{"type": "prompt", "config": config}]},
        "inputs": {"drink": "tea"},
        "record": None,
    }
    assert client.validate(request).warnings == []
    assert client.run(request).output == "tea"
    assert (model.requests[0].body["seed"], model.requests[0].messages[:2]) == (7, earlier)


def test_the_most_calls_count_judges():
    assert [validate(source).max_calls for source in (ZEN_UNTIL, RUNTYPE, ITERATE)] == [8, 6, 6]


@pytest.mark.parametrize(
    ("source", "codes"),
    [
        (TAGLINE, []),
        (TAGLINE.replace("review.score >= 10", "product == 'x'"), ["CONSTANT_CONDITION"]),
        (TAGLINE.replace("review.score >= 10", "review.scor >= 10"), ["UNKNOWN_FIELD"]),
        (
            TAGLINE.replace("{% if previous %} after {{ previous.draft }}{% endif %}", ""),
            ["BODY_IGNORES_PREVIOUS"],
        ),
        (TAGLINE.replace("gpt-4o-mini", "home-made"), ["UNPRICED_MODEL"]),
        (flow({"prompt": "x", "max_tool_rounds": 2}, inputs={"unused": 1}), ["NO_EFFECT"] * 2),
        (step("prompt", "A", userPrompt="x", artifacts=True), ["NO_EFFECT"]),
        (RUNTYPE, ["READ_BEFORE_WRITE"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_warnings(source, codes, model):
    report = validate(source, settings=load_settings(model.env))
    assert (report.errors, [warning.code for warning in report.warnings]) == ([], codes)


def test_the_schema_is_current_takes_the_examples_and_catches_a_typo():
    schema = flow_schema()
    assert json.loads((EXAMPLES / "flow.schema.json").read_text()) == schema, (
        "run: rondel schema > examples/flow.schema.json"
    )
    checker = Draft202012Validator(schema)
    for path in EXAMPLES.rglob("*.yaml"):
        assert "flow.schema.json" in path.read_text().splitlines()[0]
        checker.validate(parse_document(path.read_text(), None)[0])
        assert validate(path).model_dump(include={"errors", "warnings"}) == {"errors": [], "warnings": []}
    assert not checker.is_valid(flow({"promt": "x"}))
    assert not checker.is_valid(flow({"repeat": {"until": {"markr": "x"}, "steps": [{"set": 1}]}}))


@pytest.mark.long
def test_init_convert_and_dialect(cli):
    cli("init")
    assert "is valid" in cli("validate", "flow.yaml").stdout
    assert "exists" in cli("init", status=2).stderr
    cli.file(cli("convert", cli.file(ZEN_UNTIL, "zen.yaml")).stdout, "native.yaml")
    assert cli.json("validate", "native.yaml", "--dialect", "native")["max_calls"] == 8
    assert "`nodes` is not a key" in cli("validate", "zen.yaml", "--dialect", "native", status=2).stdout
