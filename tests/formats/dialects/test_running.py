"""Files of each dialect do what their own product says, and so do their native conversions."""

import json

import pytest

import rondel
from formats.dialects.samples import ITERATE, RUNTYPE, ZEN_BASH, ZEN_OVER, ZEN_UNTIL, runtype_loop, step
from rondel import FlowBuilder, InputError
from rondel.testing import Reply
from rondel_formats.flows.loading import load_flow
from rondel_formats.flows.writing import native_yaml
from support import echo, flow

REFUSED = Reply.error(400)


def prompts(model):
    return [request.prompt for request in model.requests]


def test_zen_until(client, model):
    model.script("one", "No, it is too long.", "two", "Maybe", "**Yes.**")
    run = client.run(ZEN_UNTIL, variables={"SUBJECT": "$item"})
    assert (run.output, run.stop_reason, run.steps[0].name) == (["one", "two"], "passed", "polish-note")
    note = "Note {} on $item-related costs of $5 and $ 5, {{{{ braces }}}}.\n"
    assert prompts(model)[:3] == [
        note.format(1),
        "Good to send? one",
        note.format(2) + "Fix: it is too long.\n",
    ]
    assert model.requests[1].messages == [{"role": "user", "content": "Good to send? one"}]


def test_zen_names_never_come_from_the_environment(client, monkeypatch):
    monkeypatch.setenv("SUBJECT", "secret")
    assert [warning.code for warning in client.validate(ZEN_UNTIL).warnings] == ["REQUIRED_INPUT"]
    with pytest.raises(InputError, match="--var SUBJECT"):
        client.run(ZEN_UNTIL)


def test_zen_previous_reads_a_field_a_node_or_the_whole_text_and_nodes_follow_depends_on(client, model):
    model.script('```json\n{"seen": ["a"]}\n```', "plain", "last", echo)
    source = """
    nodes:
      - {id: report, type: prompt, depends_on: [rounds], prompt: "$rounds.output.1 $find-more.output"}
      - id: rounds
        type: loop
        iterations: 3
        body: [{id: find-more, type: prompt, prompt: "$iteration: <$previous.seen> <$previous.find-more.seen>"}]
    """
    run = client.run(source)
    assert (prompts(model), run.stop_reason) == (
        ["1: <> <>", '2: <["a"]> <["a"]>', "3: <plain> <>", "plain last"],
        "finished",
    )


@pytest.mark.parametrize(
    "names",
    [
        ["Al", "Bo", "Cy"],
        '["Al", "Bo", "Cy"]',
        'Here:\n```json\n["Al","Bo","Cy"]\n```',
        "- Al\n\n2. Bo\n* Cy",
    ],
)
def test_zen_over_gives_null_for_a_failed_item(client, model, names):
    model.script(echo)
    model.when("Bo", REFUSED)
    assert client.run(ZEN_OVER, variables={"names": names}).output == ["Greet Al", None, "Greet Cy"]


def test_a_zen_loop_fails_by_default_and_items_in_order_can_read_the_previous(client, model):
    model.script(echo)
    model.when("Cy", REFUSED)
    source = ZEN_OVER.replace("    on_failure: continue\n    concurrency: 2\n", "").replace(
        "$item", "$item after $previous"
    )
    run = client.run(source, variables={"names": "Al\nBo\nCy\nDi"})
    assert (run.status, run.output) == (
        "failed",
        ["Greet Al after ", "Greet Bo after Greet Al after ", None, None],
    )


def test_zen_bash_keeps_values_as_data_and_its_approval_is_required(client):
    text = "a  * $(touch ran) `touch ran` '\"; touch ran"
    run = client.run(ZEN_BASH, variables={"TEXT": text})
    assert (run.output, run.stop_reason) == (f'{text}|in {text}|in {text}|1|{text}|"{text}"\nb', "rejected")


def test_runtype_rounds_share_variables_and_name_their_steps(client, model):
    model.script({"result": "no", "notes": ["cut"]}, "second", {"result": "ok"}, "third")
    run = client.run(RUNTYPE, variables={"text": "first"})
    assert prompts(model) == [
        "Check first",
        'Mend first by ["cut"] in 1',
        "Check second",
        "Mend second by  in 2",
    ]
    names = [
        "Polish",
        "Polish: iteration 1",
        "Check",
        "Mend",
        "Polish: continue after iteration 1",
        "Polish: iteration 2",
        "Check",
        "Mend",
    ]
    assert [each.name for each in run.steps] == names
    assert (run.output, run.stop_reason, run.variables) == (
        "third",
        "passed",
        {"text": "third", "round": 2, "check": {"result": "ok"}},
    )


def test_runtype_goes_on_after_a_failed_body_step_and_after_its_cap(client, model):
    model.script({"result": "no", "notes": "a"}, "second", REFUSED, "third")
    flag = step("set-variable", "Flag", variableName="flag", value="Gave up on {{text}}")
    after = step("conditional", "Failed?", condition="check.result !== 'ok'", trueSteps=[flag])
    skipped = [step("prompt", "Off", userPrompt="x") | {"enabled": False}, runtype_loop() | {"when": "false"}]
    run = client.run(
        {"name": "n", "steps": [runtype_loop(maxIterations=2), after, *skipped]}, variables={"text": "first"}
    )
    assert (run.output, run.stop_reason, prompts(model)[3]) == (
        "Gave up on third",
        "max_iterations",
        "Mend second by a in 2",
    )


