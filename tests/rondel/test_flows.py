"""`AgentFlow` and its patterns."""

import asyncio
import dataclasses
import enum
import threading
import time
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel

from rondel import (
    Agent,
    AgentFlow,
    Discussion,
    InputError,
    StepResult,
    Task,
    loop,
    parallel,
    repeat,
    route,
    when,
)
from rondel.testing import Reply
from support import echo, sized

pytestmark = pytest.mark.usefixtures("engine")


def says(text):
    return lambda ctx: text


def test_members_run_in_order_each_seeing_the_last_and_until_follows_a_whole_iteration(capsys):
    seen = []

    def first(ctx):
        seen.append(("first", ctx.variables["repeat_index"], ctx.previous_result))
        return f"a{ctx.variables['repeat_index']}"

    async def second(ctx):
        seen.append(("second", ctx.input, ctx.previous_result))
        return StepResult(output=ctx.previous_result + "b", variables={"seen": True})

    result = AgentFlow(
        [repeat([first, second], until=lambda ctx: seen.append(ctx.previous_result), max_iterations=2)]
    ).start("in")
    assert seen == [
        ("first", 0, None),
        ("second", "in", "a0"),
        "a0b",
        ("first", 1, "a0b"),
        ("second", "in", "a1"),
        "a1b",
    ]
    assert (result["output"], result.status, result.stop_reason, result.error) == (
        "a1b",
        "completed",
        "max_iterations",
        None,
    )
    assert result.variables == {
        "input": "in",
        "repeat_index": 1,
        "first_output": "a1",
        "seen": True,
        "second_output": "a1b",
        "repeat_iterations": 2,
    }
    assert [(step["step"], step.output) for step in result.steps] == [
        ("first", "a0"),
        ("second", "a0b"),
        ("first", "a1"),
        ("second", "a1b"),
    ]
    printed = capsys.readouterr()
    assert (printed.out, "repeat 2/2 · second: a1b" in printed.err) == ("", True)


def test_stop_workflow_skips_the_rest_of_the_iteration_the_condition_and_later_steps():
    called = []
    stop = lambda ctx: StepResult("halt", stop_workflow=ctx.variables["repeat_index"] == 1)  # noqa: E731
    result = AgentFlow([repeat([stop, called.append], until=called.append), called.append]).start()
    assert (result.output, result.status, result.stop_reason, len(called)) == (
        "halt",
        "completed",
        "stopped",
        2,
    )
    assert result.variables["repeat_iterations"] == 2


def test_an_empty_repeat_does_nothing_and_the_default_cap_is_ten():
    count = lambda ctx: (ctx.previous_result or 0) + 1  # noqa: E731
    assert AgentFlow([says(5), repeat([]), repeat(count)]).start().output == 15


def test_nested_repeats_keep_their_own_index():
    outer_index = lambda ctx: ctx.variables.setdefault("seen", []).append(ctx.variables["repeat_index"])  # noqa: E731
    assert AgentFlow([repeat([repeat(says(1), times=3), outer_index], times=2)]).start().variables[
        "seen"
    ] == [0, 1]


def test_agents_get_the_input_and_the_last_output_and_native_conditions_work(model):
    model.script("draft {{ 1 }}", "Too long.", "draft 2", "DONE")
    writer, critic = (
        Agent(name="Writer", instructions="Use {{ braces }} and {% tags"),
        Agent(name="The critic", role="Critic", llm="other"),
    )
    result = AgentFlow([repeat([writer, critic], until={"marker": "DONE"})]).start("The task")
    assert (result.output, result.stop_reason, result.variables["The critic_output"]) == (
        "draft 2",
        "passed",
        "DONE",
    )
    assert model.requests[0].messages == [
        {"role": "system", "content": "Use {{ braces }} and {% tags"},
        {"role": "user", "content": "The task"},
    ]
    assert (model.requests[1].model, model.requests[1].prompt) == (
        "other",
        "The task\n\nPrevious output:\ndraft {{ 1 }}",
    )


def test_score_and_keep():
    draft = lambda ctx: f"draft {ctx.variables['repeat_index']}"  # noqa: E731
    scores = lambda ctx: [3, 9, 4][ctx.variables["repeat_index"]]  # noqa: E731
    result = AgentFlow([repeat([draft, says("review")], times=3, score=scores, keep=draft)]).start()
    assert (result.output, result.loops[0].scores) == ("draft 1", [3, 9, 4])


