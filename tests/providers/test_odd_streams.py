"""Streams as providers really send them."""

import json
from decimal import Decimal

import openai
import pytest
from providers.stand_in import MODELS

import rondel
from rondel import Client
from rondel.testing import Reply

COUNT = {"prompt_tokens": 100, "completion_tokens": 20}
CALLED = []


@rondel.function
def note_down(word: str) -> str:
    """Write a word down."""
    CALLED.append(word)
    return "noted"


@pytest.fixture
def ask(model, config):
    """Runs one prompt on a server that refuses nothing."""

    def run(*replies, protocol="chat", **step):
        CALLED.clear()
        model.script(*replies)
        config(f'[providers.openai]\nprotocol = "{protocol}"\n')
        with Client() as client:
            return client.run(
                {"model": MODELS["responses"].partition("/")[2], "steps": [{"prompt": "Hello", **step}]}
            )

    return run


def stream(*events, left_open=False):
    text = "".join(f"data: {each if isinstance(each, str) else json.dumps(each)}\n\n" for each in events)
    length = {"content-length": str(len(text) + 99)} if left_open else {}
    return Reply(body=text, headers={"content-type": "text/event-stream", **length})


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def calling(*pieces):
    chunks = (
        delta(tool_calls=[{"index": 0, "id": call_id, "function": {"name": name, "arguments": arguments}}])
        for call_id, name, arguments in pieces
    )
    return stream(*chunks, delta("tool_calls") | {"usage": COUNT}, "[DONE]")


@pytest.mark.parametrize(
    ("text", "reason", "code"),
    [
        ("Half a", "model_length", "REPLY_CUT"),
        ("Half a", "network_error", "REPLY_INCOMPLETE"),
        ("Half a", "insufficient_system_resource", "REPLY_INCOMPLETE"),
        ("Half a", "content_filter: RECITATION", "REPLY_FILTERED"),
        ("", "content_filter: RECITATION", "REPLY_FILTERED"),
    ],
)
def test_only_a_reason_that_means_whole_gives_a_draft(ask, text, reason, code):
    run = ask(Reply(text, finish_reason=reason, usage=COUNT), retries=0)
    assert (run.error.code, run.output) == (code, None)
    assert (run.cost.calls, run.cost.output_tokens) == (1, 20)


def ending_with(protocol, *reasons):
    """A reply that states each of the reasons in turn."""
    usage = {"input_tokens": 100, "output_tokens": 20}
    if protocol == "chat":
        return stream(
            delta(content="Half a"), *map(delta, reasons), {"choices": [], "usage": COUNT}, "[DONE]"
        )
    if protocol == "messages":
        start = {"type": "message_start", "message": {"content": [{"type": "text", "text": "Half a"}]}}
        ends = ({"type": "message_delta", "delta": {"stop_reason": each}, "usage": usage} for each in reasons)
        return stream(start, *ends, {"type": "message_stop"})
    finals = (
        {"type": "response.completed", "response": {"usage": usage}}
        if each == "completed"
        else {
            "type": "response.incomplete",
            "response": {"incomplete_details": {"reason": each}, "usage": usage},
        }
        for each in reasons
    )
    return stream({"type": "response.output_text.delta", "delta": "Half a"}, *finals)


@pytest.mark.parametrize(
    ("protocol", "reasons", "code"),
    [
        ("chat", "content_filter stop", "REPLY_FILTERED"),
        ("chat", "error stop", "REPLY_INCOMPLETE"),
        ("chat", "abort stop", "REPLY_INCOMPLETE"),
        ("chat", "content_filter length", "REPLY_FILTERED"),
        ("responses", "content_filter completed", "REPLY_FILTERED"),
        ("messages", "refusal end_turn", "REPLY_REFUSED"),
        ("messages", "model_context_window_exceeded end_turn", "REPLY_CUT"),
    ],
)
def test_a_later_reason_does_not_undo_a_bad_ending(ask, protocol, reasons, code):
    run = ask(ending_with(protocol, *reasons.split()), protocol=protocol, retries=0, max_tokens=20)
    assert (run.status, run.output) == ("failed", None)
    assert (run.error.code, run.cost.calls, run.cost.output_tokens) == (code, 1, 20)


def test_a_makers_own_bad_reason_counts_and_the_word_null_does_not(ask):
    choice = {"delta": {"content": "Half a"}, "finish_reason": "stop", "native_finish_reason": "SAFETY"}
    assert ask(stream({"choices": [choice], "usage": COUNT}, "[DONE]")).error.code == "REPLY_FILTERED"
    assert ask(ending_with("chat", "null", "stop")).output == "Half a"


def test_the_gateway_keeps_no_broken_reply_for_replay_and_notes_a_filtered_one(model, engine, reader):
    def program():
        with openai.OpenAI(**rondel.endpoint()) as own:
            messages = [{"role": "user", "content": "Hello"}]
            return len(list(own.chat.completions.create(model="gpt-4o-mini", messages=messages, stream=True)))

    model.script(ending_with("chat", "error", "stop"), ending_with("chat", "content_filter", "stop"))
    rondel.durable(program).start(run_id="own")  # The program's client asks again after the broken reply.
    assert [turn.note for turn in reader.transcript("own")] == ["filtered"]
    assert len(model.requests) == 2


