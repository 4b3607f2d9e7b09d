"""Who is told why an iteration did not pass, in a flow's `repeat` and in an agent's own loops."""

import pytest

from rondel import Agent, AgentFlow, AgentLoopMiddleware, Discussion, create_harness_agent, repeat

pytestmark = pytest.mark.usefixtures("engine")


def verdict(answered, reasoning=""):
    return {"answered": answered, "reasoning": reasoning}


def test_a_judges_reasons_reach_the_next_prompt_and_functions(model):
    seen = []

    def note(ctx):
        seen.append(ctx.variables.get("feedback"))

    model.script("draft 1", verdict(False, "Name the price."), "draft 2", verdict(True), "end")
    steps = [repeat([note, Agent(name="writer")], until={"judge": {"criteria": ["Sells."]}}), note, "Sum up."]
    assert AgentFlow(steps).start("A kettle").stop_reason == "passed"
    assert [request.prompt.count("Name the price.") for request in model.requests[::2]] == [0, 1, 0]
    assert seen == [None, "Name the price.", None]
    assert [request.prompt.count("A kettle") for request in model.requests[1::2]] == [1, 1]


def test_a_functions_reasons_reach_each_prompt_inside_the_loop_once(model):
    model.script(lambda request: f"reply {request.number}")
    body = [
        "Mind this: {{feedback}}",
        repeat("Write.", times=1),
        Discussion([Agent(name="a"), Agent(name="b")], rounds=1),
    ]
    answers = [(False, "Rhyme."), False, True]
    AgentFlow([repeat(body, until=lambda ctx: answers[ctx.variables["repeat_index"]])]).start("Tea")
    assert [request.prompt.count("Rhyme.") for request in model.requests] == [0] * 4 + [1] * 4 + [0] * 4
    assert "Feedback" not in model.requests[9].prompt


def test_should_continue_is_given_no_feedback_and_next_message_is(model):
    seen = []

    def again(*, iteration, feedback):
        seen.append(feedback)
        return iteration < 2, f"note {iteration}"

    model.script("one", "two")
    Agent(middleware=[AgentLoopMiddleware(again, next_message=lambda *, feedback: f"Fix {feedback}")]).start(
        "Go"
    )
    assert (seen, model.requests[1].prompt) == ([None, None], "Fix note 1")


def test_the_first_of_two_loops_repeats_the_whole_of_the_second(model):
    seen = []

    def twice(*, iteration, original_messages, progress, last_result):
        seen.append(
            (iteration, original_messages[-1].text, progress, last_result.usage_details["output_token_count"])
        )
        return iteration < 2

    model.script("a" * 4, "b" * 8, verdict(False, "More."), "c" * 12, "d" * 16, verdict(True))
    loops = [AgentLoopMiddleware.with_judge("m"), AgentLoopMiddleware(twice, return_final_only=True)]
    response = Agent(middleware=loops).start("Go")
    assert seen == [
        (1, "Go", [], 2),
        (2, "Go", ["a" * 4], 3),
        (1, "More.", [], 4),
        (2, "More.", ["c" * 12], 5),
    ]
    assert "<response>\nbbbbbbbb\n" in model.requests[2].prompt
    assert (response.text, response.stop_reason) == (f"{'b' * 8}\n{'d' * 16}", "passed")


def test_a_harness_keeps_the_loop_that_it_is_given_inside_its_own(model):
    def twice(*, iteration):
        return iteration < 2

    model.script(lambda request: str(request.number))
    inner = AgentLoopMiddleware(twice, fresh_context=True)
    agent = create_harness_agent(middleware=[inner], loop_should_continue=twice, loop_return_final_only=True)
    assert agent.start("Go").text == "3\n4"
    heard = [
        [each["content"] for each in request.messages if each["role"] == "assistant"]
        for request in model.requests
    ]
    assert heard == [[], [], ["2"], ["2"]]
