"""Agents in loops, their tools, approvals, sessions and the harness."""

import asyncio
import json
import threading
from datetime import date

import pytest
from pydantic import BaseModel

import rondel
from rondel import (
    Agent,
    AgentLoopMiddleware,
    AIJudgeLoopEvaluator,
    ChatClient,
    CompletionMarkerLoopEvaluator,
    DelegateLoopEvaluator,
    LoopAgent,
    RunFailedError,
    create_harness_agent,
    tool,
)
from rondel.testing import Reply

pytestmark = pytest.mark.usefixtures("engine")


def numbered(request):
    return f"reply {request.number}"


def looping(*arguments, **options):
    return Agent(client="gpt-4o-mini", middleware=[AgentLoopMiddleware(*arguments, **options)])


def texts(request):
    return [message["content"] for message in request.messages]


def calling(*calls):
    return Reply(tool_calls=calls)


def test_feedback_is_the_next_input_and_the_predicate_gets_its_arguments(model):
    model.script(numbered)
    seen = []

    async def again(
        *, iteration, last_result, messages, original_messages, session, agent, progress, feedback
    ):
        seen.append(
            (
                iteration,
                last_result.text,
                messages[0].text,
                original_messages[0].text,
                progress,
                feedback,
                session,
            )
        )
        return iteration < 2, "Be brief."

    response = asyncio.run(looping(again).run("Task"))
    assert (response.text, response.stop_reason, response.cost.calls) == ("reply 1\nreply 2", "passed", 2)
    assert [(each.role, each.text) for each in response.messages] == [
        ("assistant", "reply 1"),
        ("user", "Be brief."),
        ("assistant", "reply 2"),
    ]
    assert texts(model.requests[1]) == ["Task", "reply 1", "Be brief."]
    assert seen == [
        (1, "reply 1", "Task", "Task", [], None, None),
        (2, "reply 2", "Be brief.", "Task", ["reply 1"], None, None),
    ]


@pytest.mark.long
def test_the_default_caps_and_final_only(model):
    model.script(numbered)
    response = looping(lambda **_: True, return_final_only=True).start("Task")
    assert (response.text, len(response.messages), response.stop_reason) == ("reply 10", 1, "max_iterations")
    model.when("strict judge", {"answered": False, "reasoning": "More."})
    assert Agent(middleware=[AgentLoopMiddleware.with_judge("judge")]).start("Task").cost.calls == 10
    assert looping(lambda iteration: iteration < 12, max_iterations=None).start("Task").cost.calls == 12


@pytest.mark.parametrize(
    ("options", "third"),
    [
        (
            {},
            [
                "Task",
                "reply 1",
                "Progress so far:\n- did 1\n\nGo 1",
                "reply 2",
                "Progress so far:\n- did 2\n\nGo 2",
            ],
        ),
        ({"inject_progress": False}, ["Task", "reply 1", "Go 1", "reply 2", "Go 2"]),
        ({"fresh_context": True}, ["Task\n\nProgress so far:\n- did 1\n- did 2\n\nGo 2"]),
    ],
)
def test_progress_next_message_and_fresh_context(model, options, third):
    model.script(numbered)
    recorded = []
    record = lambda iteration: recorded.append(iteration) or f"did {iteration}"  # noqa: E731
    response = looping(
        lambda: True, 3, record_feedback=record, next_message=lambda iteration: f"Go {iteration}", **options
    ).start("Task")
    assert (texts(model.requests[2]), recorded, response.text) == (
        third,
        [1, 2, 3],
        "reply 1\nreply 2\nreply 3",
    )


def test_a_judge_sees_the_request_and_the_latest_reply_and_is_billed(model):
    model.script("one", "two", "three")
    model.when(
        "strict judge",
        {"answered": False, "reasoning": "Add a source."},
        "Thin.\nVERDICT: MORE",
        "Good.\nVERDICT: DONE",
    )
    loop = AgentLoopMiddleware.with_judge(
        ChatClient("judge-model"), criteria=["Cite {{ sources }}."], max_iterations=3
    )
    response = Agent("gpt-4o-mini", middleware=[loop]).start("The question")
    assert (response.text, response.stop_reason, response.cost.calls) == ("one\ntwo\nthree", "passed", 6)
    second_verdict = model.requests[3]
    assert (second_verdict.model, "- Cite {{ sources }}." in second_verdict.system) == ("judge-model", True)
    assert second_verdict.prompt == "<request>\nThe question\n</request>\n\n<response>\ntwo\n</response>"
    assert [model.requests[n].prompt for n in (2, 4)] == ["Add a source.", "Thin."]