@pytest.mark.long
def test_a_task_gets_four_attempts_inside_a_loop_too():
    keys = []

    def flaky(ctx):
        keys.append(ctx.idempotency_key)
        raise OSError("not now")

    result = AgentFlow([repeat(Task("flaky", handler=flaky), times=2)]).start()
    assert (result.status, result.error.step, len(keys), len(set(keys))) == ("failed", "flaky", 4, 1)


def test_a_guardrails_feedback_reaches_the_retry_and_the_accepted_output_is_written(model):
    model.script("far too long", "short")
    task = Task(
        "name",
        action="Name {{thing}}, not {this}.",
        guardrails=lambda result: (len(result.output) < 6, "Use one word."),
        output_file="out/{{thing}}.txt",
    )
    result = AgentFlow([task], variables={"thing": "tea"}).start()
    assert (result.output, result.variables["validation_feedback"], Path("out/tea.txt").read_text()) == (
        "short",
        None,
        "short",
    )
    assert [request.prompt for request in model.requests] == [
        "Name tea, not {this}.",
        "Name tea, not {this}.\n\nYour last attempt was rejected:\nUse one word.",
    ]


def test_a_guardrail_that_never_accepts_fails_the_run():
    seen = []
    task = Task(
        "t",
        handler=lambda ctx: seen.append(ctx.variables.get("validation_feedback")),
        guardrails=lambda _: (False, "No."),
    )
    assert (AgentFlow([task]).start().error.code, seen) == ("GUARDRAIL_FAILED", [None, "No.", "No.", "No."])


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped"])
def test_no_variable_leads_an_output_file_out_of_its_folder(name):
    task = Task("t", handler=says("x"), output_file="out/{{name}}", max_retries=0)
    assert "out of" in AgentFlow([task], variables={"name": name}).start().error.message
    assert not Path("escaped").exists()


def test_loops_over_a_variable_a_csv_and_a_file():
    Path("rows.data").write_text("name,age\nAda,36\nBo,7\n")
    Path("lines.csv").write_text("a,b\nc\n")

    def add(ctx):
        ctx.variables["total"] += ctx.variables["price"]
        return ctx.variables["loop_index"]

    result = AgentFlow(
        [
            loop(add, over="prices", var_name="price", output_variable="indices"),
            loop(lambda ctx: ctx.variables["item"]["name"], from_csv="rows.data", output_variable="names"),
            loop(lambda ctx: ctx.variables["item"], from_file="lines.csv"),
        ],
        variables={"prices": [Decimal("0.1"), Decimal("0.2")], "total": 0},
    ).start()
    assert [result.variables[name] for name in ("total", "indices", "names", "loop_outputs")] == [
        Decimal("0.3"),
        [0, 1],
        ["Ada", "Bo"],
        ["a,b", "c"],
    ]


def test_parallel_items_really_overlap():
    together = threading.Barrier(3, timeout=20)
    meet = lambda ctx: (together.wait(), ctx.variables["item"])[1]  # noqa: E731
    assert AgentFlow([loop(meet, over=range(3), parallel=True, max_workers=3)]).start().output == [0, 1, 2]


@pytest.mark.parametrize(
    ("policy", "status", "reached"),
    [("partial_ok", "completed", 1), ("fail_all", "failed", 1), ("fail_fast", "failed", 0)],
)
@pytest.mark.long
def test_parallel_failure_policies(policy, status, reached):
    later = []
    branches = [
        says("a"),
        lambda ctx: 1 / 0,
        [lambda ctx: time.sleep(1.5), lambda ctx: later.append(1) or "c"],
    ]
    result = AgentFlow([parallel(branches, on_failure=policy)]).start()
    assert (result.status, len(later)) == (status, reached)
    if policy == "partial_ok":
        assert (result.variables["parallel_outputs"], result.output) == (["a", None, "c"], "a\n---\nc")


@pytest.mark.parametrize(
    ("decision", "output"),
    [("I Approve.", "yes"), ("disapproved", "other"), ("needs c++", "code"), ("not approve", "no")],
)
def test_route(decision, output):
    routes = {
        "approve": [says("yes")],
        "not approve": says("no"),
        "c++": says("code"),
        "default": [says("other")],
    }
    assert AgentFlow([says(decision), route(routes)]).start().output == output


def test_when():
    conditions = [
        "{{score}} > 80",
        "{{state}} == approved",
        "err in {{log}}",
        "{{state}} contains x and {{score}} > 1",
        lambda ctx: False,
    ]
    steps = [
        when(condition, [lambda ctx, n=n: [*ctx.previous_result, n]])
        for n, condition in enumerate(conditions)
    ]
    variables = {"score": 90, "state": "approved", "log": "An ERRor' or true"}
    assert AgentFlow([says([]), *steps], variables=variables).start().output == [0, 1, 2]


