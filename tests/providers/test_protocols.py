"""All that a turn does, on each protocol, against a provider that refuses what its docs say it refuses."""

import threading
from decimal import Decimal

import pytest
from providers.stand_in import MODELS

import rondel
from rondel import Client
from rondel.testing import Reply
from support import eventually, flow

PAGES_READ = []


@rondel.function
def read_page(page: int, lines: int = 10) -> str:
    """What is on a page."""
    PAGES_READ.append(page)
    return f"page {page}"


@pytest.fixture(autouse=True)
def _no_pages_read():
    PAGES_READ.clear()


def thinking(text="", **more):
    return Reply(text, delta={"reasoning_content": "Let me think about it."}, **more)


def test_text_tools_schemas_and_talks_work_and_the_ledger_is_the_providers_bill(
    client, provider, on_protocol
):
    provider.script("said")
    provider.when("Read", thinking("Looking.", tool_calls=[("read_page", {"page": n}) for n in (1, 2)]))
    provider.when("page 2", thinking("Both are short."))
    provider.when("Score", {"score": 7})
    run = client.run(
        on_protocol(
            {
                "id": "read",
                "system": "Be brief.",
                "prompt": "Read.",
                "tools": ["read_page"],
                "thread": "chat",
            },
            {"prompt": "And now, with no tools?", "thread": "chat", "reasoning": "low"},
            {"talk": {"parties": [{"name": "a"}, {"name": "b"}], "max_rounds": 2}},
            {"id": "mark", "prompt": "Score {{ read }}", "schema": {"score": "integer"}, "max_tokens": 50},
            output="[read, mark.score]",
        ),
        "A topic",
        max_usd=5,
    )
    assert provider.refused == []
    assert run.output == ["Both are short.", 7]
    assert sorted(PAGES_READ) == [1, 2]
    assert run.cost.usd == provider.usd
    assert client.get(run.id).transcript()[0].reasoning == "Let me think about it."
    assert "json_schema" in str(provider.requests[-1].body)
    assert "Let me think" in str(provider.requests[1].body), "Reasoning goes back with the tool's result."


@pytest.mark.long
def test_each_kind_of_failed_attempt_is_retried_and_billed_for_what_it_was(client, provider, on_protocol):
    provider.script(
        Reply.error(529, "Overloaded", retry_after=0.01),
        Reply("a whole draft", breaks="quietly"),
        "fine",
    )
    run = client.run(on_protocol({"prompt": "Hello"}))
    assert run.output == "fine"
    assert [call.state for call in client.get(run.id).cost().calls] == ["refused", "unconfirmed", "answered"]


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (Reply("half a dra", finish_reason="length"), "REPLY_CUT"),
        (Reply(tool_calls=[("read_page", '{"page": 1')], finish_reason="length"), "REPLY_CUT"),
        (Reply(delta={"refusal": "I will not."}), "REPLY_REFUSED"),
        (Reply("So far", finish_reason="pause_turn"), "REPLY_INCOMPLETE"),
        (Reply("So far", finish_reason="model_context_window_exceeded"), "REPLY_CUT"),
    ],
    ids=["cut", "cut in a call", "refused", "paused", "full window"],
)
def test_a_reply_that_is_not_whole_is_billed_and_is_no_answer(client, provider, on_protocol, reply, code):
    provider.script(reply)
    run = client.run(on_protocol({"prompt": "Hello", "tools": ["read_page"], "retries": 0}))
    assert (run.error.code, run.output) == (code, None)
    assert PAGES_READ == []
    assert run.cost.usd == provider.usd > 0


def test_text_is_live_and_a_cancel_closes_the_call(provider, on_protocol):
    provider.script(thinking("first half, second half", hold=threading.Event()))
    with Client(worker=True) as client:
        run = client.start(on_protocol({"prompt": "Hello"}))
        live = next(run.follow(types=["text"]))
        run.cancel()
        assert "first half,".startswith(live.data["text"])
        assert provider.requests[0].closed.wait(20)
        eventually(lambda: run.cost().unconfirmed_calls == 1)


@pytest.mark.long
def test_a_silent_stream_shows_in_status_and_is_cut(provider, config, rondel_home, protocol, on_protocol):
    written = (rondel_home / "config.toml").read_text()
    config(written.replace(f'protocol = "{protocol}"', f'protocol = "{protocol}"\nmax_silence = 1.5'))
    provider.script(Reply("never ends", hold=threading.Event()))
    with Client(worker=True) as client:
        run = client.start(on_protocol({"prompt": "Hello", "retries": 0}))
        eventually(lambda: "sent nothing for" in run.status().explanation)
        assert "sent nothing for" in run.result().error.message


def test_arguments_that_are_not_json_leave_a_valid_history(client, provider, on_protocol):
    provider.script(
        thinking(tool_calls=[("read_page", "{page: one}")]),
        Reply(tool_calls=[("read_page", {"page": 1})]),
        "ok",
    )
    run = client.run(on_protocol({"prompt": "Hello", "tools": ["read_page"]}))
    assert provider.refused == []
    assert (run.output, PAGES_READ) == ("ok", [1])
    assert "{page: one}" in provider.requests[1].prompt


