"""The public API as a caller would write it. Only the type checker reads this."""

from decimal import Decimal
from typing import assert_type

from rondel import (
    Agent,
    AgentFlow,
    AgentLoopMiddleware,
    AgentResponse,
    AsyncClient,
    ChatClient,
    Client,
    CompletionMarkerLoopEvaluator,
    Discussion,
    LoopAgent,
    StepResult,
    Task,
    WorkflowContext,
    create_harness_agent,
    function,
    loop,
    parallel,
    repeat,
    route,
    todos_remaining,
    tool,
    when,
)
from rondel.testing import Reply, ScriptedModel


def draft(ctx: WorkflowContext) -> StepResult:
    return StepResult(output=ctx.previous_result, variables={"n": 1})


@tool(approval_mode="always_require")
def pay(amount: int) -> str:
    return str(amount)


@function
def double(n: int) -> int:
    return n * 2


def flows() -> None:
    writer = Agent(name="Writer", instructions="Write.", tools=[pay, double])
    flow = AgentFlow(
        steps=[
            repeat([writer, draft], until=lambda ctx: "DONE" in ctx.previous_result, max_iterations=3),
            loop(draft, over=[1, 2], parallel=True),
            parallel([draft, Task("t", action="Say {{n}}", guardrails=lambda result: (True, ""))]),
            route({"yes": [draft], "default": writer}),
            when("{{n}} > 1", [draft]),
            Discussion([writer, writer], rounds=2),
        ]
    )
    assert_type(flow.start("input", run_id="a").cost.usd, Decimal | None)
    assert_type(flow.submit().result().turns, int)
    assert_type(pay(1), str)
    assert_type(double(1), int)


async def agents() -> None:
    agent = Agent(
        client=ChatClient("gpt-4o-mini"),
        middleware=[AgentLoopMiddleware.with_judge("judge", criteria=["Short"])],
    )
    response = await agent.run("Hello", session=agent.create_session())
    assert_type(response, AgentResponse)
    await agent.run([each.to_function_approval_response(True) for each in response.user_input_requests])
    async for update in LoopAgent(Agent(), CompletionMarkerLoopEvaluator("DONE")).run("Hello", stream=True):
        assert_type(update.text, str)
    create_harness_agent(client="gpt-4o-mini", loop_should_continue=todos_remaining())
    async with AsyncClient() as client:
        assert_type((await client.run("flow.yaml", variables={"a": 1})).turns, int)


def clients() -> None:
    with ScriptedModel("text", Reply.error(500)) as model, Client(worker=True, env=model.env) as client:
        assert_type(client.start("flow.yaml", id="a").transcript()[0].text, str)
