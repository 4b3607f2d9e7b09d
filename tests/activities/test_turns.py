"""One turn against an endpoint that misbehaves in each known way, and what lands on the bill."""

import threading
from decimal import Decimal

import pytest

from rondel import Client
from rondel.testing import Reply, ScriptedModel
from support import ONE_PROMPT, TAGLINE, echo, eventually, flow, free_port, histories_of

USAGE = {
    "prompt_tokens": 1000,
    "completion_tokens": 500,
    "prompt_tokens_details": {"cached_tokens": 800},
    "completion_tokens_details": {"reasoning_tokens": 200},
}


def ask(**options):
    return flow({"id": "ask", "prompt": "Hello", **options})


def states(client, run):
    return [call.state for call in client.get(run.id).cost().calls]


def test_json_after_reasoning_needs_no_second_call_and_the_reasoning_is_not_sent_on(client, model):
    model.script(
        '<think>maybe {"score": 1}</think>Sure:\n```json\n{"score": 8}\n```', "<think>hm</think>plain", echo
    )
    run = client.run(
        flow(
            {"id": "a", "prompt": "x", "schema": {"score": "integer"}},
            {"id": "b", "prompt": "y"},
            {"prompt": "{{ a }} {{ b }}"},
        )
    )
    assert (run.output, run.turns) == ('{"score": 8} plain', 3)
    assert client.get(run.id).transcript()[1].reasoning == "hm"
    assert '"score"' in model.requests[0].system
    assert model.requests[0].body["response_format"]["json_schema"]["strict"] is True


def test_an_unreadable_reply_is_asked_again_with_the_error(client, model):
    model.script("Yes, but no", '{"score": "8/10"}', '{"score": 8}')
    run = client.run(ask(schema={"score": "integer"}))
    assert (run.output, run.turns, run.cost.calls) == ({"score": 8}, 3, 3)
    assert "'8/10' is not of type 'integer'" in model.requests[2].prompt


def test_after_two_repairs_the_step_fails_with_no_score_and_resume_asks_again(client, model):
    model.script("a draft", "no", "no", "no", '{"score": 10}')
    run = client.run(TAGLINE)
    assert (run.error.code, run.loops[0].scores, run.output, len(model.requests)) == (
        "UNREADABLE_REPLY",
        [None],
        "a draft",
        4,
    )
    assert (client.resume(run.id).stop_reason, len(model.requests)) == ("passed", 5)


def test_text_is_never_read_as_a_template_or_mangled(client, model):
    text = "{{ 7*7 }} {x} $item {% raw %} \x00 \x1b[31m \u2028 😀 %s ?"
    model.script(text + "\ud800", echo)
    run = client.run(flow({"id": "a", "prompt": "{{ input }}"}, {"prompt": "{{ a }}"}), text)
    assert [request.prompt for request in model.requests] == [text, text + "\ufffd"]
    assert run.output == text + "\ufffd"


@pytest.mark.parametrize(
    ("reply", "code", "calls"),
    [
        (Reply(" \n"), "EMPTY_REPLY", 3),
        (Reply("half a dra", finish_reason="length"), "REPLY_CUT", 1),
        (Reply("some", finish_reason="content_filter"), "REPLY_FILTERED", 1),
        (Reply(delta={"refusal": "I will not."}), "REPLY_REFUSED", 1),
    ],
)
def test_a_reply_that_is_no_draft_is_billed_and_named(client, model, reply, code, calls):
    model.script(reply)
    run = client.run(ONE_PROMPT)
    assert (run.error.code, run.output, states(client, run)) == (code, None, ["answered"] * calls)
    assert run.cost.usd > 0


def test_a_cut_at_the_users_own_limit_is_kept_and_marked(client, model):
    model.script("", Reply("half a dra", finish_reason="length"))
    run = client.run(ask(max_tokens=3, params={"seed": 1}))
    assert (run.output, client.get(run.id).transcript()[0].truncated) == ("half a dra", True)
    assert (model.requests[0].body["max_tokens"], model.requests[0].body["seed"]) == (3, 1)


@pytest.mark.parametrize(
    ("failure", "state"),
    [
        (Reply.error(500), "refused"),
        (Reply(status=503, body="<html>busy</html>"), "refused"),
        (Reply(breaks="before"), "unconfirmed"),
        (Reply("a whole draft", breaks="midway"), "unconfirmed"),
        (Reply("a whole draft", breaks="quietly"), "unconfirmed"),
        (Reply.error(200, "Overloaded"), "refused"),
    ],
)
def test_a_temporary_failure_is_retried_with_a_row_for_each_request(client, model, failure, state):
    model.script(failure, "fine")
    run = client.run(ONE_PROMPT)
    calls = client.get(run.id).cost().calls
    assert (run.output, run.turns, len(model.requests)) == ("fine", 1, 2)
    assert [(call.attempt, call.state) for call in calls] == [(1, state), (2, "answered")]
    assert calls[0].usd == (0 if state == "refused" else None)


