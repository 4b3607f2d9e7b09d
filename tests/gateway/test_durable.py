"""`@rondel.durable`, `rondel.endpoint()`, and runs that are started inside a step."""

import asyncio
import base64
import contextvars
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import anthropic
import httpx2
import openai
import pytest
from PIL import Image

import rondel
from rondel import Agent, AgentFlow
from rondel.testing import Reply

pytestmark = pytest.mark.usefixtures("engine")
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(autouse=True)
def _numbered(model):
    model.script(lambda request: f"reply {request.number}")


def ask(prompt="Hello", client=None, **more):
    client = client or openai.OpenAI(**rondel.endpoint())
    messages = [{"role": "user", "content": prompt}]
    return (
        client.chat.completions.create(model="gpt-4o-mini", messages=messages, **more)
        .choices[0]
        .message.content
    )


def run_of(function, **budget):
    return rondel.durable(budget=budget)(function).start()


def test_a_function_goes_on_with_its_calls_and_its_marked_functions_replayed(model):
    broken, effects = True, []

    @rondel.function
    def publish(text, client):
        effects.append((text, rondel.idempotency_key()))
        return Decimal(len(text)), ask(client=client)

    @rondel.durable
    def job(topic, rounds):
        client = openai.OpenAI(**rondel.endpoint())
        drafts = []
        for number in range(rounds):
            assert not (broken and number == 2)
            drafts.append(publish(ask(topic, client), client))
        return drafts

    assert job.start("tea", rounds=3, run_id="j").error.code == "FUNCTION_FAILED"
    broken = False
    run = job.start("tea", rounds=3, run_id="j")
    assert run.output == [(Decimal(7), f"reply {number}") for number in (2, 4, 6)]
    assert [text for text, _ in effects] == ["reply 1", "reply 3", "reply 5"]
    assert len({key for _, key in effects}) == 3
    assert (len(model.requests), run.program.difference) == (6, None)


def test_an_async_function_on_messages_and_a_plain_call(model):
    @rondel.durable(budget={"usd": 1})
    async def job():
        client = anthropic.AsyncAnthropic(**rondel.endpoint("messages"))
        reply = await client.messages.create(
            model="claude-sonnet-5-5", max_tokens=50, messages=HELLO, extra_headers={"anthropic-beta": "x"}
        )
        return reply.content[0].text

    assert asyncio.run(job()) == "reply 1"
    assert (model.requests[0].protocol, model.requests[0].headers["anthropic-beta"]) == ("messages", "x")


def test_a_key_works_for_its_step_alone(model):
    access = run_of(lambda: rondel.endpoint()).output
    assert access["base_url"].startswith("http://127.0.0.1:")
    with pytest.raises(openai.AuthenticationError):
        ask(client=openai.OpenAI(**access))
    with pytest.raises(rondel.InputError, match="only inside"):
        rondel.endpoint()
    assert model.requests == []


def test_a_budget_stops_a_function_that_swallows_the_refusal(model):
    def job():
        try:
            while True:
                ask()
        except openai.BadRequestError:
            return "all done"

    run = run_of(job, calls=2)
    assert (run.stop_reason, run.output, len(model.requests)) == ("budget", None, 2)


def test_a_reply_that_the_budget_cut_is_not_given_or_replayed(model):
    model.script(Reply("half", finish_reason="length"))
    given = []
    assert (run_of(lambda: given.append(ask()), usd=0.001).stop_reason, given) == ("budget", [])


def test_an_sdks_retry_is_the_same_call(model):
    model.script(Reply.error(500, retry_after=0.01), Reply("slow", delay=1.2), "another")
    run = run_of(lambda: ask(client=openai.OpenAI(**rondel.endpoint(), timeout=0.8, max_retries=4)))
    assert (run.output, len(model.requests), run.program.calls) == ("slow", 2, 1)


def test_a_providers_error_reaches_the_program_without_its_key(model):
    model.script(Reply.error(401, "Incorrect API key: scripted-model-key"))
    run = run_of(lambda: ask())
    assert "AuthenticationError" in run.error.message
    assert "scripted-model-key" not in run.error.message
    assert (run.cost.usd, run.cost.calls) == (0, 1)


def test_a_stream_is_not_held_back_and_one_that_breaks_raises(model):
    model.script(
        Reply("first half, second half", hold=(seen := threading.Event())), Reply("whole", breaks="midway")
    )

    def job():
        client = openai.OpenAI(**rondel.endpoint())
        for _ in range(2):
            for chunk in client.chat.completions.create(model="gpt-4o-mini", messages=HELLO, stream=True):
                assert chunk.choices
                seen.set()

    run = run_of(job)
    assert "APIError" in run.error.message
    assert (run.turns, run.cost.unconfirmed_calls) == (1, 1)
    assert run.cost.usd > 0


def test_embeddings_are_priced(model):
    vector = {"object": "embedding", "index": 0, "embedding": [0.5]}
    model.script(Reply(body={"data": [vector], "usage": {"prompt_tokens": 1000, "total_tokens": 1000}}))

    def job():
        return (
            openai.OpenAI(**rondel.endpoint())
            .embeddings.create(model="text-embedding-3-small", input=["tea"])
            .data[0]
            .embedding
        )

    run = run_of(job, usd=1)
    assert (run.output, run.cost.usd) == ([0.5], Decimal("0.00002"))
    assert model.requests[0].body.keys() == {"model", "input", "encoding_format"}