def test_the_first_evaluator_that_wants_more_gives_the_feedback(model):
    model.script("NOT DONE", "short. DONE", "a longer reply. DONE")
    model.when("strict judge", {"answered": True, "reasoning": ""})
    long_enough = DelegateLoopEvaluator(lambda context: (len(context.last_response.text) < 15, "Say more."))
    evaluators = [CompletionMarkerLoopEvaluator("DONE"), long_enough, AIJudgeLoopEvaluator("judge")]
    agent = LoopAgent(
        Agent(), evaluators, fresh_context_per_iteration=True, non_streaming_returns_last_response_only=True
    )
    assert (agent.start("Task").text, len(model.requests)) == ("a longer reply. DONE", 4)
    (third,) = texts(model.requests[2])
    assert third.startswith("Task\n\nFeedback so far:\n- Continue working")
    assert "- Say more." in third


def test_streaming_gives_every_iteration_and_the_feedback(model):
    model.script(numbered)

    async def main():
        agent = looping(lambda iteration: (iteration < 2, "Again."), return_final_only=True)
        return [(update.role, update.text) async for update in agent.run("Task", stream=True)]

    assert asyncio.run(main()) == [("assistant", "reply 1"), ("user", "Again."), ("assistant", "reply 2")]


def test_a_session_carries_the_conversation_and_fresh_context_restores_it(model):
    model.script(numbered)
    session = Agent().create_session()
    Agent().start("Hello", session=session, run_id="hello")
    looping(lambda: True, 2, fresh_context=True, inject_progress=False).start(
        "Task", session=Agent().get_session(session.id)
    )
    assert texts(model.requests[2])[:2] == ["Hello", "reply 1"]
    assert len(texts(model.requests[2])) == 3
    assert Agent().start("Hello", session=session, run_id="hello").text == "reply 1"
    assert [each.text for each in session.messages if each.role == "assistant"] == ["reply 1", "reply 3"]
    with pytest.raises(rondel.InputError, match="no session"):
        Agent().get_session("none")


def test_a_bad_call_or_an_exception_goes_back_to_the_model(model):
    def weekday(day: date, json: bool = False) -> dict:
        """Name a date's day."""
        return {"day": f"{day:%A}", "key": len(rondel.idempotency_key())}

    async def broken():
        raise KeyError("gone")

    calls = [
        ("weekday", {"day": "2026-12-25"}),
        ("weekday", {"day": "soon"}),
        ("weekday", "{oops"),
        ("nothing", {}),
        ("broken", ""),
    ]
    model.script(calling(*calls), "Friday")
    assert Agent(tools=[weekday, broken]).start("Which day?").text == "Friday"
    offered = model.requests[0].body["tools"][0]["function"]
    assert (offered["name"], offered["description"], offered["parameters"]["required"]) == (
        "weekday",
        "Name a date's day.",
        ["day"],
    )
    asked, *answers = model.requests[1].messages[1:]
    assert [answer["tool_call_id"] for answer in answers] == [call["id"] for call in asked["tool_calls"]]
    assert answers[0]["content"] == '{"day": "Friday", "key": 32}'
    for answer, said in zip(
        answers[1:],
        ("day: Input should be a valid date", "one JSON object", "no tool `nothing`", "KeyError"),
        strict=True,
    ):
        assert said in answer["content"]


def test_unknown_fields_of_a_tool_call_are_sent_back_and_rounds_are_capped(model):
    call = {
        "id": "a",
        "type": "function",
        "function": {"name": "ping", "arguments": "{}"},
        "extra_content": {"signature": "s"},
    }
    model.script(Reply(delta={"tool_calls": [call]}))

    def ping():
        return "pong"

    with pytest.raises(RunFailedError, match="max_tool_rounds"):
        Agent(tools=[ping], max_tool_rounds=2).start("Go")
    assert model.requests[1].messages[1]["tool_calls"] == [call]
    assert [request.body.get("tool_choice") for request in model.requests] == [None, None, "none"]


