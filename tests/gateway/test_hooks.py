"""A function's calls of models are metered with no change to its clients, or else they flag the bill."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import openai
import pytest
import requests

import rondel
from rondel import Agent, AgentFlow
from rondel.testing import Reply, ScriptedModel, crash_at

pytestmark = pytest.mark.usefixtures("engine")
HELLO = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "gpt-4o-mini", "messages": HELLO}
CLAUDE = {"model": "claude-sonnet-5-5", "max_tokens": 50, "messages": HELLO}


@pytest.fixture(autouse=True)
def _numbered(model):
    model.script(lambda request: f"reply {request.number}")


def ask(**client):
    return openai.OpenAI(**client).chat.completions.create(**CHAT).choices[0].message.content


def streamed():
    return "".join(
        each.choices[0].delta.content or ""
        for each in openai.OpenAI().chat.completions.create(**CHAT, stream=True)
    )


async def awaited():
    return (await openai.AsyncOpenAI().responses.create(model="gpt-6-luna", input="Hello")).output_text


def claude():
    return anthropic.Anthropic().messages.create(**CLAUDE).content[0].text


async def claude_streamed():
    async with anthropic.AsyncAnthropic().messages.stream(**CLAUDE) as stream:
        return await stream.get_final_text()


def with_requests():
    url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
    return requests.post(url, json=CHAT, timeout=60).json()["choices"][0]["message"]["content"]


def in_a_pool():
    with ThreadPoolExecutor() as pool:
        return pool.submit(ask).result()


def every_way():
    ways = (ask, streamed, awaited, claude, claude_streamed, with_requests, in_a_pool)
    return [asyncio.run(way()) if asyncio.iscoroutinefunction(way) else way() for way in ways]


def as_a_step(function, **budget):
    return AgentFlow([lambda ctx: function()], budget=budget).start()


def as_durable(function, **budget):
    return rondel.durable(budget=budget)(function).start()


@pytest.mark.parametrize("run_of", [as_a_step, as_durable])
def test_each_client_is_billed_as_the_endpoint_counted_and_is_replayed_after_a_crash(run_of, model, reader):
    with crash_at(7):
        run = run_of(every_way)
    assert run.output == [f"reply {number}" for number in range(1, 8)]
    assert (run.program.replayed_calls, run.cost.may_be_incomplete) == (7, False)
    assert [(call.input_tokens, call.output_tokens) for call in reader.cost(run.id).calls] == [
        (request.usage["prompt_tokens"], request.usage["completion_tokens"]) for request in model.requests
    ]
    assert run.cost.usd > 0


@pytest.mark.parametrize("is_in_environment", [False, True])
@pytest.mark.parametrize("library", ["httpx2", "httpx2, awaited", "requests"])
def test_a_proxy_that_is_set_on_the_client_is_not_gone_around(library, is_in_environment, model, monkeypatch):
    url = f"{model.url}/chat/completions"

    async def awaited_post():
        async with httpx2.AsyncClient(proxy=address) as client:
            return await client.post(url, json=CHAT)

    post = {
        "httpx2": lambda: httpx2.post(url, json=CHAT, proxy=address),
        "httpx2, awaited": lambda: asyncio.run(awaited_post()),
        "requests": lambda: requests.post(url, json=CHAT, proxies={"http": address}, timeout=60),
    }[library]
    with ScriptedModel("from the proxy") as proxy:
        address = proxy.url.removesuffix("/v1")
        if is_in_environment:
            monkeypatch.setenv("https_proxy", address)
        run = as_a_step(lambda: post().status_code)
    assert run.status == "completed"
    assert (len(model.requests), run.cost.calls) == ((1, 1) if is_in_environment else (0, 0))
    assert run.cost.may_be_incomplete != is_in_environment


def test_a_budget_stops_a_pool_that_ignores_errors(model):
    def job():
        with ThreadPoolExecutor(3) as pool:
            return [future.exception() for future in [pool.submit(ask) for _ in range(9)]]

    run = as_a_step(job, calls=3)
    assert (run.stop_reason, run.cost.calls, len(model.requests)) == ("budget", 3, 3)


def test_a_tools_calls_are_on_the_agents_bill(model):
    model.script(Reply(tool_calls=[("consult", {})]), "advice", "done")

    def consult() -> str:
        return ask()

    assert Agent("gpt-4o-mini", tools=[consult]).start("Go.").cost.calls == 3


def test_a_client_keeps_its_key_and_its_headers_and_no_store_gets_them(model, tmp_path):
    key = "sk-own-0123456789abcdef"
    model.script("fine", Reply.error(401, f"Incorrect API key: {key}"))
    run = as_durable(lambda: [ask(api_key=key, default_headers={"x-team": "tea"}) for _ in range(2)])
    assert (model.requests[0].headers["authorization"], model.requests[0].headers["x-team"]) == (
        f"Bearer {key}",
        "tea",
    )
    assert "AuthenticationError" in run.error.message
    assert key.encode() not in b"".join(path.read_bytes() for path in tmp_path.glob("rondel.db*"))


def test_a_clients_timeout_holds_and_its_retry_is_the_same_call(model):
    model.script(Reply("slow", delay=1.5), "another")
    run = as_durable(lambda: ask(timeout=1, max_retries=5))
    assert (run.output, len(model.requests)) == ("slow", 1)


def test_outside_a_step_the_hook_does_nothing_even_while_one_runs(model):
    began, may_end = threading.Event(), threading.Event()

    def job():
        began.set()
        return may_end.wait(60)

    run = rondel.durable(job).submit()
    began.wait(60)
    assert ask() == "reply 1"
    may_end.set()
    cost = run.result().cost
    assert (cost.calls, cost.may_be_incomplete) == (0, False)


def test_a_mock_transport_is_left_alone(model):
    answer = {"choices": [{"index": 0, "message": {"role": "assistant", "content": "mocked"}}]}
    mock = httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json=answer)))
    assert (as_durable(lambda: ask(http_client=mock)).output, model.requests) == ("mocked", [])


def in_a_bare_thread():
    (thread := threading.Thread(target=ask)).start()
    thread.join()


def with_urllib():
    url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
    urllib.request.urlopen(url, json.dumps(CHAT).encode()).close()


def at_an_unknown_address():
    with ScriptedModel("elsewhere") as other:
        assert ask(base_url=other.url) == "elsewhere"


def on_an_unpriced_route():
    httpx2.post(f"{os.environ['OPENAI_BASE_URL']}/images/generations", json={"model": "any"})


def in_a_program():
    subprocess.run([sys.executable, "-c", ""], check=True)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (in_a_bare_thread, "a thread with no context"),
        (with_urllib, "with http.client"),
        (at_an_unknown_address, "[providers.NAME]"),
        (on_an_unpriced_route, "/v1/images/generations"),
        (in_a_program, "in its environment"),
        (lambda: os.system("true"), "in its environment"),
    ],
)
def test_what_cannot_be_metered_flags_the_bill_and_says_why(function, reason):
    run = as_a_step(function)
    assert (run.status, run.cost.calls, run.cost.may_be_incomplete) == ("completed", 0, True)
    assert [reason in warning for warning in run.warnings] == [True]


def test_what_costs_nothing_does_not_flag_the_bill(model):
    def job():
        httpx2.post(f"{model.url}/traces/ingest", json={})
        httpx2.get(f"{model.url}/models")
        subprocess.run([sys.executable, "-c", ""], check=True, env={})

    run = as_a_step(job)
    assert (run.status, run.cost.may_be_incomplete, run.warnings) == ("completed", False, [])
