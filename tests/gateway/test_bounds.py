"""A budget holds for a turn and for a program's request alike, and the program sees what it would without Rondel."""

import json
import threading
from decimal import Decimal

import anthropic
import openai
import pytest

import rondel
from rondel import Agent, Client
from rondel.testing import Reply
from rondel_activities.protocols import stream
from support import flow

pytestmark = pytest.mark.usefixtures("engine")
HELLO = [{"role": "user", "content": "Hello"}]


def run_of(function, **budget):
    return rondel.durable(budget=budget)(function).start()


def program(**options):
    return openai.OpenAI(**rondel.endpoint(), max_retries=0, **options)


def at_its_limit(request):
    written = int(float(request.body.get("n", 1))) * request.body["max_tokens"]
    return Reply("long", usage={"prompt_tokens": 5, "completion_tokens": written})


@pytest.mark.parametrize("copies", [8.0, "8"])
def test_every_way_to_ask_for_eight_replies_reserves_eight(model, copies):
    model.script(at_its_limit)

    def ask():
        program().chat.completions.create(model="gpt-4o-mini", messages=HELLO, n=copies, max_tokens=5000)

    assert Decimal("0.004") < run_of(ask, usd=0.01).cost.usd <= Decimal("0.01")


@pytest.mark.parametrize(
    "fields",
    [
        {"input": "Hello", "extra_body": {"multi_agent": {"enabled": True}}},
        {"input": [{"id": "msg_1"}]},
        {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}]},
        {"input": [{"type": "additional_tools", "role": "developer", "tools": [{"type": "web_search"}]}]},
    ],
)
def test_a_request_with_no_bound_is_not_sent(model, fields):
    run = run_of(lambda: program().responses.create(model="gpt-6-luna", **fields).id, usd=1)
    assert (run.error.code, model.requests) == ("UNBOUNDED_REQUEST", [])


def test_a_tool_that_the_program_runs_itself_is_admitted(model):
    model.script("ls")
    tools = [{"type": "shell"}, {"type": "computer"}]
    run = run_of(
        lambda: program().responses.create(model="gpt-6-luna", input="Go", tools=tools).output_text, usd=1
    )
    assert run.output == "ls"


def test_a_turns_params_are_held_to_the_same_rule(client, model):
    searching = flow({"prompt": "News?", "params": {"web_search_options": {}}})
    model.script("None.")
    assert (client.run(searching, max_usd=1).error.code, model.requests) == ("UNBOUNDED_REQUEST", [])
    assert client.run(searching, max_calls=1).output == "None."


def test_reasoning_that_no_limit_holds_is_reserved(client, model):
    model.script("Thought.")
    asking = flow({"prompt": "Think", "max_tokens": 100}, model="grok-4")
    assert (client.run(asking, max_usd=0.05).stop_reason, model.requests) == ("budget", [])
    assert client.run(asking, max_usd=10).output == "Thought."


def test_a_model_that_reasons_unasked_gets_room_to(client, model):
    model.script("Done.")
    batch = {
        "for_each": {"over": list(range(20)), "concurrency": 20, "steps": [{"prompt": "Item {{ item }}"}]}
    }
    assert client.run(flow(batch, model="claude-opus-5-5"), max_usd=1).stop_reason == "finished"
    assert min(request.body["max_tokens"] for request in model.requests) >= 8192


def two_choices(*, is_whole):
    def event(index, text, reason):
        choice = {"index": index, "delta": {"content": text}, "finish_reason": reason}
        return f"data: {json.dumps({'id': 'c', 'choices': [choice]})}\n\n"

    count = json.dumps({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 2}})
    end = f"{event(1, 'second', 'stop')}data: {count}\n\ndata: [DONE]\n\n"
    return event(0, "first", "stop"), end if is_whole else ""


@pytest.fixture
def choices_server(monkeypatch):
    """Streams the first of two choices, waits for longer than a token count may take, and then sends the rest."""
    from http.server import BaseHTTPRequestHandler, HTTPServer

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            first, rest = two_choices(is_whole=server.is_whole)
            self.wfile.write(f"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n{first}".encode())
            threading.Event().wait(0.7)
            self.wfile.write(rest.encode())

    monkeypatch.setattr(stream, "_SECONDS_FOR_A_COUNT", 0.1)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("is_whole", "expected"), [(True, ["first", "second"]), (False, "broken")])
def test_a_second_choice_that_is_late_is_waited_for_and_one_that_is_cut_is_an_error(
    model, choices_server, reader, is_whole, expected
):
    def job():
        chunks = program().chat.completions.create(model="gpt-4o-mini", messages=HELLO, n=2, stream=True)
        try:
            return [chunk.choices[0].delta.content for chunk in chunks]
        except openai.APIError:
            return "broken"

    choices_server.is_whole = is_whole
    run = run_of(job)
    assert (run.output, run.turns) == (expected, int(is_whole))
    assert [call.state for call in reader.cost(run.id).calls] == ["answered" if is_whole else "unconfirmed"]


def test_the_project_that_a_program_names_is_the_one_that_pays(model, monkeypatch):
    monkeypatch.setenv("OPENAI_PROJECT_ID", "the-workers")
    model.script("Hi")
    run_of(
        lambda: (
            program(project="the-programs").chat.completions.create(model="gpt-4o-mini", messages=HELLO).id
        )
    )
    assert model.requests[0].headers["openai-project"] == "the-programs"


def test_calls_made_while_the_daily_cap_was_unset_count_when_it_is_set_again(config, model):
    model.script(Reply("Hi", usage={"prompt_tokens": 10, "completion_tokens": 1000}))
    for settings, reason, times in (
        ("daily_usd = 0.003", "finished", 1),
        ("", "finished", 4),
        ("daily_usd = 0.003", "budget", 1),
    ):
        config(f"[budget]\n{settings}\n")
        with Client() as client:
            assert (
                client.run(flow({"repeat": {"times": times, "steps": [{"prompt": "Hi"}]}})).stop_reason
                == reason
            )


def test_an_agent_that_is_named_judge_reports_its_tokens(model):
    model.script(Reply("Hi", usage={"prompt_tokens": 10, "completion_tokens": 7}))
    assert Agent("gpt-4o-mini", name="judge").start("Hello").usage_details["output_token_count"] == 7


def test_a_tools_arguments_are_not_taken_for_a_file(model):
    call = {"type": "tool_use", "id": "t", "name": "open", "input": {"type": "file", "path": "a.py"}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": "pass"}
    messages = [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]

    def job():
        claude = anthropic.Anthropic(**rondel.endpoint("messages"))
        return (
            claude.messages.create(model="claude-sonnet-5-5", max_tokens=50, messages=messages)
            .content[0]
            .text
        )

    model.script("Read.")
    assert run_of(job, usd=1).output == "Read."