def test_a_discussion_with_a_condition_and_one_with_a_selector(model):
    model.script(lambda request: f"{request.system}{request.number}")
    a, b = Agent(name="A", instructions="a"), Agent(name="B", instructions="b")
    result = AgentFlow([Discussion([a, b], until=lambda ctx: ctx.previous_result == "a3")]).start("Topic")
    assert (result.output, result.stop_reason, len(result.variables["discussion_transcript"])) == (
        "a3",
        "passed",
        3,
    )
    select = lambda ctx: a if len(ctx.variables["discussion_transcript"]) == 3 else "B"  # noqa: E731
    result = AgentFlow([Discussion([a, b], rounds=2, select=select)]).start("Topic")
    assert [turn["text"] for turn in result.variables["discussion_transcript"]] == ["b4", "b5", "b6", "a7"]
    assert model.requests[4].messages[-1]["role"] == "user"


def test_an_exception_shows_the_users_traceback_and_the_same_id_goes_on_after_a_fix():
    broken, calls = True, []

    def divide(ctx):
        return 1 / (not broken)

    flow = AgentFlow([calls.append, divide])
    error = flow.start(run_id="r").error
    assert error.step == "divide"
    assert "ZeroDivisionError" in error.message
    assert "return 1 / (not broken)" in error.message
    assert "rondel/_python" not in error.message
    broken = False
    assert (flow.start(run_id="r").output, flow.start(run_id="r").output, len(calls)) == (1, 1, 1)
    with pytest.raises(InputError, match="the step `lambda` was added"):
        AgentFlow([calls.append, divide, says(1)]).start(run_id="r")


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass(frozen=True)
class Line:
    price: Decimal
    colour: Colour


class Order(BaseModel):
    lines: list[Line]
    due: date


def test_values_come_back_as_they_went_in(model):
    model.script(echo)
    value = {
        "order": Order(lines=[Line(Decimal("1.10"), Colour.RED)], due=date(2026, 1, 2)),
        "times": (
            datetime(2026, 1, 2, tzinfo=UTC),
            datetime(2026, 7, 1, tzinfo=ZoneInfo("Europe/Paris")),
            timedelta(days=1),
        ),
        "rest": [{1: {"a"}}, b"\xff", Path("a/b"), float("inf"), 10**30],
    }
    steps = [
        lambda ctx: StepResult(ctx.variables["given"], variables={"copy": ctx.variables["given"]}),
        lambda ctx: ctx.previous_result,
    ]
    result = AgentFlow(
        [*steps, Task(action="{{copy.order}} {{previous_output.none}}")], variables={"given": value}
    ).start()
    assert repr(result.variables["copy"]) == repr(result.steps[1].output) == repr(value)
    assert result.output == '{"lines": [{"price": "1.10", "colour": "red"}], "due": "2026-01-02"} '


def test_a_variable_that_cannot_be_stored_is_refused_by_name():
    with pytest.raises(InputError, match="`lock`"):
        AgentFlow([says(1)], variables={"lock": threading.Lock()}).start()
    error = AgentFlow([lambda ctx: StepResult(variables={"handle": object()})]).start().error
    assert (error.code, "`handle`" in error.message) == ("UNSTORABLE_VALUE", True)


def test_typed_replies_are_repaired_by_the_models_own_rules(model):
    model.script({"lines": [], "due": "soon"}, {"lines": [], "due": "2026-01-02"})
    result = AgentFlow([Agent(output_type=Order), lambda ctx: ctx.previous_result.due]).start("Order")
    assert (result.output, "due" in model.requests[1].prompt) == (date(2026, 1, 2), True)


def test_inside_a_running_event_loop_and_in_the_background(model):
    async def on_which_loop(ctx):
        return id(asyncio.get_running_loop())

    async def main():
        flow = AgentFlow([on_which_loop])
        return id(asyncio.get_running_loop()), (await flow.astart()).output, flow.start().status

    ours, theirs, status = asyncio.run(main())
    assert (theirs, status) == (ours, "completed")
    model.script(Reply("later", hold=(release := threading.Event())))
    run = AgentFlow([Agent()]).submit("x")
    model.wait_for(1)
    assert run.status().status == "running"
    release.set()
    assert run.result().output == "later"


@pytest.mark.long
def test_a_step_that_blocks_past_the_heartbeat_timeout_runs_once():
    calls = []
    assert (
        AgentFlow([lambda ctx: (calls.append(1), time.sleep(sized(24, 61)), "done")[-1]]).start().output
        == "done"
    )
    assert calls == [1]