def test_what_cannot_be_priced_or_bounded_is_refused(model):
    def job():
        access = rondel.endpoint()
        headers = {"authorization": f"Bearer {access['api_key']}"}
        with httpx2.Client(base_url=access["base_url"], headers=headers, trust_env=False) as http:
            answers = [
                http.post("/images/generations", json={"model": "any"}),
                http.post("/chat/completions", content=b"not JSON"),
                http.get("/responses", headers={"connection": "upgrade", "upgrade": "websocket"}),
            ]
        return [(each.status_code, each.headers["x-should-retry"]) for each in answers]

    def searching():
        openai.OpenAI(**rondel.endpoint()).responses.create(
            model="gpt-6-luna", input="News?", tools=[{"type": "web_search"}]
        )

    assert run_of(job).output == [(400, "false"), (400, "false"), (426, "false")]
    assert run_of(searching, usd=1).error.code == "UNBOUNDED_REQUEST"
    assert model.requests == []


def test_a_request_is_reserved_by_its_pixels_its_copies_and_the_conversation_that_it_names(model):
    Image.effect_noise((1000, 1000), 50).save(file := io.BytesIO(), "PNG")
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    assert run_of(lambda: ask([image], max_tokens=100), tokens=40_000).stop_reason == "finished"
    run_of(lambda: ask(n=10, max_tokens=1000), tokens=5000)
    assert 400 < model.requests[1].body["max_tokens"] < 500

    def chained():
        client = openai.OpenAI(**rondel.endpoint())
        first = client.responses.create(model="gpt-6-luna", input="Hello")
        client.responses.create(model="gpt-6-luna", input="More", previous_response_id=first.id)

    model.script(Reply("long", usage={"prompt_tokens": 10, "completion_tokens": 3000}))
    assert (run_of(chained, tokens=6100).stop_reason, len(model.requests)) == ("budget", 3)


@pytest.mark.both_stores
def test_an_agent_inside_a_step_is_a_run_on_its_parents_bill_that_is_not_paid_twice(model, reader):
    broken = True

    def consult(ctx):
        answers = [Agent("gpt-4o-mini").start("Advise.").text for _ in range(2)]
        assert not broken
        return answers

    flow = AgentFlow([consult, lambda ctx: [*ctx.previous_result, ask()]])
    flow.start(run_id="parent", tags={"customer": "a"})
    broken = False
    run = flow.start(run_id="parent")
    assert run.output == ["reply 1", "reply 2", "reply 3"]
    children = [each for each in reader.runs() if each.parent == "parent"]
    assert [(child.cost.calls, child.tags) for child in children] == [(1, {"customer": "a"})] * 2
    assert (run.cost.calls, reader.cost(None).total_calls, len(model.requests)) == (3, 3, 3)
    assert [group.calls for group in reader.cost(None, by="run").groups] == [1, 1, 1]


def test_a_child_that_its_parents_budget_cuts_short_is_no_success(model):
    looping = Agent("gpt-4o-mini", middleware=[rondel.AgentLoopMiddleware(lambda: True, 5)])
    inner = AgentFlow([lambda ctx: looping.start("Go.").text])
    run = AgentFlow([lambda ctx: inner.start().output, lambda ctx: "later"], budget={"calls": 3}).start()
    assert (run.stop_reason, run.output, len(model.requests)) == ("budget", None, 3)


def test_an_agent_is_a_tool_of_another_and_is_cancelled_with_it(model, reader):
    model.script(Reply(tool_calls=[("helper", {"task": "Look."})]), Reply("held", hold=threading.Event()))
    run = AgentFlow([Agent(tools=[Agent(name="helper").as_tool()])]).submit("Go.")
    model.wait_for(2)
    run.cancel()
    assert model.requests[1].closed.wait(20)
    assert [each.status for each in reader.runs()] == ["cancelled"] * 2


def test_a_fork_reuses_the_turns_of_its_agents_and_no_blank_is_taken_for_a_reply(model, client):
    got = []

    @rondel.durable(budget={"calls": 2})
    def job():
        for prompt in "aabc":
            got.append(Agent(llm="gpt-4o-mini").start(prompt).text)
        return got[-4:]

    assert job.start(run_id="cut").stop_reason == "budget"
    assert got == ["reply 1", "reply 2"]
    assert client.get("cut").fork(max_calls=2).result().output == [f"reply {n}" for n in (1, 2, 3, 4)]
    assert len(model.requests) == 4


def test_an_agent_in_a_pool_joins_the_bill_and_one_in_a_bare_thread_flags_it(model):
    def ask():
        return Agent(llm="gpt-4o-mini").start("Hello").text

    @rondel.durable
    def job():
        (thread := threading.Thread(target=ask)).start()
        thread.join()
        with ThreadPoolExecutor() as pool:
            return [pool.submit(contextvars.copy_context().run, ask).result(), pool.submit(ask).result()]

    with pytest.warns(UserWarning, match="NOT on that function's bill") as warned:
        cost = job.start().cost
    assert (cost.calls, cost.may_be_incomplete) == (2, True)
    assert len(warned) == 1