@pytest.mark.parametrize(
    "reply",
    [
        stream(delta(content="whole"), {"choices": [], "usage": COUNT}, "[DONE]"),
        stream(delta("stop", content="whole"), {"choices": [], "usage": COUNT}, "[DONE]", left_open=True),
        stream(delta("stop", content="whole") | {"x_groq": {"usage": COUNT}}, "[DONE]"),
        stream(
            {"choices": [{"delta": {"content": "whole"}, "finish_reason": "stop", "usage": COUNT}]}, "[DONE]"
        ),
        Reply("The total is wrong.</think>whole", usage=COUNT),
    ],
    ids=["no reason", "left open", "Groq's count", "count in the choice", "no opening tag"],
)
def test_a_whole_reply_is_taken_with_its_count(ask, reply):
    run = ask(reply)
    assert run.output == "whole"
    assert (run.cost.calls, run.cost.input_tokens, run.cost.output_tokens) == (1, 100, 20)


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        ([(None, "note_down", '{"word": "a"}'), (None, "note_down", '{"word": "b"}')], ["a", "b"]),
        ([("x", "note_down", '{"word": "a"}'), ("x", "note_down", '{"word": "b"}')], ["a", "b"]),
        ([("x", "note_down", '{"wor'), ("y", None, 'd": "'), ("z", None, 'a"}')], ["a"]),
    ],
    ids=["no id", "one id", "an id for each piece"],
)
def test_each_tool_call_runs_once(ask, model, pieces, words):
    assert ask(calling(*pieces), "done", tools=["note_down"]).output == "done"
    assert sorted(CALLED) == words
    assert len({call["id"] for call in model.requests[1].messages[1]["tool_calls"]}) == len(words)


def test_openrouters_reasoning_goes_back_whole(ask, model):
    halves = [
        {"type": "reasoning.text", "index": 0, "text": "Hm, "},
        {"type": "reasoning.text", "index": 0, "text": "yes.", "signature": "s"},
    ]
    ask(
        Reply(tool_calls=[("note_down", {"word": "a"})], delta={"reasoning_details": halves}),
        "done",
        tools=["note_down"],
    )
    assert model.requests[1].body["messages"][1]["reasoning_details"] == [halves[1] | {"text": "Hm, yes."}]


def test_tool_calls_that_cannot_be_read_are_still_billed(ask):
    choice = {"message": {"tool_calls": "note_down(a)"}, "finish_reason": "tool_calls"}
    run = ask(Reply(body={"choices": [choice], "usage": COUNT}), tools=["note_down"])
    assert (run.status, run.cost.calls, run.cost.usd) == ("failed", 1, Decimal("0.00002"))


@pytest.mark.parametrize(
    "said",
    [
        "json mode cannot be combined with tool/function calling",
        "Function calling with a response mime type: 'application/json' is unsupported",
    ],
    ids=["Groq", "Gemini"],
)
def test_a_schema_with_tools_is_adapted(ask, said):
    def answer(request):
        return Reply.error(400, said) if {"tools", "response_format"} <= request.body.keys() else {"n": 1}

    assert ask(answer, tools=["note_down"], schema={"n": "integer"}).output == {"n": 1}


def test_a_limit_that_a_budget_added_is_lowered_to_fit_a_small_context(model, rondel_env):
    def answer(request):
        wanted = request.body["max_tokens"]
        said = f"This model's maximum context length is 8192 tokens. However, you requested {wanted} output tokens."
        return Reply.error(400, said) if wanted > 8190 else "fine"

    model.script(answer)
    with Client() as client:
        assert client.run({"steps": [{"prompt": "Hello"}]}, max_usd=5).output == "fine"
    assert len(model.requests) == 2


def test_on_responses_the_value_is_the_final_answer(ask):
    def message(phase, text):
        return {"type": "message", "phase": phase, "content": [{"type": "output_text", "text": text}]}

    output = [message("commentary", "Let me see."), message("final_answer", "42")]
    response = {"output": output, "usage": {"input_tokens": 5, "output_tokens": 5}}
    assert (
        ask(stream({"type": "response.completed", "response": response}), protocol="responses").output == "42"
    )


def test_on_messages_the_last_count_holds_and_cached_tokens_are_added_in(ask):
    usage = {"input_tokens": 3, "cache_read_input_tokens": 900, "output_tokens": 1}
    reply = stream(
        {
            "type": "message_start",
            "message": {"content": [{"type": "text", "text": "whole"}], "usage": usage},
        },
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"input_tokens": 4, "output_tokens": 20},
        },
        {"type": "message_stop"},
    )
    run = ask(reply, protocol="messages")
    assert (run.cost.input_tokens, run.cost.output_tokens) == (904, 20)


@pytest.mark.parametrize(
    ("protocol", "begun"),
    [
        ("chat", delta(content="Half a")),
        ("responses", {"type": "response.output_text.delta", "delta": "Half a"}),
        ("messages", {"type": "message_start", "message": {"content": [{"type": "text", "text": "Half a"}]}}),
    ],
)
def test_an_error_event_after_some_text_is_a_failed_attempt(ask, protocol, begun):
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    run = ask(stream(begun, error), protocol=protocol, retries=0)
    assert (run.error.code, run.output, run.cost.unconfirmed_calls) == ("PROVIDER_UNAVAILABLE", None, 1)