def test_a_window_keeps_the_question_and_no_stale_thinking(client, provider, on_protocol):
    calls = [("read_page", {"page": page}) for page in (1, 2, 3)]
    provider.script(thinking("one"), thinking("two"), thinking(tool_calls=calls), thinking("three"), "four")
    ask = {"prompt": "Question {{ iteration }}", "thread": "chat", "window": 4, "tools": ["read_page"]}
    run = client.run(
        on_protocol({"repeat": {"times": 4, "steps": [ask | {"system": "Round {{ iteration }}"}]}})
    )
    assert provider.refused == []
    assert run.output == "four"
    assert "Question 3" in str(provider.requests[3].messages)


def test_a_fork_reuses_turns_whatever_the_protocol_and_goes_on_with_the_conversation(
    client, provider, protocol
):
    provider.script(thinking(tool_calls=[("read_page", {"page": 1})]), thinking("first"), "second")
    ask = {"prompt": "Go on.", "thread": "chat", "tools": ["read_page"]}
    loop = {"repeat": {"until": "iteration == 2", "max_iterations": 1, "steps": [ask]}}
    original = client.run({"model": MODELS[protocol], "steps": [loop]})
    for other in MODELS.keys() - {protocol}:
        fork = client.get(original.id).fork(model=MODELS[other], max_iterations=2).result()
        assert (fork.output, fork.cost.calls) == ("second", 1)
        assert provider.requests[-1].protocol == other
        assert "Let me think" not in str(provider.requests[-1].body)
    assert provider.refused == []
    assert PAGES_READ == [1]


@pytest.mark.parametrize(
    ("model", "wanted", "sent", "warned"),
    [
        ("responses/gpt-6-luna", "none", {"reasoning": {"effort": "none"}}, False),
        ("responses/gpt-4.1", "high", {"reasoning": None}, True),
        ("chat/gpt-6-luna", "high", {"reasoning_effort": "high"}, False),
        ("messages/claude-sonnet-5-5", "none", {"output_config": {"effort": "low"}}, True),
        ("messages/claude-haiku-4-5", "low", {"thinking": {"type": "enabled", "budget_tokens": 2048}}, False),
    ],
)
def test_reasoning_is_one_setting_with_the_nearest_that_a_model_takes(
    client, provider, model, wanted, sent, warned, recwarn
):
    provider.script("fine")
    assert client.run({"model": model, "steps": [{"prompt": "Hello", "reasoning": wanted}]}).output == "fine"
    (request,) = provider.requests
    assert {name: request.body.get(name) for name in sent} == sent
    assert any("does not take `reasoning" in str(each.message) for each in recwarn) == warned


def test_a_budget_leaves_room_to_reason_and_a_limit_that_does_not_is_named(client, provider):
    provider.script("fine")
    ask = {"prompt": "{{ item }}", "model": "messages/claude-haiku-4-5", "reasoning": "high"}
    batch = {"steps": [{"for_each": {"over": list(range(10)), "concurrency": 10, "steps": [ask]}}]}
    assert client.run(batch, max_usd=0.25).stop_reason == "finished"
    assert min(request.body["thinking"]["budget_tokens"] for request in provider.requests) >= 4096
    ask["max_tokens"] = 500
    assert "above 1,024" in client.validate(batch).warnings[0].message


def test_temperature_goes_to_the_models_that_take_it(client, provider):
    provider.script("fine")
    models = ("messages/claude-haiku-4-5", "messages/claude-sonnet-5-5")
    with pytest.warns(UserWarning, match="sonnet-5-5` takes no `temperature`"):
        client.run({"steps": [{"prompt": "Hello", "temperature": 0.3, "model": model} for model in models]})
    assert [request.body.get("temperature") for request in provider.requests] == [0.3, None]


def test_a_tool_on_responses_keeps_its_optional_parameters(client, provider):
    provider.script("fine")
    client.run({"model": MODELS["responses"], "steps": [{"prompt": "Hello", "tools": ["read_page"]}]})
    body = provider.requests[0].body
    assert (body["tools"][0]["strict"], body["tools"][0]["parameters"]["required"]) == (False, ["page"])
    assert body["store"] is False


def test_an_error_that_another_protocol_would_cure_says_so(client, provider):
    run = client.run({"model": "chat/gpt-6-luna", "steps": [{"prompt": "Hello", "tools": ["read_page"]}]})
    assert 'set `protocol = "responses"` under [providers.chat]' in run.error.message
    assert len(provider.requests) == 1


def test_flex_is_half_price_and_its_lack_of_capacity_is_waited_out_at_no_cost(client, provider):
    busy = Reply.error(429, "Flex does not have sufficient resources.", code="resource_unavailable")
    provider.script(busy, "fine")
    step = {"prompt": "Hello", "params": {"service_tier": "flex"}}
    run = client.run({"model": MODELS["responses"], "steps": [step]})
    assert run.output == "fine"
    assert provider.requests[1].body["service_tier"] == "flex"
    assert run.cost.usd == provider.usd * Decimal("0.5")


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
@pytest.mark.long
def test_a_connection_that_breaks_in_mid_reply_is_tried_again(protocol, config, model, request):
    config(f'[providers.openai]\nprotocol = "{protocol}"\n')
    model.script(Reply("The first half, and the second", breaks="midway"), "Whole.")
    run = request.getfixturevalue("client").run(flow({"prompt": "Go", "model": "gpt-6-luna"}))
    assert (run.output, run.cost.unconfirmed_calls) == ("Whole.", 1), run.error
