"""What each outcome of a call puts on the bill, and that only the executor puts it there."""

import re
from dataclasses import replace
from decimal import Decimal

import pytest

from rondel_activities.failures import Fault
from rondel_activities.paid_calls.outcomes import Answered, Closed, Crashed, ProviderFailed, settlement_of
from rondel_activities.protocols.chat import ChatCompletion
from rondel_activities.protocols.messages import MessageReply
from rondel_activities.protocols.provider_errors import ProviderError, from_response
from rondel_activities.protocols.responses import Response
from rondel_core.billing.usage import Usage
from rondel_core.config.providers import ModelRoute
from rondel_core.units import from_picodollars
from rondel_formats.settings_files import load_settings
from support import ROOT

OPUS = ModelRoute("o", "anthropic", "claude-opus-5-5", None, None, None, "anthropic", None, "messages")
GPT = ModelRoute("g", "openai", "gpt-5.4", None, None, None, "openai", None, "responses")


def bill(completion, route, outcome=None):
    settled = settlement_of(outcome or Answered(), completion, route, completion.served_on, load_settings())
    return settled.state, None if settled.usd is None else from_picodollars(settled.usd)


def counts(read, written, **more):
    return {"input_tokens": read, "output_tokens": written, **more}


def refusal(category):
    return {"stop_reason": "refusal", "stop_details": {"type": "refusal", "category": category}}


def after_fallback(category, written_by_first=0):
    hops = [
        counts(100_000, written_by_first, type="message", model="claude-opus-5-5"),
        counts(100_000, 1000, type="fallback_message", model="claude-haiku-4-5"),
    ]
    block = {"type": "fallback", "trigger": {"type": "refusal", "category": category}}
    return {"content": [block], "usage": counts(100_000, 1000, iterations=hops)}


COMPACTED = [counts(180_000, 3500, type="compaction"), counts(23_000, 1000, type="message")]
ADVISED = [
    counts(1000, 100, type="message"),
    counts(100_000, 1000, type="advisor_message", model="nobodys-model"),
]
MESSAGES = {
    "a compaction": ({"usage": counts(23_000, 1000, iterations=COMPACTED)}, "0.902"),
    "a fallback after a free refusal": (after_fallback("cyber"), "0.105"),
    "a fallback after a billed refusal": (after_fallback("bio"), "0.505"),
    "a fallback in mid-reply": (after_fallback("cyber", written_by_first=1000), "0.525"),
    "a part by a model with no price": ({"usage": counts(1000, 100, iterations=ADVISED)}, None),
    "a part of a new kind": ({"usage": counts(9, 9, iterations=[counts(9, 9, type="dream")])}, None),
    "in the US": ({"usage": counts(100_000, 1000, inference_geo="us")}, "0.462"),
    "searches": ({"usage": counts(100_000, 1000, server_tool_use={"web_search_requests": 2})}, "0.44"),
    "a free refusal": (refusal("cyber") | {"usage": counts(100_000, 0)}, "0"),
    "a refusal with no category": (refusal(None) | {"usage": counts(100_000, 0)}, "0"),
    "a billed refusal": (refusal("bio") | {"usage": counts(100_000, 0)}, "0.4"),
    "a refusal of a new category": (refusal("novel") | {"usage": counts(100_000, 0)}, "0.4"),
    "a refusal in mid-reply": (refusal("cyber") | {"usage": counts(100_000, 1000)}, "0.42"),
}


@pytest.mark.parametrize("case", MESSAGES)
def test_each_part_of_anthropics_reply_has_its_own_price(case):
    fields, usd = MESSAGES[case]
    (reply := MessageReply()).add({"type": "message", "stop_reason": "end_turn", "content": []} | fields)
    assert bill(reply, OPUS) == ("answered", usd and Decimal(usd))


@pytest.mark.parametrize(
    ("items", "usd"),
    [
        (
            [{"type": "web_search_call", "action": {"type": kind}} for kind in ("search", "open_page")],
            "0.275",
        ),
        ([{"type": "image_generation_call"}], None),
    ],
)
def test_a_fee_for_openais_own_tool_is_billed_or_makes_the_price_unknown(items, usd):
    (reply := Response()).add({"output": items, "usage": counts(100_000, 1000)})
    assert bill(reply, GPT) == ("answered", usd and Decimal(usd))


def test_a_response_that_failed_is_billed_for_the_tokens_that_it_states():
    (reply := Response()).add(
        {"output": [], "status": "failed", "error": {"code": "x"}, "usage": counts(100_000, 1000)}
    )
    assert bill(reply, GPT, BROKEN) == ("answered", Decimal("0.265"))


def test_audio_and_long_cache_writes_are_read_from_the_usage():
    details = {
        "audio_tokens": 1,
        "cache_write_tokens": 5,
        "cache_write_tokens_details": {"ttl_12h_tokens": 4},
    }
    usage = {"prompt_tokens": 10, "prompt_tokens_details": details}
    usage |= {"completion_tokens": 9, "completion_tokens_details": {"audio_tokens": 2}}
    (reply := ChatCompletion()).add({"choices": [], "usage": usage})
    read = reply.usage
    assert (read.audio_input_tokens, read.half_day_write_tokens, read.audio_output_tokens) == (1, 4, 2)


BROKEN = ProviderFailed(ProviderError("CONNECTION_LOST", "Lost.", "temporary"))
COUNTED = ChatCompletion(
    sent=True, finish_reason="stop", usage=Usage(input_tokens=100_000, output_tokens=1000)
)


@pytest.mark.parametrize(
    "outcome", [BROKEN, Closed("a cancel"), Closed(None), Crashed(Fault("Oops.", "INTERNAL_ERROR"))]
)
@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (ChatCompletion(), ("refused", None)),
        (ChatCompletion(sent=True, was_refused=True), ("refused", None)),
        (ChatCompletion(sent=True), ("unconfirmed", None)),
        (replace(COUNTED, finish_reason=None), ("unconfirmed", None)),
        (COUNTED, ("answered", Decimal("0.265"))),
    ],
)
def test_a_call_that_gave_no_result_is_billed_by_how_far_it_got(outcome, completion, expected):
    assert bill(completion, GPT, outcome) == expected


@pytest.mark.parametrize(
    "code", ["cyber_policy", "invalid_prompt", "image_parse_error", "misalignment_policy_violation"]
)
def test_an_error_in_a_stream_is_matched_by_its_code_before_its_words(code):
    error = from_response(200, {"code": code, "message": "Unavailable. Please try again."}, {}, GPT)
    assert (error.code, error.outlook, Fault("", error.code).of_run) == ("REQUEST_REJECTED", "final", False)


def test_one_module_opens_and_settles_ledger_rows():
    sources = {path.relative_to(ROOT): path.read_text() for path in ROOT.glob("*/rondel_*/**/*.py")}

    def holding(pattern):
        return {path.name for path, text in sources.items() if re.search(pattern, text)}

    assert holding(r"\bopen_call\(|ledger\.settle\(|ledger import .*\bsettle\b") == {
        "executor.py",
        "ledger.py",
    }
    assert holding(r"INSERT INTO calls|insert\(\s*.calls|UPDATE calls SET (?!note = NULL)") == {"ledger.py"}