@pytest.mark.parametrize(
    ("first", "status", "calls"),
    [
        (step("tool-call", "Tool", toolId="find_number", parameters={"n": "{{round}}"}), "failed", 0),
        (
            step("tool-call", "Tool", toolId="find_number", parameters={"n": 1})
            | {"errorHandling": {"onError": "continue"}},
            "completed",
            2,
        ),
        (step("prompt", "Bad", userPrompt="bad", errorHandling={"onError": "fail"}), "failed", 1),
    ],
)
def test_runtype_error_handling(client, model, first, status, calls):
    @rondel.function
    def find_number(n: int):
        raise LookupError(n)

    model.script("fine")
    model.when("bad", REFUSED)
    run = client.run([runtype_loop(first, step("prompt", "Next", userPrompt="next"), until="round == 2")])
    assert (run.status, run.steps[0].status, len(model.requests)) == (status, status, calls)


def test_flow_builder():
    config = runtype_loop()["config"]
    built = (
        FlowBuilder()
        .createFlow({"name": "n"})
        .loop(name="Polish", max_iterations=config.pop("maxIterations"), **config)
        .build()
    )
    assert built == {"name": "n", "steps": [runtype_loop()]}


def test_iterate_in_its_pages_spelling(client, model):
    model.script("Alba", "Too plain", "Albany", "**SETTLED.**")
    run = client.run(ITERATE, '{"thing": "a cat"}')
    assert (
        run.output["final"],
        run.output["rounds"],
        run.output["stopped"],
        len(run.output["transcript"]),
    ) == ("Albany", 2, True, 4)
    shared = "Name a cat, in {braces}. Be short."
    assert [request.system for request in model.requests[:3]] == [
        f"{shared}\n\nYou suggest.",
        f"{shared}\n\nYou object.",
        shared,
    ]


@pytest.mark.parametrize(
    ("path", "op", "value", "miss", "hit"),
    [
        ("", "contains", "OK", "ok", "NOT OK"),
        ("", "marker", "OK", "NOT OK", "Fine. OK"),
        ("", "not_contains", "TODO", "TODO", "done"),
        ("", "equals", "yes", "yes!", " yes\n"),
        ("", "starts_with", "A", "bA", "Ab"),
        ("", "ends_with", "A", "Ab", "bA"),
        ("", "matches", r"^\d+/10$", "a/10", "8/10"),
        ("", "lt", 3, "words", "2"),
        ("a.b", "gte", 8, '{"a": {"b": 7}}', 'So: {"a": {"b": 8}}'),
        ("a", "not_equals", "x", "not JSON", '{"a": "y"}'),
        ("a", "equals", True, '{"a": false}', '{"a": true}'),
        ("a[0]", "exists", None, '{"a": []}', '{"a": [0]}'),
    ],
)
@pytest.mark.long
def test_iterate_as_a_step_with_each_kind_of_early_stop(client, model, path, op, value, miss, hit):
    model.script(miss, hit, echo)
    iterate = {"instructions": "On {payload}", "early_stop": {"path": path, "op": op, "value": value}}
    run = client.run(
        flow(
            {"set": "'tea'"},
            {"id": "talks", "iterate": iterate},
            {"prompt": "{{ payload.stopped }} {{ payload.rounds }}"},
        )
    )
    assert (run.output, model.requests[0].system, model.requests[0].prompt) == ("true 1", "On tea", "tea")


@pytest.mark.parametrize(
    ("source", "variables"),
    [(ZEN_UNTIL, {"SUBJECT": "x"}), (ZEN_OVER, {"names": "only"}), (RUNTYPE, {"text": "x"}), (ITERATE, {})],
    ids=["zen until", "zen over", "runtype", "iterate"],
)
@pytest.mark.long
def test_a_converted_file_sends_the_same_requests(client, model, source, variables):
    model.script(
        lambda request: (
            "No, again." if "Good" in request.prompt else json.dumps({"notes": len(request.prompt)})
        )
    )
    converted = native_yaml(load_flow(source).flow)
    original = client.run(source, "in", variables=variables)
    sent, model.requests = [request.body for request in model.requests], []
    assert client.run(converted, "in", variables=variables).output == original.output
    assert [request.body for request in model.requests] == sent
    assert load_flow(converted).flow == load_flow(source).flow


@pytest.mark.long
def test_failures_that_a_flow_goes_past_are_said_aloud(cli, model):
    model.script(Reply.error(400, "Bad request"))
    said = cli("run", cli.file(RUNTYPE, "flow.json"), status=3).stderr
    assert (
        said.count("the flow goes on: The provider"),
        "6 steps failed" in said,
        "--var text=" in said,
    ) == (6, True, True)