def test_retry_after_is_honoured_and_status_says_why(rondel_client, model):
    model.script(Reply.error(429, "Slow down", retry_after=2), "fine")
    run = rondel_client.start(ONE_PROMPT)
    waiting = eventually(lambda: (status := run.status()).waiting_for == "retry" and status)
    assert waiting.status == "waiting"
    assert "Slow down" in waiting.waiting_reason
    assert run.result().waiting_for is None
    assert model.requests[1].at - model.requests[0].at >= 2


def test_retries_bounds_the_attempts(client, model):
    model.script(Reply.error(500))
    run = client.run(ask(retries=1))
    assert (run.error.code, len(model.requests)) == ("PROVIDER_UNAVAILABLE", 2)


def test_an_endpoint_that_is_down_costs_nothing(rondel_env):
    with Client(env={"OPENAI_BASE_URL": f"http://127.0.0.1:{free_port()}/v1"}) as client:
        run = client.run(ask(retries=0))
    assert (run.error.code, run.cost.usd, run.cost.unconfirmed_calls) == ("PROVIDER_UNREACHABLE", 0, 0)


@pytest.mark.parametrize(
    ("failure", "code"),
    [
        (Reply.error(429, "the reason", code="insufficient_quota"), "QUOTA_EXHAUSTED"),
        (Reply.error(401, "the reason"), "AUTHENTICATION_FAILED"),
        (Reply.error(404, "the reason"), "MODEL_NOT_FOUND"),
        (Reply.error(400, "the reason"), "REQUEST_REJECTED"),
        (Reply.error(429, "Request too large for this model (TPM): the reason"), "REQUEST_REJECTED"),
        (Reply(status=500, body="the reason", headers={"x-should-retry": "false"}), "REQUEST_REJECTED"),
        (Reply.error(400, "the reason", code="context_length_exceeded"), "CONTEXT_OVERFLOW"),
        (
            Reply(status=400, body={"error": {"type": "exceed_context_size_error", "message": "the reason"}}),
            "CONTEXT_OVERFLOW",
        ),
    ],
)
def test_an_error_that_cannot_heal_fails_at_once_and_resume_goes_on_from_that_turn(
    client, model, failure, code
):
    model.script("first", failure, "second")
    run = client.run(flow({"prompt": "a"}, {"prompt": "b", "retries": 3}))
    assert (run.error.code, run.turns, len(model.requests)) == (code, 1, 2)
    assert "the reason" in run.error.message
    assert client.resume(run.id).output == "second"
    assert [call.attempt for call in client.get(run.id).cost().calls] == [1, 1, 2]


@pytest.mark.parametrize("body", [{"error": {"message": "odd"}}, {"choices": []}, "<html>Sign in</html>"])
def test_status_200_with_no_completion_is_never_a_draft(client, model, body):
    model.script(Reply(body=body))
    run = client.run(ask(retries=0))
    assert (run.error.code, run.output, run.turns) == ("BAD_RESPONSE", None, 0)


def test_an_answer_in_one_piece_is_accepted(client, model):
    model.script(
        Reply(body={"choices": [{"message": {"content": "whole"}, "finish_reason": "stop"}], "usage": USAGE})
    )
    run = client.run(ONE_PROMPT)
    assert (run.output, run.cost.input_tokens) == ("whole", 1000)


@pytest.mark.parametrize(("retries", "calls", "output"), [(None, 1, None), (1, 2, "quick")])
def test_a_timeout_closes_the_call_and_leaves_it_unconfirmed(client, model, retries, calls, output):
    model.script(Reply("slow", delay=60), "quick")
    run = client.run(ask(timeout=1, retries=retries))
    assert (run.output, run.cost.calls, run.cost.unconfirmed_calls) == (output, calls, 1)
    assert run.cost.unconfirmed_usd > 0
    assert model.requests[0].closed.wait(10)


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        (
            "max_tokens",
            "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
        ),
        ("temperature", "Unsupported value: 'temperature' does not support 0.2 with this model."),
        ("stream_options", "Unrecognized request argument supplied: stream_options"),
        ("response_format", "'response_format' of type 'json_schema' is not supported with this model."),
    ],
)
def test_a_refused_setting_is_adapted_once_and_remembered(client, model, setting, said):
    model.script(lambda request: Reply.error(400, said) if setting in request.body else {"a": 1})
    source = ask(max_tokens=9, temperature=0.2, schema={"a": "integer"})
    assert states(client, client.run(source)) == ["refused", "answered"]
    with Client() as another:
        assert states(client, another.run(source)) == ["answered"]
    assert 9 in model.requests[-1].body.values()


