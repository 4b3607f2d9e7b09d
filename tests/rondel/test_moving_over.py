"""What programs from other products rely on. `tests/differential` runs many more, beside the real packages."""

import json
import pickle

import pytest

import rondel
from rondel import Agent, AgentFlow, InputError, Task, loop, parallel, repeat
from rondel._python.text_conditions import as_expression
from rondel.testing import Reply
from rondel_core.languages.expressions import holds
from support import echo


@pytest.mark.parametrize(
    ("condition", "true_of", "false_of"),
    [
        ("{{v}} == true", ["true", True, "True\n"], ["false", "", 1, None]),
        ("{{v}}", ["yes", True, 2], ["false", " False\n", " ", False, None, 0]),
        ("{{v}} == approved", ["approved\n"], ["Approved", "not approved"]),
        ("{{v}} != v1.2", ["v1.20"], [" v1.2"]),
        ("{{v}} < 9", ["8\n", 8.5], ["10", "", None, "many"]),
        ("{{v}} == 0", ["0.0", 0], ["", None, False]),
        ("{{v}} > '2026-01-31'", ["2026-02-01"], ["2026-01-01", ""]),
        ("{{v}} contains salt and pepper", ["Salt and pepper"], ["salt"]),
        ("({{v}} > 1 and {{v}} < 3) or {{v}} + 1 == 10", [2, 9], [3]),
        ("{{v}} == 'previous_output'", ["previous_output"], ["previous_result"]),
        ("{{v.Price (USD)}} > 3", [{"Price (USD)": 4}], [{"Price (USD)": 2}, {}]),
        ("{{v}} == None", [None], ["", "x"]),
    ],
)
def test_text_conditions(condition, true_of, false_of):
    expression = as_expression(condition)
    assert [value for value in [*true_of, *false_of] if holds(expression, {"v": value})] == true_of


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: Agent(memory=True), "create_session"),
        (lambda: Agent(knowledge=["a.pdf"]), "a tool that looks it up"),
        (lambda: Agent(default_options={"tool_choice": "required"}), "`tool_choice`"),
        (lambda: Agent(context_providers=[object()]), "only TodoProvider"),
        (lambda: AgentFlow([], process="hierarchical"), "plan as steps"),
        (lambda: Task(description="x", output_pydantic=dict), "output_type"),
        (lambda: parallel([], context="summarize"), "`context`"),
        (lambda: rondel.AgentLoopMiddleware.with_judge("m", verdict_parser=len), "should_continue"),
        (lambda: Agent(memmory=True), "Did you mean `memory`"),
    ],
)
def test_a_feature_that_is_not_here_is_refused_with_what_to_use(make, said):
    with pytest.raises(InputError, match=said):
        make()


def test_what_is_turned_off_or_only_for_the_console_is_taken_and_what_does_nothing_is_named():
    assert Agent(name="a", memory=False, verbose=True, output="silent").name == "a"
    with pytest.warns(UserWarning, match="use loop"):
        Task(description="x", loop_over="rows")
    with pytest.warns(UserWarning, match="first argument is its name"):
        Task("Write a poem about tea", agent=Agent())


def test_aliases_can_be_imported_but_are_not_listed():
    for name in ("Pipeline", "StepInput", "StepOutput", "Workflow", "if_"):
        assert getattr(rondel, name) in [getattr(rondel, own) for own in rondel.__all__]
        assert name not in dir(rondel)
    with pytest.raises(ImportError, match="in an AgentFlow"):
        from rondel import AgentTeam  # noqa: F401


def test_a_result_is_json_and_keeps_its_fields(engine):
    with pytest.warns(UserWarning, match="pass llm="):
        result = AgentFlow([loop(lambda ctx: ctx.variables["item"], over=[1, 2])]).run("x", "gpt-4o")
    written = json.loads(json.dumps(result, indent=1))
    assert written == json.loads(json.dumps(result))
    assert (written["output"], written["cost"]["calls"], written["items"]["total"]) == ([1, 2], 0, 2)
    assert (result.items.total, result["cost"].calls, dict(result)["cost"].calls) == (2, 0, 0)
    assert pickle.loads(pickle.dumps(result)).cost == result.cost


@pytest.mark.parametrize("histories", ["", "1"])
def test_a_parallel_step_whose_branches_all_fail_can_be_resumed(engine, monkeypatch, histories):
    monkeypatch.setenv("RONDEL_ACTIVITIES_PER_HISTORY", histories)
    divisors = [0, 0]
    flow = AgentFlow([parallel([lambda ctx, n=n: 6 // divisors[n] for n in (0, 1)], max_workers=1)])
    assert "ZeroDivisionError" in flow.start(run_id="r").error.message
    divisors[1] = 2
    assert flow.start(run_id="r").variables["parallel_outputs"] == [None, 3]


@pytest.mark.parametrize("histories", ["", "1"])
@pytest.mark.parametrize("at_once", [False, True])
def test_an_item_has_the_agents_earlier_turns_and_no_other_items(
    engine, model, monkeypatch, at_once, histories
):
    monkeypatch.setenv("RONDEL_ACTIVITIES_PER_HISTORY", histories)
    model.script(lambda request: f"reply {len(request.messages)}")
    writer = Agent(name="writer")

    def note(ctx):
        ctx.variables[ctx.variables["item"]] = ctx.previous_result

    result = AgentFlow(
        [writer, loop([repeat(writer, times=2), note], over=["a", "b"], parallel=at_once)]
    ).start("x")
    assert (result.variables["a"], result.variables["b"]) == ("reply 5", "reply 5")


def test_messages_as_dicts_keep_their_roles(engine, model):
    model.script(echo)
    given = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
    assert Agent().start(given).text == "user"
    assert model.requests[0].messages == given
    with pytest.raises(InputError, match="at the end"):
        Agent().start(given[:3])
    with pytest.raises(InputError, match="text as its `content`"):
        Agent().start([{"role": "user", "content": [{"type": "image_url"}]}])


def test_a_judges_instructions_are_filled_in_and_the_agent_is_told_the_criteria(engine, model):
    model.script("draft", {"answered": True, "reasoning": ""})
    judged = rondel.AgentLoopMiddleware.with_judge("m", criteria=["Rhymes."], instructions="A{{criteria}} B")
    Agent(middleware=[judged]).start("Write")
    assert [request.system.count("- Rhymes.") for request in model.requests] == [1, 1]
    assert "- Rhymes. B" in model.requests[1].system


def test_a_harness_keeps_within_its_context_window(engine, model):
    def read(page: int) -> str:
        return "x" * 2000

    model.script(*(Reply(tool_calls=[("read", {"page": page})]) for page in range(6)), "done")
    agent = rondel.create_harness_agent(tools=[read], max_context_window_tokens=2000, max_output_tokens=100)
    assert agent.start("Read it all").text == "done"
    last = model.requests[-1]
    assert last.messages[1]["content"] == "Read it all"
    assert 2000 < sum(len(message["content"] or "") for message in last.messages) < 4 * 1900