def test_output_type(model):
    class City(BaseModel):
        name: str

    model.script({"name": "Oslo"})
    assert Agent(output_type=City).start("A city").value == City(name="Oslo")


@pytest.mark.parametrize("histories", ["", "1"])
def test_approvals_escape_the_loop_and_a_tool_runs_once_after_a_yes_and_never_after_a_no(
    model, reader, monkeypatch, histories
):
    monkeypatch.setenv("RONDEL_ACTIVITIES_PER_HISTORY", histories)
    paid, checked = [], []

    @tool(approval_mode="always_require")
    def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    model.script(
        calling(("pay", {"amount": 1}), ("pay", {"amount": 2}), ("pay", {"amount": "lots"})), "All done"
    )
    agent = create_harness_agent("gpt-4o-mini", tools=[pay], loop_should_continue=lambda: checked.append(1))
    session = agent.create_session()
    waiting = agent.start("Pay", session=session)
    first, second = waiting.user_input_requests
    assert (first.function_call.arguments, paid, checked, waiting.stop_reason) == (
        {"amount": 1},
        [],
        [],
        None,
    )
    assert (reader.status(waiting.run_id).waiting_for, session.user_input_requests) == (
        "approval",
        [first, second],
    )
    assert agent.start(first.to_function_approval_response(True), session=session).user_input_requests == [
        second
    ]
    for _ in range(2):
        done = agent.start([second.to_function_approval_response(False, "Too much.")], session=session)
        assert (done.text, done.stop_reason, paid, checked) == ("All done", "passed", [1], [1])
    assert "rejected this call, so it was not run. Too much." in texts(model.requests[1])[-2]
    with pytest.raises(rondel.InputError, match="came too late"):
        agent.start(second.to_function_approval_response(True))


def test_auto_approval_and_a_harness_with_no_loop(model):
    @tool(approval_mode="always_require")
    def pay(amount: int) -> str:
        return "paid"

    model.script(calling(("pay", {"amount": 1})), "not DONE")
    agent = create_harness_agent(
        tools=[pay],
        auto_approval_rules=[lambda call: call.arguments["amount"] < 5],
        loop_evaluators=[],
        loop_max_iterations=3,
    )
    assert (agent.start("Pay").text, len(model.requests), model.requests[1].prompt) == ("not DONE", 2, "paid")


def test_the_loop_goes_on_while_todos_remain(model):
    model.script(
        calling(("todos_add", {"titles": ["Read", "Write"]}), ("todos_complete", {"ids": [1]})),
        "Half way",
        calling(("todos_complete", {"ids": [2]})),
        "Finished",
    )
    agent = create_harness_agent(
        loop_should_continue=rondel.todos_remaining(), loop_next_message=rondel.todos_remaining_message
    )
    session = agent.create_session()
    assert agent.start("Work", session=session).text == "Half way\nFinished"
    assert model.requests[2].prompt.endswith("complete:\n- 2: Write")
    assert [todo["done"] for todo in session.todos] == [True, True]


def test_background_tasks_are_runs_of_their_own(model, reader):
    release = threading.Event()
    model.script(
        calling(("background_start_task", {"agent_name": "researcher", "input": "Find it"})),
        "Started",
        lambda request: release.set() or calling(("background_wait", {})),
        lambda request: json.loads(request.prompt)[0]["result"],
    )
    model.when("You research", Reply("Found it", hold=release))
    agent = create_harness_agent(
        background_agents=[Agent(name="researcher", instructions="You research.")],
        loop_should_continue=rondel.background_tasks_running(),
        loop_next_message=rondel.background_tasks_running_message,
    )
    response = agent.start("Delegate")
    assert response.text == "Started\nFound it"
    assert any("still running" in request.prompt for request in model.requests)
    assert [run.flow for run in reader.runs(tags={"parent": response.run_id})] == ["researcher"]
