"""Which value a name has in a Python flow: in and after a loop, in a placeholder, and in a discussion."""

import json

import pytest

from rondel import Agent, AgentFlow, Discussion, StepResult, Task, loop, repeat, when
from support import echo, sized

pytestmark = pytest.mark.usefixtures("engine")


def reads(*names):
    return lambda ctx: " ".join(str(ctx.variables.get(name)) for name in names)


def test_a_body_that_returns_all_its_variables_still_gets_each_item(model):
    def body(ctx):
        return StepResult(ctx.variables["item"], variables={**ctx.variables, "n": 1})

    model.script(lambda request: request.prompt.split("\n")[0])
    rows = [{"id": 1}, {"id": 2}]
    steps = [
        loop(body, over=["a", "b", "c"], output_variable="letters"),
        loop([body, "Row {{item.id}}"], over=rows),
    ]
    result = AgentFlow(steps).start()
    assert (result.variables["letters"], result.output) == (["a", "b", "c"], ["Row 1", "Row 2"])
    assert not {"item", "item.id"} & set(result.variables)


@pytest.mark.parametrize("histories", sized(["1"], ["", "1"]))
def test_a_loops_names_win_inside_it_and_the_flows_come_back(monkeypatch, histories):
    def shout(ctx):
        return StepResult(variables={"item": ctx.variables["item"].upper()})

    monkeypatch.setenv("RONDEL_ACTIVITIES_PER_HISTORY", histories)
    names = ("item", "row", "loop_index")
    steps = [
        loop(reads(*names), over=["a", "b"], parallel=True, output_variable="at_once"),
        loop(
            [shout, loop(reads(*names), over=["x"], var_name="row")],
            over=["a", "b"],
            output_variable="nested",
        ),
        reads(*names),
    ]
    result = AgentFlow(steps, variables=dict.fromkeys(names, "own")).start()
    assert result.variables["at_once"] == ["a own 0", "b own 1"]
    assert result.variables["nested"] == [["A x 0"], ["B x 0"]]
    assert result.output == "own own own"


def test_a_variable_may_be_named_like_a_built_in_and_the_last_index_stays():
    def count(ctx):
        return StepResult(variables={"iteration": ctx.variables.get("iteration", 0) + 10})

    steps = [repeat(count, times=1), repeat(count, times=2), reads("iteration", "repeat_index")]
    assert AgentFlow(steps).start().output == "30 1"


def test_a_placeholder_reads_any_name(model, tmp_path):
    model.script(echo)
    variables = {
        "user-name": "Ada",
        "my_previous_output": "mine",
        "Q and A": {"Price (USD)": 4},
        "my-list": [1],
        "a.b": "dotted",
    }
    yes, no = (lambda ctx: "yes"), (lambda ctx: "no")
    text = (
        '{{Lead Writer_output}} {{ user-name }} {{Q and A.Price (USD)}} {{a.b}} {{no such name}} {{"k": 1}}'
    )
    steps = [
        Agent(name="Lead Writer"),
        Task("filled", action=text, output_file="{{user-name}}.txt"),
        when(
            "{{my_previous_output}} == mine and {{user-name}} == Ada and {{Q and A.Price (USD)}} > 3", yes, no
        ),
        loop(lambda ctx: ctx.previous_result, over="my-list"),
    ]
    result = AgentFlow(steps, variables=variables).start("tea")
    assert model.requests[1].prompt.startswith('tea Ada 4 dotted {{no such name}} {{"k": 1}}\n')
    assert result.output == ["yes"]
    assert (tmp_path / "Ada.txt").read_text() == model.requests[1].prompt


def test_a_condition_reads_a_name_that_ends_in_previous_output():
    steps = [when("{{my_previous_output}} == mine", lambda ctx: "yes", lambda ctx: "no")]
    assert AgentFlow(steps, variables={"my_previous_output": "mine"}).start().output == "yes"


@pytest.mark.parametrize(
    "second", [Agent(name="con"), Task("con", action="Answer.")], ids=["agents", "steps"]
)
def test_a_transcript_can_be_searched_as_text_and_names_its_speakers(model, second):
    def afterwards(ctx):
        said = ctx.variables["discussion_transcript"]
        return [f"{said}", "agreed" in said.lower(), "Never" in said, said.count("Tea"), len(said)]

    model.script("Tea.", "We are AGREED.", "Too much.")
    talk = Discussion(
        [Agent(name="pro"), second], until=lambda ctx: "AGREED" in ctx.variables["discussion_transcript"]
    )
    result = AgentFlow([talk, when("AGREED in {{discussion_transcript}}", afterwards)]).start("Tea?")
    assert result.output == ["pro: Tea.\ncon: We are AGREED.", True, False, 1, 2]
    assert "con: We" in result.variables["discussion_transcript"]
    turn = json.loads(json.dumps(result))["variables"]["discussion_transcript"][0]
    assert turn == {"party": 0, "name": "pro", "text": "Tea."}