def test_a_setting_that_cannot_be_adapted_is_named(client, model):
    model.script(
        lambda request: Reply.error(400, f"Unknown field {[key for key in request.body if 'max' in key]}")
    )
    run = client.run(ask(max_tokens=9))
    assert "Remove or change `max_" in run.error.message
    assert len(model.requests) == 2


def test_each_token_is_priced_once(client, model):
    model.script(Reply("x", usage=USAGE))
    bill = client.get(client.run(ONE_PROMPT).id).cost()
    (call,) = bill.calls
    assert (call.input_tokens, call.cached_tokens, call.output_tokens, call.reasoning_tokens) == (
        1000,
        800,
        500,
        200,
    )
    assert bill.model_dump(mode="json")["usd"] == "0.00039"
    assert call.rates == {"input": "0.15", "cached_input": "0.075", "output": "0.6"}


@pytest.mark.parametrize(
    "prices",
    ["", '[prices."gpt-6-luna"]\ninput = 0.1\ncached_input = 0.01\ncache_write = 0.125\noutput = 0.5'],
)
def test_tokens_written_to_the_cache_cost_more_and_a_budget_allows_for_it(config, model, prices):
    config(prices)
    details = {"cached_tokens": 100, "cache_write_tokens": 800}
    model.script(
        Reply("x", usage={"prompt_tokens": 1000, "completion_tokens": 2, "prompt_tokens_details": details})
    )
    with Client() as client:
        (call,) = client.get(client.run(ONE_PROMPT, model="gpt-6-luna").id).cost().calls
        assert (call.cache_write_tokens, call.usd, call.rates["cache_write"]) == (
            800,
            Decimal("0.000112"),
            "0.125",
        )
        long = flow({"prompt": "x" * 100_000, "max_tokens": 1})
        assert client.run(long, model="gpt-6-luna", max_usd=0.011).stop_reason == "budget"


def test_a_provider_can_ask_for_a_retry(client, model):
    model.script(Reply(status=400, body="again", headers={"x-should-retry": "true"}), "fine")
    assert client.run(ONE_PROMPT).output == "fine"


def test_summaries_fit_temporals_limit(client, model, reader):
    model.script("x")
    run = client.run(flow({"prompt": "a", "name": "😀" * 200}, name="语\n" * 100))
    events = histories_of(reader.row(run.id))[0].events
    summaries = [event.user_metadata.summary for event in events if event.HasField("user_metadata")]
    assert (len(summaries), max(each.ByteSize() for each in summaries) <= 400) == (2, True)


def test_an_unknown_price_or_usage_is_null_and_never_zero(client, model):
    model.script(Reply("x", usage=USAGE), "y", Reply("z", usage=None))
    run = client.run(flow({"prompt": "a"}, {"prompt": "b", "model": "home-made"}, {"prompt": "c"}))
    assert (run.cost.usd, run.cost.priced_usd, run.cost.unpriced_calls) == (None, Decimal("0.00039"), 2)


def test_named_providers_aliases_and_prices(config, model):
    with ScriptedModel(Reply("x", usage=USAGE)) as lab:
        config(
            f'[providers.lab]\nbase_url = "{lab.url}"\napi_key_env = "LAB_KEY"\n[aliases]\nfast = "lab/small-1.5"\n'
            '[prices."lab/small-1.5"]\ninput = 0.1\ncached_input = 0.01\noutput = 2\n'
        )
        with Client(env={"LAB_KEY": "the-lab-key"}) as client:
            run = client.run(ONE_PROMPT, model="fast")
    assert run.cost.usd == Decimal("0.001028")
    assert (lab.requests[0].model, lab.requests[0].headers["authorization"]) == (
        "small-1.5",
        "Bearer the-lab-key",
    )
    assert model.requests == []


def test_the_row_is_written_before_the_request_is_answered(rondel_client, model):
    model.script(Reply("x", hold=(release := threading.Event())))
    run = rondel_client.start(ONE_PROMPT)
    model.wait_for(1)
    assert [call.state for call in run.cost().calls] == ["in_flight"]
    release.set()
    assert run.result().output == "x"


def test_a_reply_with_text_and_no_output_tokens_has_no_known_price(client, model):
    model.script(Reply("a whole draft", usage={"prompt_tokens": 10, "completion_tokens": 0}))
    assert client.run(ONE_PROMPT).cost.usd is None
